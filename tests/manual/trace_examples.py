"""The checks of docs/trace.md."""

import json
from pathlib import Path

import torch
from example_jobs import SCRIPT, fit, fit_in, in_plain_torch, on, starts_jobs

import samestep


def two_runs():
    on(1, fit_in, "runs/a")
    on(2, fit_in, "runs/b")


@starts_jobs
def comparing(example):
    two_runs()
    Path("train.py").write_text(SCRIPT.format(folder="runs/a"))
    said = example(replacements={"1041": "6"})
    assert "The runs agree in all 8 steps" in said and "Step 6 matches the run" in said


def audits(example):
    with example(samestep=samestep)["run"] as run:
        torch.testing.assert_close(fit(run, 50), in_plain_torch(50)[0])
    assert (run.dir / "timeline.jsonl").read_text().count('"audit"') == 2


def logging(example):
    with samestep.Run("run", lanes=2) as run:
        images, is_main = torch.rand(3, 1, 8, 8), run.is_main
        example(run=run, images=images, labels=[0, 0, 1, 1], predictions=[0, 1, 1, 1])
    if is_main:
        number, image, matrix = map(json.loads, Path("run/metrics.jsonl").read_text().splitlines())
        assert number == {"step": 0, "accuracy": 0.9}
        assert Path("run", image["samples"]["image"]).read_bytes().startswith(b"\x89PNG")
        matrix = json.loads(Path("run", matrix["mistakes"]["confusion"]).read_text())
        assert matrix["classes"] == ["cat", "dog"]
        assert sorted(matrix["cells"]) == [[0, 0, 1], [0, 1, 1], [1, 1, 2]]


@starts_jobs
def reporting(example):
    two_runs()
    example()
    page = Path("compare.html").read_text()
    assert '"a"' in page and '"b"' in page
