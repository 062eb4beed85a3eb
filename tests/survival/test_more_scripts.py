"""Losses in scripts that are unlike those of outliving.py, and at a script's two ends."""

import os
import signal

import pytest
import torch
from outliving import die, is_process, record
from processes import Job, results
from torch import nn

import samestep
from samestep.base.statuses import RESTART

KILLED = -signal.SIGKILL


def begin(folder):
    """A run, its loader, and a function that makes a step."""
    run = samestep.Run(folder, lanes=4, threads=1, progress=False, timeout_s=20)
    run.ignore("rank", "environment", "log", "dies")
    model = nn.Linear(8, 8)
    optimizer = torch.optim.Adam(model.parameters())
    loader = run.loader(torch.randn(48, 8), 16, shuffle=True)
    run.track(model=model, optimizer=optimizer, loader=loader)
    return run, loader, lambda b: run.step(lambda x: model(x.mul_(2)).mean(), b, optimizer).loss


def outlive(script, folder, **variables):
    """The statuses of 3 processes, and all that they printed."""
    variables["SAMESTEP_MIN_PROCESSES"] = "1"
    outcomes = Job(3, script, folder, True, environment=variables).wait()
    return [each.status for each in outcomes], "".join(each.output for each in outcomes)


def ends_well(script, tmp_path, statuses, words):
    """If need be after a restart, the run has all that an undisturbed one has."""
    found, output = outlive(script, tmp_path / "lost")
    assert found == statuses and output.count(words) == 1 and "Traceback" not in output, output
    wanted = results(1, script, tmp_path / "whole", False)[0]
    if RESTART in statuses:
        assert results(3, script, tmp_path / "lost", False)[0] == wanted
    assert record(tmp_path / "lost") == record(tmp_path / "whole")


def test_an_heir_keeps_the_trace_s_last_row(tmp_path):
    def script(folder, dies):
        run, loader, step = begin(folder)
        for _ in run.epochs(2):
            for batch in loader:
                step(batch)
        run.save()
        if dies and is_process(0):
            die()

    ends_well(script, tmp_path, [KILLED, 0, 0], "took over")


def test_a_batch_that_was_edited_and_serves_again_is_a_restart(tmp_path):
    def script(folder, dies):
        run, loader, step = begin(folder)
        for _ in run.epochs(2):
            for batch in loader:
                step(batch)
                if dies and run.steps == 5 and is_process(1):
                    die()
                step(batch)

    words = "was killed by SIGKILL. The run has to restart from the checkpoint of step 3"
    ends_well(script, tmp_path, [RESTART, KILLED, RESTART], words)


@pytest.mark.parametrize("saves", [False, True])
def test_a_script_can_neither_catch_a_loss_nor_save_after_it(tmp_path, saves):
    def script(folder, dies):
        run, loader, step = begin(folder)
        highest = []
        try:
            for _ in run.epochs(2):
                for batch in loader:
                    loss = step(batch)
                    if dies and run.steps == 5 and is_process(2):
                        die()
                    try:
                        highest.append(run.reduce(loss, "max"))
                    except Exception:
                        if saves:
                            raise
        finally:
            run.save()
        return highest

    words = "The run has to restart from the checkpoint of step 3"
    ends_well(script, tmp_path, [RESTART, RESTART, KILLED], words)


def test_a_float_that_only_the_main_process_changes_leaves_it_no_heir(tmp_path):
    def script(folder, dies):
        run, loader, step = begin(folder)
        lowest = 99.0
        for _ in run.epochs(3):
            for batch in loader:
                loss = step(batch)
                if dies and run.steps == 5 and is_process(0):
                    die()
            if run.is_main:
                lowest = min(lowest, loss)
        return lowest

    ends_well(script, tmp_path, [KILLED, RESTART, RESTART], "variables or files of its own")


def test_a_second_run_does_not_wait_for_the_lost(tmp_path):
    def script(folder, dies):
        for each in folder / "first", folder:
            run, loader, step = begin(each)
            for _ in run.epochs(1):
                for batch in loader:
                    step(batch)
                    if dies and run.steps == 2 and is_process(1):
                        die()

    ends_well(script, tmp_path, [RESTART, KILLED, RESTART], "the script restarts")


def test_a_loss_in_the_last_meeting_is_a_restart(tmp_path):
    def script(folder, dies):
        run, loader, step = begin(folder)
        if dies and is_process(0):  # between the last save and the last all-gather
            run.engine.make_optimizers_whole = die
        with run:
            for _ in run.epochs(1):
                for batch in loader:
                    step(batch)
        if run.is_main:
            (folder / "exported").touch()

    ends_well(script, tmp_path, [KILLED, RESTART, RESTART], "The run has to restart from")
    assert (tmp_path / "lost" / "exported").exists()


def test_the_launcher_waits_for_no_takeover_once_the_run_has_ended(tmp_path):
    def script(folder, dies):
        with begin(folder)[0]:
            assert "outlives" in os.listdir(tmp_path)

    assert outlive(script, tmp_path / "run", SAMESTEP_ENDED=str(tmp_path))[0] == [0, 0, 0]
    assert not (tmp_path / "outlives").exists()


def test_a_metric_gets_its_mode_back_after_an_evaluation():
    """Its hash changes with its state. By the luck of an address, the processes came to differ."""

    class Counter(nn.Module):
        count = 0

        def __hash__(self):
            return hash((id(self), self.count))

    def script():
        run, counter = samestep.Run(lanes=1), Counter()
        run.track(counter=counter)
        run.evaluate(lambda x: setattr(counter, "count", 1), run.loader(torch.ones(2, 1), 2))
        return counter.training

    assert results(1, script) == [True]


def test_a_lane_s_own_object_that_has_no_mirror_is_a_restart(tmp_path):
    class Noisy(nn.Linear):
        noise = None

        def forward(self, x):
            self.noise = self.noise or torch.distributions.Normal(x.mean(), 1.0)
            return super().forward(x) * self.noise.sample()

    def script(folder, dies):
        run, model = samestep.Run(folder, lanes=4), Noisy(8, 8)
        run.track(model=model)
        for _ in run.range(4):
            run.backward(lambda x: model(x).mean(), run.split(torch.randn(8, 8)))
            if run.steps == 2 and is_process(1):
                die()

    statuses, output = outlive(script, tmp_path)
    assert statuses == [RESTART, KILLED, RESTART] and "can't be copied" in output, output
