"""The check of docs/trace.md."""

import torch
from example_jobs import fit, in_plain_torch

import samestep


def audits(example):
    with example(samestep=samestep)["run"] as run:
        torch.testing.assert_close(fit(run), in_plain_torch()[0])
    assert (run.dir / "timeline.jsonl").read_text().count('"audit"') == 4
