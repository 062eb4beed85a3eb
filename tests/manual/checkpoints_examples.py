"""The checks of docs/checkpoints.md."""

from pathlib import Path

import pytest
import torch
from example_jobs import fit, fit_in, in_plain_torch, inside, line, on, starts_jobs
from loop_checks import stop

import samestep


@starts_jobs
def stop_and_resume(example):
    def script():
        return samestep.digest(example()["model"])

    unbroken = on(1, script, folder="unbroken")
    stop(2, 11, inside, "resumed", script)
    assert Path("resumed/runs/line/checkpoints/step-000000011").is_dir()
    assert on(3, script, folder="resumed") == unbroken
    rows = [Path(each, "runs/line/metrics.jsonl").read_text() for each in ("unbroken", "resumed")]
    assert rows[0] == rows[1] and rows[0].count("mean loss so far") == 4


def longer_schedule(example):
    def rates(run, epochs):
        names, found = line(run), []
        optimizer = names["optimizer"]
        scheduler = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, T_max=epochs)
        run.track(scheduler=scheduler)
        for _ in run.epochs(epochs):
            found.append(optimizer.param_groups[0]["lr"])
            for batch in names["train"]:
                run.step(names["loss"], batch, optimizer)
            scheduler.step()
        return found

    first = rates(samestep.Run("runs/line", lanes=4), 4)
    curve = 0.05 * (1 + torch.cos(torch.pi * torch.arange(8) / 8)) / 2
    found = rates(example(samestep=samestep)["run"], 8)
    assert found == pytest.approx(first + curve[4:].tolist(), 1e-5)


def going_back(example):
    fit_in("runs/line", epochs=8)
    with example(samestep=samestep)["run"] as run:
        assert run.steps == 24
        torch.testing.assert_close(fit(run, 7), in_plain_torch(7)[0])
    aside = Path("runs/line/set-aside")
    assert sorted(each.name[:14] for each in aside.glob("step-*")) == [
        "step-000000028",
        "step-000000032",
    ]
    assert len(list(aside.glob("step-000000032*/metrics.jsonl"))) == 1
    with example(samestep=samestep)["run"] as run:
        assert run.steps == 28  # it goes back only once
