"""Under `--min-processes` both fronts lose a process, restart, and end as one process does."""

import json
import os
import signal
from pathlib import Path

import launches
import pytest
import torch
import torch.distributed as dist
from front_jobs import server_with
from losing_scripts import die_in, with_lightning, with_trainer
from processes import Job, results

from samestep.base.statuses import RESTART, STOPPED

KILLED = -signal.SIGKILL
FRONTS = {"hf": with_trainer, "lightning": with_lightning}


@pytest.fixture(scope="module", params=FRONTS)
def train(request, hurried_interpreters):
    with server_with(request.param):
        yield FRONTS[request.param]


@pytest.fixture(scope="module")
def undisturbed(train, tmp_path_factory):
    return results(1, train, tmp_path_factory.mktemp("undisturbed"))[0]


def with_deaths(train, folder, deaths, options):
    for death in deaths:
        die_in(*death)
    return train(folder, **options)


def lose(train, folder, deaths, hosts="", restarted=1, **options):
    """The first start's statuses and output, and what the second, on `restarted`, ends with."""

    def first():
        own, host = folder, hosts[int(os.environ["RANK"])] if hosts else "0"
        os.environ["GROUP_RANK"] = str(ord(host))
        if host == "x":  # it has a disk of its own
            os.environ["SAMESTEP_ENDED"] = str(own := folder / host)
        return with_deaths(train, own, deaths, options)

    (marks := folder / "marks").mkdir()
    variables = {"SAMESTEP_MIN_PROCESSES": "1", "SAMESTEP_ENDED": str(marks)}
    outcomes = Job(3, first, environment=variables).wait(60)
    output = "".join(each.output for each in outcomes)
    assert "Traceback" not in output, output
    options.pop("after_step", None)
    [again, *_] = Job(
        restarted, with_deaths, train, folder, [], options, environment=variables
    ).wait()
    assert again.status == 0, again.output
    return [each.status for each in outcomes], output, again


@pytest.mark.parametrize(
    ("deaths", "hosts", "step"),
    [
        # In an update's first batch; and in its second, where the lanes have their own buffers.
        ([(1, "step (call 3,", 1)], "", {with_trainer: 2, with_lightning: 1}),
        ([(2, "step (call 4,", 1, True)], "011", 2),
        ([(1, "evaluate on batch 1", 1), (2, "a takeover", 1)], "", 3),
        ([(2, "a checkpoint", 1), (1, "Trainer", 1)], "", 3),
    ],
)
def test_those_who_are_left_save_and_no_step_is_made_again(
    train, undisturbed, tmp_path, deaths, hosts, step
):
    statuses, output, again = lose(train, tmp_path, deaths, hosts, restarted=1 + 2 * bool(hosts))
    dead, step = {each[0] for each in deaths}, step[train] if isinstance(step, dict) else step
    assert statuses == [KILLED if each in dead else STOPPED for each in range(3)], output
    assert f"stopped by the loss of a process after step {step}, and saved" in output
    assert f"of step {step}." in again.output and again.value == undisturbed


@pytest.mark.parametrize(
    ("death", "words", "made_again"),
    [
        ((0, "step (call 11,", 1), "only the main process has", 2),
        ((1, "evaluate on batch 1", 2), "the training has ended", 0),
    ],
)
def test_else_it_restarts_from_the_newest_checkpoint(
    train, undisturbed, tmp_path, death, words, made_again
):
    statuses, output, again = lose(train, tmp_path, [death])
    assert statuses == [KILLED if each == death[0] else RESTART for each in range(3)], output
    [line] = (each for each in output.splitlines() if "The run has to restart from" in each)
    assert words in line and f" {made_again} step(s) are made again" in line
    assert f"of step {6 if not made_again else 3}." in again.output and again.value == undisturbed


@pytest.mark.parametrize("train", ["hf"], indirect=True)
def test_hosts_without_a_shared_folder_restart(train, undisturbed, tmp_path):
    statuses, output, again = lose(train, tmp_path, [(1, "step (call 11,", 1)], "0xx")
    assert statuses == [RESTART, KILLED, RESTART] and "the hosts share no folder" in output
    assert "2 step(s) are made again" in output and again.value == undisturbed


@pytest.mark.parametrize("train", ["lightning"], indirect=True)
def test_a_lane_s_sum_under_no_sync_is_lost_with_it(train, tmp_path):
    [undisturbed] = results(1, with_deaths, train, tmp_path / "whole", [], {"no_sync": True})
    statuses, output, again = lose(train, tmp_path, [(1, "step (call 10,", 1)], no_sync=True)
    assert statuses == [RESTART, KILLED, RESTART] and "1 step(s) are made again" in output
    assert again.value == undisturbed


@pytest.mark.parametrize("train", ["hf"], indirect=True)
def test_a_callback_may_not_combine_fewer_processes_than_it_knows(train, undisturbed, tmp_path):
    def combine(step):
        dist.all_reduce(torch.ones(1))

    statuses, output, again = lose(train, tmp_path, [(1, "(call 9,", 1)], after_step=combine)
    assert statuses == [RESTART, KILLED, RESTART] and "the script combines values" in output
    assert again.value == undisturbed


@pytest.mark.parametrize("train", ["hf"], indirect=True)
def test_the_checkpoint_for_a_loss_is_never_the_best(train, tmp_path):
    """The loss is greatest after step 1, where an undisturbed run saves nothing."""
    arguments = {"eval_strategy": "steps", "eval_steps": 1, "save_strategy": "steps"}
    arguments |= {"save_steps": 4, "load_best_model_at_end": True, "greater_is_better": True}
    [undisturbed] = results(1, train, tmp_path / "whole", arguments)
    _, _, again = lose(train, tmp_path, [(1, "(call 1,", 1)], arguments=arguments)
    assert "of step 1." in again.output and again.value == undisturbed


def test_an_early_stop_is_not_trained_past(train, tmp_path):
    [undisturbed] = results(1, with_deaths, train, tmp_path / "whole", [], {"stops_at": 5})
    statuses, output, again = lose(train, tmp_path, [(1, "the end of training", 1)], stops_at=5)
    assert statuses == [RESTART, KILLED, RESTART] and "2 step(s) are made again" in output
    assert again.value == undisturbed and len(undisturbed["trace"]) == 11


@pytest.mark.parametrize("train", ["lightning"], indirect=True)
def test_a_finished_training_does_not_begin_again(train, tmp_path):
    variables = {"SAMESTEP_MIN_PROCESSES": "1", "SAMESTEP_ENDED": str(tmp_path)}
    results(1, train, tmp_path / "run", environment=variables)
    [again] = Job(1, train, tmp_path / "run", environment=variables).wait()
    assert "would now begin again over the checkpoints" in again.error


SCRIPT = """\
import inspect, json, os, pathlib, sys
sys.path.append({here!r})
import losing_scripts

folder = pathlib.Path(sys.argv[1])
if not any(folder.rglob("trace.jsonl")):
    losing_scripts.die_in(1, "step (call 4,", 1)
# This interpreter is a fork, under the frames of its launcher.
outer = [name for each in inspect.stack(0)[1:] for name in each.frame.f_locals]
if found := losing_scripts.{name}(folder, ignored=outer):
    (folder / "found.json").write_text(json.dumps(found))
"""


def test_the_launcher_starts_it_again(train, undisturbed, tmp_path):
    script = tmp_path / "train.py"
    script.write_text(SCRIPT.format(here=str(Path(__file__).parent), name=train.__name__))
    flags = "-n", 3, "--min-processes", 2, "--max-restarts", 0
    ended = launches.Launch("samestep", "run", *flags, script, tmp_path, fresh=False).wait()
    assert ended.status == 0 and "of step 2." in ended.output, ended.output
    assert json.loads((tmp_path / "found.json").read_text()) == undisturbed
