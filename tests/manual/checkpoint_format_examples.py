"""The checks of docs/checkpoint-format.md."""

import json
from pathlib import Path

import safetensors.torch
import torch
from example_jobs import fit_in, in_plain_torch


def reading(example):
    fit_in("runs/line", epochs=8)
    found = example(Path=Path, json=json, safetensors=safetensors)
    assert found["step"] == 32
    torch.testing.assert_close(found["weight"], in_plain_torch(8)[0])
    page = (Path(__file__).parents[2] / "docs" / "checkpoint-format.md").read_text()
    assert [key for key in found["state"] if f"| `{key}` |" not in page] == []


reading.processes = 1
