"""A run whose place is s3://bucket/name, against an S3 server on loopback."""

import collections
import os
import signal
import threading
import time

import pytest
import torch
from large_state import network, train
from object_store import KEY, SECRET
from processes import Job, failure, results

import samestep
from samestep.cli import main


def on_a_disk_of_its_own(root, function):
    def script():
        os.environ["XDG_CACHE_HOME"] = str(root / os.environ["RANK"])
        return function()

    return script


def test_a_kill_in_an_upload_and_a_store_that_stumbles_change_nothing(store, tmp_path):
    url, uploading, tries = "s3://runs/killed", threading.Event(), collections.Counter()

    def stumble(method, path):
        tries[method, path] += 1
        if method == "PUT" and path.endswith("4/part-1-1.safetensors") and not uploading.is_set():
            uploading.set()
            job.send()
            return "503 Slow Down"
        is_first = tries[method, path] == 1 and path.endswith("2/manifest.json")
        return "503 Slow Down" if is_first else None

    store.on_request = stumble
    first = on_a_disk_of_its_own(tmp_path / "first", lambda: train(url, 6))
    job = Job(2, first, environment=store.environment)
    assert [each.status for each in job.wait()] == [-9, -9]
    assert store.keys("killed/checkpoints/step-000000004/part")

    def successor():
        end = train(url, 6, keep=2)
        assert samestep.load(url, model := network(seed=1)) == 6
        assert samestep.digest(model) == end[0]
        assert not main(["inspect", url])
        assert not main(["export", url, "-o", str(tmp_path / "out.pth")])
        assert not main(["report", url, "-o", str(tmp_path / "report.html")])
        return end

    second = on_a_disk_of_its_own(tmp_path / "second", successor)
    (end,) = results(1, second, environment=store.environment)
    assert end == (*results(1, train, tmp_path / "local", 6)[0][:2], 2)
    assert store.read("killed/metrics.jsonl") == (tmp_path / "local/metrics.jsonl").read_bytes()
    kept = {key.partition("/")[0] for key in store.keys("killed/checkpoints/")}
    assert kept == {"step-000000004", "step-000000006"}
    assert len(store.keys("killed/constants/")) == 1
    (model := network(seed=1)).load_state_dict(torch.load(tmp_path / "out.pth"))
    assert samestep.digest(model) == end[0]
    assert "loss" in (tmp_path / "report.html").read_text()
    assert not os.path.exists("s3:")


def test_a_second_live_run_is_refused_and_the_first_goes_on(store, tmp_path):
    def hold(run, step, _):
        (tmp_path / "began").touch()
        while not (tmp_path / "go on").exists():
            time.sleep(0.01)

    first = Job(1, train, "s3://runs/busy", 2, hold, environment=store.environment)
    try:
        first.wait_until((tmp_path / "began").exists)
        printed = failure(1, train, "s3://runs/busy", 2, environment=store.environment)
    finally:
        (tmp_path / "go on").touch()
    assert "Another run (pid" in printed
    assert first.wait()[0].status == 0
    assert len(store.read("busy/metrics.jsonl").splitlines()) >= 2
    assert not store.keys("busy/.lease")


@pytest.mark.parametrize("paused_at", ["4/part-0", "4/manifest.json", "metrics.jsonl"])
def test_a_run_that_was_paused_in_a_write_does_no_harm_to_its_successor(store, tmp_path, paused_at):
    """The request is on its way already, and arrives only after the successor has ended."""
    url, is_paused, may_arrive = "s3://runs/paused", threading.Event(), threading.Event()

    def pause(method, path):
        is_late = store.keys("paused/checkpoints/step-000000002/man") if method == "PUT" else False
        if is_late and paused_at in path and not is_paused.is_set():
            first.send(signal.SIGSTOP)
            is_paused.set()
            may_arrive.wait(120)

    def successor():
        def log(run, step, model):
            run.log({"successor": 1}, show=False)

        return train(url, 4, log, timeout_s=4)

    store.on_request = pause
    first = Job(1, on_a_disk_of_its_own(tmp_path / "first", lambda: train(url, 8)),
                environment=store.environment)  # fmt: skip
    try:
        first.wait_until(is_paused.is_set)
        (second,) = Job(1, successor, environment=store.environment).wait()
        left = store.contents("paused/")
    finally:
        may_arrive.set()
        first.send(signal.SIGCONT)
    (woken,) = first.wait()
    assert (second.status, woken.status) == (0, 1), second.output + woken.output
    assert "taking over" in second.output
    assert "Another run has taken over" in woken.output
    now = store.contents("paused/")
    assert {key: now.get(key) for key in left} == left
    assert not [key for key in now.keys() - left.keys() if key.endswith("manifest.json")]


def test_a_log_is_not_sent_whole_with_each_save_and_outlives_a_kill(store, tmp_path):
    def script(place, killed_at=None):
        with samestep.Run(place, lanes=1, threads=1, save_every=1, progress=False) as run:
            model = torch.nn.Linear(3, 1)
            optimizer = torch.optim.SGD(model.parameters(), 0.05)
            run.track(model=model, optimizer=optimizer)
            began = run.steps
            for step in run.range(60):
                batch = run.split(torch.randn(4, 3))
                result = run.step(lambda x: model(x).square().mean(), batch, optimizer)
                run.log({"loss": result.loss}, show=False)
                run.log({f"figure {n}": n / 7 for n in range(200)}, show=False)
                if step == killed_at:
                    os.kill(os.getpid(), signal.SIGKILL)
        return began

    Job(1, script, "s3://runs/long", 45, environment=store.environment).wait()
    assert store.keys("long/.appended/metrics.jsonl/")
    again = on_a_disk_of_its_own(tmp_path, lambda: script("s3://runs/long"))
    assert results(1, again, environment=store.environment)[0] >= 43
    results(1, script, tmp_path / "disk")
    assert store.read("long/metrics.jsonl") == (
        rows := (tmp_path / "disk/metrics.jsonl").read_bytes()
    )
    assert store.moved("PUT", "metrics.jsonl") < 5 * len(rows)  # whole each time, it would be 30
    assert not store.keys("long/.appended/")


@pytest.mark.parametrize("count", [1, 3])
def test_a_resume_reads_little_more_than_the_checkpoint(store, count):
    results(2, lambda: train("s3://runs/read", 2, keep=1), environment=store.environment)
    needed = sum(map(len, store.contents("read/").values()))
    store.traffic.clear()
    assert results(count, train, "s3://runs/read", 2, environment=store.environment)[0][2] == 2
    assert 0.9 * needed < store.moved("GET", "/runs") < 1.1 * needed


def test_a_save_may_read_the_lease_while_that_is_renewed(store):
    is_renewing = threading.Lock()

    def renew(method, path):
        if method == "GET" and path.endswith(".lease") and is_renewing.acquire(blocking=False):
            if store.keys(key := "renewed/.lease"):
                store.client.put_object(Bucket="runs", Key=key, Body=store.read(key) + b" ")
            is_renewing.release()

    store.on_request = renew
    results(1, train, "s3://runs/renewed", 2, environment=store.environment)
    assert store.keys("renewed/checkpoints/step-000000002/manifest.json")


@pytest.mark.parametrize(
    ("url", "expected"),
    [
        ("s3://no-such-bucket/run", "Check that the bucket exists"),
        ("s3://runs/forbidden", "Check that the bucket exists, the keys"),
        (f"s3://{KEY}:{SECRET}@runs/run", "never in the URL"),
    ],
)
def test_a_refusal_says_what_to_check_and_shows_no_key(store, url, expected):
    store.on_request = lambda _, path: "403 Forbidden" if "forbidden" in path else None
    printed = failure(1, train, url, 2, environment=store.environment)
    assert expected in printed
    assert KEY not in printed
    assert SECRET not in printed
