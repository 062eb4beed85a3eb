"""The check of docs/resuming.md. It stops the example, and starts it again."""

import pytest
import torch
from example_jobs import in_plain_torch, inside, line, on, starts_jobs
from loop_checks import stop

import samestep


def script(example):
    names = line(samestep.Run("run", lanes=2))
    found = example(**names, torch=torch)
    return found["best"], found["history"], samestep.digest(names["model"])


@starts_jobs
def in_mid_epoch(example):
    unbroken = on(1, script, example, folder="unbroken")
    losses = in_plain_torch()[1]
    assert unbroken[1] == pytest.approx([sum(losses[:4]) / 4, sum(losses[4:]) / 4], rel=1e-5)
    stop(2, 6, inside, "resumed", script, example)
    for _ in range(2):
        assert on(1, script, example, folder="resumed") == unbroken
        files = [torch.load(f"{each}/best.pth") for each in ("unbroken", "resumed")]
        torch.testing.assert_close(*files, rtol=0, atol=0)
