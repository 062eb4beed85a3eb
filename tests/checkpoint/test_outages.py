"""A run in a bucket whose store fails for a while, or for good."""

import os
import random
import signal
import time

import pytest
from large_state import train
from processes import Job, results

from samestep.checkpoint import outage, stores

URL = "s3://runs/run"


def fail_from(store, word):
    """Every request fails from the first write of such a path, until the list is emptied."""
    failed = []

    def answer(method, path):
        if failed or (method == "PUT" and word in path and not seen):
            seen.append(True)
            failed.append(path)
            return "503 Service Unavailable"
        return None

    seen, store.on_request = [], answer
    return failed


def last_step(store):
    store.on_request = lambda *_: None
    manifests = (key for key in store.keys("run/checkpoints/") if key.endswith("manifest.json"))
    return int(max(manifests).split("/")[0].removeprefix("step-"))


@pytest.mark.parametrize(("count", "word"), [(1, "4/manifest"), (2, "4/part-1"), (2, "metrics")])
def test_training_goes_on_through_an_outage(store, tmp_path, count, word):
    failed = fail_from(store, word)
    job = Job(count, train, URL, 12, lambda run, step, _: run.print("made", step, flush=True),
              environment=store.environment)  # fmt: skip
    job.wait_until(lambda: "made 11" in job.output(0) and "tried again" in job.output(0))
    assert failed
    failed.clear()
    ends = job.wait()
    assert [each.value for each in ends] == results(count, train, tmp_path, 12), ends[0].output
    assert "".join(each.output for each in ends).count("It is tried again for up to") == 1
    assert last_step(store) == 12
    assert store.read("run/metrics.jsonl") == (tmp_path / "metrics.jsonl").read_bytes()


def test_past_the_limit_the_run_ends_and_says_what_is_lost(store):
    def script():
        outage.LIMIT_S = 2
        train(URL, 10_000, lambda *_: time.sleep(0.05))

    fail_from(store, "4/manifest")
    (end,) = Job(1, script, environment=store.environment).wait()
    assert end.status == 1
    assert "Gave up on s3://runs/run" in end.output
    assert "step 2" in end.output
    assert last_step(store) == 2


def stopped_after_step_5(timeout_s):
    def stop(run, step, _):
        if run.steps == 4:
            os.kill(os.getpid(), signal.SIGTERM)

    train(URL, 10, stop, timeout_s=timeout_s)


def test_a_stop_waits_for_the_store(store):
    failed = fail_from(store, "4/manifest")
    job = Job(1, stopped_after_step_5, 100, environment=store.environment)
    job.wait_until(lambda: "If the run is killed first" in job.output(0))
    failed.clear()
    (end,) = job.wait()
    assert end.status == 75, end.output
    assert last_step(store) >= 4


def test_a_stop_that_is_not_stored_does_not_claim_to_be(store):
    fail_from(store, "4/manifest")
    (end,) = Job(1, stopped_after_step_5, 3, environment=store.environment).wait()
    assert end.status == 1
    assert "Gave up on s3://runs/run" in end.output
    assert "step 2" in end.output
    assert "saved" not in end.output
    assert last_step(store) == 2


def test_a_request_that_is_tried_again_draws_none_of_the_script_s_random_numbers(store):
    def script():
        path, before = stores.place(URL) / "file", random.getstate()
        path.write_bytes(b"data")
        return random.getstate() == before

    answers = ["503 Service Unavailable"]
    store.on_request = lambda *_: answers.pop() if answers else None
    assert results(1, script, environment=store.environment) == [True]
    assert not answers


def test_the_script_s_error_is_not_hidden_by_a_store_that_fails(store):
    def fail(run, *_):
        if run.steps == 5:
            raise KeyError("the script's own")

    fail_from(store, "4/manifest")
    (end,) = Job(1, train, URL, 10, fail, environment=store.environment).wait()
    assert end.status == 1
    assert "the script's own" in end.output
    assert "steps 3 to 5 are lost" in end.output
