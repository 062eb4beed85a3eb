"""The checks of docs/resuming.md. Each stops its example, and starts it again."""

import contextlib
import io
import json
from pathlib import Path

import pytest
import torch
from example_jobs import in_plain_torch, inside, line, on, starts_jobs
from loop_checks import stop
from torch.nn.utils import prune

import samestep


def script(example):
    """What it printed, and its weights' digest."""
    names = line(samestep.Run("run", lanes=2))
    with contextlib.redirect_stdout(io.StringIO()) as printed:
        example(**names, torch=torch, prune=prune)
    return printed.getvalue(), samestep.digest(names["model"])


@starts_jobs
def in_mid_epoch(example):
    stop(2, 6, script, example)
    print(on(1, script, example)[0], end="")


@starts_jobs
def an_epochs_sum(example):
    stop(2, 6, script, example)
    on(1, script, example)
    rows = map(json.loads, Path("run/metrics.jsonl").read_text().splitlines())
    losses = in_plain_torch()[1]
    assert [row["loss"] for row in rows] == pytest.approx(
        [sum(losses[:4]) / 4, sum(losses[4:]) / 4], rel=1e-5
    )


@starts_jobs
def pruning(example):
    unbroken = on(1, script, example, folder="unbroken")
    stop(2, 14, inside, "resumed", script, example)
    assert on(1, script, example, folder="resumed") == unbroken
    for epoch in range(4):
        files = [torch.load(f"{each}/epoch-{epoch}.pth") for each in ("unbroken", "resumed")]
        torch.testing.assert_close(*files, rtol=0, atol=0)
    assert files[1]["weight_mask"].sum() == 2
