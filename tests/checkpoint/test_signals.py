"""A signal is obeyed wherever it comes, and a run leaves its process as it found it."""

import contextlib
import ctypes
import gc
import multiprocessing
import os
import signal
import sys
import threading
import time
import weakref

import pytest
import torch
from loop_shapes import Script, epochs, names, play, signal_at
from processes import Job, results

import samestep


def terminate():
    os.kill(os.getpid(), signal.SIGTERM)


def long_evaluation(s, at_step):
    def score(part):
        if s.stop and s.run.steps == at_step and samestep.lane().index == 0:
            print("scored", flush=True)
            terminate()
        return {"score": s.loss(part)}

    return s.run.evaluate(score, s.test)["score"]


def after_the_epoch(s):
    train, scheduler = s.loader(3), s.scheduler()
    plateau = torch.optim.lr_scheduler.ReduceLROnPlateau(s.optimizer, patience=0, threshold=0.9)
    s.test = s.loader(5)
    s.track(scheduler=scheduler, plateau=plateau)
    for _ in s.run.epochs(3):
        for batch in train:
            result = s.step(batch)
        scheduler.step()
        s.log(last=result.loss)
        plateau.step(long_evaluation(s, 6) + result.loss)


def inside_the_pass(s):
    train, s.test = s.loader(4), s.loader(5)
    s.track()
    for _ in s.run.epochs(2):
        for batch in train:
            s.step(batch)
            if s.run.steps % 2 == 0:
                s.log(score=long_evaluation(s, 6))


def after_a_step(s):
    batches, s.test, scheduler = s.loader(4).forever(), s.loader(5), s.scheduler()
    s.track(scheduler=scheduler)
    for step in s.run.range(8):
        s.step(next(batches))
        scheduler.step()
        if step % 2:
            s.log(score=long_evaluation(s, 6))


def below_a_break(s):
    batches, s.test = s.loader(4).forever(), s.loader(5)
    s.track()
    for step in s.run.range(8):
        s.step(next(batches))
        if step == 5:
            break
    s.log(score=long_evaluation(s, 6))


def with_values_from_before(s):
    train, s.test = s.loader(3), s.loader(5)
    cycle = torch.optim.lr_scheduler.OneCycleLR(s.optimizer, 0.1, total_steps=6)
    s.track(cycle=cycle)
    losses = s.run.state.setdefault("history", {"losses": []})["losses"]
    for _ in s.run.epochs(2):
        rate = cycle.get_last_lr()
        losses.clear()
        for batch in train:
            losses.append(s.step(batch).loss)
            cycle.step()
        total = sum(losses)
        s.run.state["epochs"] = s.run.state.get("epochs", 0) + 1
        if s.run.state["epochs"] == 2:
            s.log(score=long_evaluation(s, 6), total=total, rate=rate)


def after_an_inner_loop(s):
    batches, s.test = s.loader(4).forever(), s.loader(5)
    s.track()
    for _ in s.run.epochs(3):
        for _ in s.run.range(3):
            s.step(next(batches))
        s.log(score=long_evaluation(s, 6))


@pytest.mark.parametrize(
    "script",
    [
        *(after_the_epoch, inside_the_pass, after_a_step, below_a_break),
        *(with_values_from_before, after_an_inner_loop),
    ],
)
def test_an_evaluation_stops_after_one_batch_and_loses_no_step(script, tmp_path):
    outcomes = Job(2, play, script, tmp_path / "a", lambda run: None).wait()
    assert [each.status for each in outcomes] == [75, 75], outcomes[0].output
    assert outcomes[0].output.count("scored") == 1
    assert names(tmp_path / "a")[-1] == "step-000000006"
    [(resumed, unbroken)] = results(1, lambda: [play(script, tmp_path / k) for k in "ab"])
    assert resumed == unbroken


def test_an_evaluation_of_other_weights_runs_to_its_end(tmp_path):
    def script(s):
        train, s.test = s.loader(2), s.loader(3)
        s.track()
        for _ in s.run.epochs(2):
            for batch in train:
                s.step(batch)
            kept = {key: value.clone() for key, value in s.model.state_dict().items()}
            s.model[1].weight.data = s.model[1].weight.round()
            s.log(score=long_evaluation(s, 2))
            s.model.load_state_dict(kept)

    [outcome] = Job(1, play, script, tmp_path / "a", lambda run: None).wait()
    assert (outcome.status, outcome.output.count("scored")) == (75, 3)
    [(resumed, unbroken)] = results(1, lambda: [play(script, tmp_path / k) for k in "ab"])
    assert resumed == unbroken


def test_a_script_that_cannot_come_back_to_its_evaluation_goes_on_from_before(tmp_path):
    def script(s):
        train, s.test = s.loader(3), s.loader(3)
        s.track()
        s.run.ignore("number")
        for _ in s.run.epochs(3):
            number = 0
            for batch in train:
                s.step(batch)
                if (number := number + 1) == 3:
                    s.log(score=long_evaluation(s, 6))

    def job():
        with pytest.raises(SystemExit):
            play(script, tmp_path / "a", lambda run: None)
        with pytest.raises(samestep.SamestepError, match="took another way"):
            play(script, tmp_path / "a")
        return [play(script, tmp_path / k) for k in "ab"]

    [(resumed, unbroken)] = results(1, job)
    assert resumed == unbroken


@pytest.mark.parametrize("in_a_loop", [False, True])
def test_a_signal_in_the_step_before_a_break_does_not_make_the_run_longer(in_a_loop, tmp_path):
    def script(s):
        train = s.loader(5)
        s.track()

        def one_pass():
            for batch in train:
                s.step(batch)
                if s.run.steps == 3:
                    return

        if not in_a_loop:
            return one_pass()
        for _ in s.run.epochs(1):
            return one_pass()
        return None

    def job():
        with pytest.raises(SystemExit, match="75"):
            play(script, tmp_path, signal_at(2))
        return [play(script, tmp_path)["steps"] for _ in range(2)]

    assert results(1, job) == [[3, 3]]


def test_only_process_0_s_doubt_decides_whether_all_save(tmp_path):
    def script(s):
        train = s.loader(4)
        s.track()
        for _ in s.run.epochs(2):
            for batch in train:
                s.step(batch)
                s.run.print(s.run.is_main and batch.index)
                if s.run.steps % 2 == 0:
                    break

    assert results(2, lambda: play(script, tmp_path, save_every=1))[0]["steps"] == 4


@pytest.mark.parametrize("where", ["above", "below"])
def test_with_nothing_to_save_the_process_ends_or_its_own_handler_runs(where, tmp_path):
    def script(s):
        if where == "below":
            epochs(s, 1)
        terminate()
        print("went on")

    def with_a_handler():
        signal.signal(signal.SIGTERM, lambda *_: print("its own handler"))
        play(lambda s: (script(s), s.log(ended=True)), tmp_path / "b")

    [ended], [handled] = Job(1, play, script, tmp_path / "a").wait(), Job(1, with_a_handler).wait()
    assert ended.status == 75 and "went on" not in ended.output
    assert names(tmp_path / "a") == ["step-000000003"] * (where == "below")
    assert handled.status == 0 and "its own handler\nwent on" in handled.output


def test_a_deadlock_in_native_code_does_not_swallow_it(tmp_path):
    def stop(run):
        if run.steps == 4:
            mutex = ctypes.create_string_buffer(64)
            threading.Timer(0.1, terminate).start()
            for _ in range(2):
                ctypes.CDLL(None).pthread_mutex_lock(mutex)

    [outcome] = Job(1, lambda: play(epochs, tmp_path, stop, timeout_s=0.5)).wait(30)
    assert outcome.status == 75 and "without a save" in outcome.output
    assert names(tmp_path) == ["step-000000003"]


def test_a_forked_child_has_the_script_s_handlers_and_none_of_the_run_s_files(tmp_path):
    def look():
        links = [os.path.realpath(f"/proc/self/fd/{each}") for each in os.listdir("/proc/self/fd")]
        with open("/proc/self/maps") as maps:
            held = [e for e in (*links, *maps) if "checkpoints" in e or e.endswith(".lock")]
        sys.exit(signal.getsignal(signal.SIGTERM) != signal.SIG_DFL or bool(held))

    def job():
        play(epochs, tmp_path)
        with samestep.Run(tmp_path):
            statuses = []
            for target in (look, *[lambda: time.sleep(60)] * 20):
                (child := multiprocessing.Process(target=target)).start()
                if target is not look:
                    child.terminate()
                child.join(20)
                statuses.append(child.exitcode)
        return statuses

    assert results(1, job) == [[0] + [-signal.SIGTERM] * 20]


@pytest.mark.parametrize("count", [1, 2])
def test_a_new_run_closes_the_last_and_nothing_piles_up(count, tmp_path):
    def process():
        handlers = [signal.getsignal(each) for each in (signal.SIGTERM, signal.SIGINT)]
        return handlers, sys.exit, sys.stdout, torch.get_num_threads(), dict(os.environ)

    def lasting_descriptors():
        """The run's threads open a file for a moment now and then."""
        return min(time.sleep(0.005) or len(os.listdir("/proc/self/fd")) for _ in range(10))

    def cell():
        s = Script(samestep.Run(tmp_path, lanes=2, threads=1, progress=False))
        s.track()
        for _ in s.run.range(s.run.steps + 2):
            s.step(s.random_batch())
        return s.run, weakref.ref(s.model[0].weight)

    def job():
        torch.set_num_threads(2)
        with cell()[0]:
            pass
        before, counts, weights = process(), [], []
        gc.collect()
        gc.disable()
        for _ in range(6):
            run, weight = cell()
            weights.append(weight)
            counts.append(lasting_descriptors())
        with samestep.Run(lanes=2), pytest.raises(samestep.SamestepError, match="another Run"):
            run.save()
        assert process() == before
        return run.steps, counts, [each() is None for each in weights[:-1]]

    steps, counts, freed = results(count, job)[-1]
    assert (steps, freed) == (14, [True] * 5)
    assert max(counts[3:]) <= max(counts[:3])


def test_a_cell_that_failed_can_be_run_again(tmp_path):
    def cell(stop):
        epochs(s := Script(samestep.Run(tmp_path / "a", lanes=3, threads=1), stop))
        return samestep.digest(s.model)

    def job():
        with contextlib.suppress(ZeroDivisionError):
            cell(lambda run: 1 / (run.steps - 5))
        return [cell(None)], play(epochs, tmp_path / "b")["digests"]

    [(again, unbroken)] = results(1, job)
    assert again == unbroken
