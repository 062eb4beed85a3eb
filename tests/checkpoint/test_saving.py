"""When checkpoints are written and kept, and what a bad disk or a damaged file does."""

import errno
import os
import resource
import shutil
import signal
import threading
import time
from pathlib import Path

import pytest
import torch
from loop_shapes import epochs, names, play, range_with_forever
from processes import Job, failure, results

import samestep
from samestep.checkpoint import contents, files, folder


def steps(run):
    return [folder.order(each)[0] for each in folder.listed(run)]


@pytest.mark.parametrize(
    ("function", "options", "expected"),
    [
        (epochs, {"keep": "all"}, [3, 6, 9]),
        (epochs, {"keep": "all", "save_every": 4}, [3, 4, 6, 8, 9]),
        (epochs, {"save_every": 1}, [7, 8, 9]),
        (epochs, {"save_every": 1, "keep": 1}, [9]),
        (range_with_forever, {"save_every": 5}, [5, 7]),
    ],
)
def test_which_steps_are_saved_and_kept(function, options, expected, tmp_path):
    results(1, lambda: play(function, tmp_path, **options))
    assert steps(tmp_path) == expected


@pytest.mark.parametrize(("at_top", "expected"), [(False, [2, 5]), (True, [1, 5])])
def test_the_best_is_kept_across_a_resume(at_top, expected, tmp_path):
    def script(s, count):
        s.track()
        for epoch in s.run.epochs(count):
            for turn in (at_top, not at_top):
                if turn:
                    value = [3, 1, 2, 4, 5][epoch]
                    s.run.evaluate(lambda _, value=value: {"error": value}, [s.random_batch()])
                else:
                    s.step(s.random_batch())

    for count in (3, 5):
        results(
            1, lambda n: play(script, tmp_path, None, [n], keep=1, best=("error", "min")), count
        )
    assert steps(tmp_path) == expected


def test_the_files_do_not_depend_on_the_process_count(tmp_path):
    found = []
    for count in (1, 3):
        results(count, play, epochs, tmp_path / str(count))
        last = folder.listed(tmp_path / str(count))[-1]
        state = {**contents.Checkpoint(last).state, "saved_at": None}
        found.append((sorted(os.listdir(last)), state, (last / files.TENSORS).read_bytes()))
    assert found[0] == found[1]
    assert {"seed", "lanes", "threads", "torch", "device"} <= found[0][1]["settings"].keys()


def test_training_goes_on_while_a_copy_of_the_state_is_written(tmp_path):
    def script(s):
        release, write, digests = threading.Event(), files.write, []
        files.write = lambda *arguments: (release.wait(60), write(*arguments))
        s.track()
        for _ in s.run.range(3):
            s.step(s.random_batch())
            digests.append(samestep.digest(s.model))
            if s.run.steps == 3:
                assert steps(tmp_path) == []
                release.set()
        s.log(digests=digests)

    [result] = results(1, lambda: play(script, tmp_path, save_every=2))
    saved = contents.Checkpoint(tmp_path / "checkpoints" / "step-000000002").weights("model")
    assert samestep.digest(saved) == result["rows"][-1]["digests"][1]


def test_a_checkpoint_is_on_the_disk_before_it_gets_its_name(tmp_path):
    def script():
        synced, fsync = [], os.fsync
        os.fsync = lambda fd: (synced.append(os.readlink(f"/proc/self/fd/{fd}")), fsync(fd))
        play(range_with_forever, tmp_path)
        return [os.path.relpath(path, tmp_path) for path in synced]

    [synced] = results(1, script)
    unfinished = "checkpoints/.unfinished-step-000000007"
    inside = [f"{unfinished}/{name}" for name in (files.STATE, files.TENSORS, files.MANIFEST)]
    assert synced == ["metrics.jsonl", ".", *inside, unfinished, "checkpoints"]


@pytest.fixture(scope="module")
def finished(tmp_path_factory):
    run = tmp_path_factory.mktemp("finished")
    return run, results(1, play, epochs, run)[0]


def flip(path):
    data = bytearray(path.read_bytes())
    data[len(data) * 9 // 10] ^= 1
    path.write_bytes(data)


@pytest.mark.parametrize("name", [files.MANIFEST, files.STATE, files.TENSORS])
@pytest.mark.parametrize("harm", [flip, Path.unlink, lambda path: os.truncate(path, 9)])
def test_a_damaged_checkpoint_is_named_and_passed_over(name, harm, finished, tmp_path):
    run = shutil.copytree(finished[0], tmp_path / "run")
    harm(run / "checkpoints" / "step-000000009" / name)
    [outcome] = Job(1, play, epochs, run).wait()
    assert outcome.value == finished[1]
    assert f"step-000000009: {name}" in outcome.output and "after step 6" in outcome.output
    assert [files.damage(each) for each in folder.listed(run)] == [None] * 3


def test_with_no_whole_checkpoint_the_run_does_not_start_afresh(finished, tmp_path):
    run = shutil.copytree(finished[0], tmp_path / "run")
    for each in folder.listed(run):
        flip(each / files.TENSORS)
    assert "No checkpoint is whole" in failure(2, play, epochs, run)
    assert (run / "metrics.jsonl").read_bytes() == (finished[0] / "metrics.jsonl").read_bytes()
    assert names(run) == names(finished[0])


@pytest.mark.parametrize("count", [1, 2])
def test_a_write_that_fails_is_explained_and_harms_nothing(count, finished, tmp_path):
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)

    def script():
        try:
            play(epochs, tmp_path, fill_the_disk)
        finally:
            resource.setrlimit(resource.RLIMIT_FSIZE, limits)

    def fill_the_disk(run):
        if run.steps == 3:
            # A limit on the size of files fails a write half-way, as a full disk does.
            run.save()
            resource.setrlimit(resource.RLIMIT_FSIZE, (2500, limits[1]))

    output = failure(count, script)
    assert f"Can't save a checkpoint in {tmp_path}: {os.strerror(errno.EFBIG)}" in output
    assert steps(tmp_path) == [3] and len(names(tmp_path)) == 1
    assert results(1, play, epochs, tmp_path) == [finished[1]]


def test_a_read_only_folder_is_explained(tmp_path):
    def script():
        os.chdir(tmp_path)
        tmp_path.chmod(0o555)
        if os.getuid() == 0:
            os.setuid(65534)  # root may write anywhere
        samestep.Run(tmp_path)

    assert f"Can't write to the run's folder {tmp_path}: Permission denied" in failure(1, script)
    tmp_path.chmod(0o755)


def test_a_second_run_is_refused_until_the_first_is_dead(finished, tmp_path):
    def wait(run):
        print("holding", flush=True)
        time.sleep(100)

    holder = Job(1, play, epochs, tmp_path, wait)
    try:
        while "holding" not in holder.output(0):
            assert holder.processes[0].is_alive()
            time.sleep(0.01)
        assert f"Another run (pid {holder.processes[0].pid} " in failure(2, play, epochs, tmp_path)
    finally:
        holder.send(signal.SIGKILL)
    assert results(1, play, epochs, tmp_path) == [finished[1]]


def test_what_cannot_be_stored_is_refused_at_track(tmp_path):
    class Odd:
        def state_dict(self):
            return {"inner": [threading.Lock()]}

        def load_state_dict(self, state):
            pass

    assert "odd.inner.0 is a lock" in failure(1, lambda: samestep.Run(tmp_path).track(odd=Odd()))


def test_every_process_gathers_state_before_the_main_one_reads_it(tmp_path):
    def script():
        class Spread:
            whole = None

            def gather_state(self):
                self.whole = run.gather(torch.tensor(run.rank))

            def state_dict(self):
                return {"whole": self.whole}

            load_state_dict = print

        with samestep.Run(tmp_path, lanes=2) as run:
            run.track(spread=Spread())
            run.save()

    results(2, script)
    saved = contents.Checkpoint(folder.listed(tmp_path)[0])
    assert saved.decode(saved.state["objects"]["spread"]["state"]) == {"whole": [0, 1]}


def test_a_folder_that_refuses_fsync_and_removal_ends_no_run(finished, tmp_path):
    def script():
        def fsync(descriptor, real=os.fsync):
            if os.path.isdir(f"/proc/self/fd/{descriptor}"):
                raise OSError(errno.EINVAL, "Invalid argument")
            real(descriptor)

        def rmtree(*_, **__):
            raise OSError(errno.EBUSY, "Device or resource busy")

        os.fsync, shutil.rmtree = fsync, rmtree
        return play(epochs, tmp_path, keep=1)

    [outcome] = Job(1, script).wait()
    assert outcome.value == finished[1]
    assert outcome.output.count("can't remove the old checkpoint") == 1
    assert steps(tmp_path) == [9]


def test_a_dead_host_s_lock_is_taken_over_and_its_holder_saves_no_more(finished, tmp_path):
    def wait(run):
        if run.steps == 0:
            (tmp_path / ".lock").write_text("pid 7 on elsewhere")
            os.kill(os.getpid(), signal.SIGSTOP)

    holder = Job(1, play, epochs, tmp_path, wait)
    try:
        while ") T " not in Path(f"/proc/{holder.processes[0].pid}/stat").read_text():
            time.sleep(0.01)
        [outcome] = Job(1, lambda: play(epochs, tmp_path, timeout_s=1)).wait()
    finally:
        holder.send(signal.SIGCONT)
    assert outcome.value == finished[1] and "taking over" in outcome.output
    assert "has taken over the folder" in holder.wait()[0].output
    assert steps(tmp_path) == [3, 6, 9]


def test_weights_that_differ_in_one_element_are_not_saved(tmp_path):
    def script():
        with samestep.Run(tmp_path, lanes=2) as run:
            run.track(model=(model := torch.nn.Linear(100, 100)))
            model.weight.data[-1, -1] += run.rank
            with pytest.raises(samestep.SamestepError, match=r"model\.weight differs between"):
                run.save()
            assert not list(tmp_path.glob("checkpoints/step-*"))
            model.weight.data[-1, -1] = 0

    results(2, script)
