"""Every shape of loop ends with the same bits and rows, wherever it was stopped."""

import os
import shutil
import signal

import pytest
from loop_shapes import SHAPES, play
from processes import results

from samestep.checkpoint import folder


def unbroken(function, root):
    """The result without a save in any epoch, and that of a run that saves wherever it can."""
    return play(function, root / "plain"), play(function, root / "all", save_every=1, keep="all")


def stopped_at_every_step(function, root):
    """Each checkpoint but the first is then written by a script that has just resumed."""

    def stop(run):
        # A finished script that repeats its last step would be stopped there in every start.
        if stops < 25 or not run.replaying:
            os.kill(os.getpid(), signal.SIGTERM)

    for stops in range(100):
        try:
            return stops, play(function, root, stop)
        except SystemExit as stopped:
            assert stopped.code == 75
    raise AssertionError("the run makes no progress")


def on_one_process(function, root):
    return *unbroken(function, root), stopped_at_every_step(function, root / "stopped")


def resume_each(function, folders):
    return [play(function, each) for each in folders]


@pytest.mark.parametrize(("number", "name"), list(enumerate(SHAPES)), ids=list(SHAPES))
def test_a_resume_from_any_step_on_another_process_count_is_exact(number, name, tmp_path):
    function, steps, saves = SHAPES[name]
    [(expected, saving, (stops, stopped))] = results(1, on_one_process, function, tmp_path)
    assert expected["steps"] == steps
    assert saving == expected
    assert stopped == expected
    # A script without a loop of the run has no save point after its last step.
    assert stops >= saves - 1

    # What a kill leaves: the checkpoints up to some step, and rows from beyond it.
    checkpoints = folder.listed(tmp_path / "all")
    assert len({folder.order(each)[0] for each in checkpoints} - {0}) == saves
    killed = [tmp_path / f"killed after {each.name}" for each in checkpoints]
    for checkpoint, copy in zip(checkpoints, killed, strict=True):
        shutil.copytree(checkpoint, copy / "checkpoints" / checkpoint.name)
        shutil.copy(tmp_path / "all" / "metrics.jsonl", copy)
    resumed = results(3 if number % 3 == 0 else 2, resume_each, function, killed)
    for copy, *each in zip(killed, *resumed, strict=True):
        assert each[0] == expected, copy.name
        assert [other["digests"] for other in each] == [expected["digests"]] * len(each), copy.name
