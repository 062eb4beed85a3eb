"""The checks of docs/reports.md. A list stands in for the tracker."""

import json
from pathlib import Path
from types import SimpleNamespace

import torch
from example_jobs import ROWS, line

import samestep
from samestep.cli import main


def rows_of(path):
    return [json.loads(each) for each in Path(path).read_text().splitlines()]


def tracker(sent):
    return SimpleNamespace(log=lambda values, step: sent.append((step, values)))


def a_whole_script(example):
    found = example()
    with found["run"] as run:
        is_main = run.is_main
    if not is_main:
        return
    rows = rows_of("runs/seen/metrics.jsonl")
    assert [row["step"] for row in rows if "loss/mean" in row] == [10, 20, 30, 40]
    assert Path("runs/seen", rows[0]["samples"]["image"]).read_bytes().startswith(b"\x89PNG")
    last = [row["mistakes"]["confusion"] for row in rows if "mistakes" in row][-1]
    pairs = torch.stack([found["labels"], found["model"](found["images"]).argmax(1)], 1)
    cells, counts = pairs.unique(dim=0, return_counts=True)
    matrix = json.loads(Path("runs/seen", last).read_text())
    assert sorted(matrix["cells"]) == torch.cat([cells, counts[:, None]], 1).tolist()
    assert main(["report", "runs/seen"]) == 0
    assert "bright" in Path("runs/seen/report.html").read_text()


def counting_tokens(example):
    with samestep.Run("run", lanes=2) as run:
        names, is_main = line(run), run.is_main
        given = {"run": run, "samestep": samestep, "token_loss": lambda p: names["loss"](p["x"])}
        loss = example(**given)["loss"]
        for _ in run.range(3):
            run.step(loss, run.split({"x": ROWS, "mask": ROWS > 0}), names["optimizer"])
    if is_main:
        rows = rows_of("run/timeline.jsonl")
        assert (rows[-1]["unit"], rows[-1]["count"]) == ("tokens", 3 * (ROWS > 0).sum().item())
        assert {row["total"] for row in rows if row["event"] == "sample"} == {5000}


def a_tracker(example):
    with samestep.Run(lanes=2) as run:
        sent, test = [], run.loader(torch.arange(10), batch_size=4)
        example(run=run, test=test, score=lambda x: {"small": x < 5}, wandb=tracker(sent))
        assert run.gather(sent) == [[(0, {"small": 0.5})], []]


def sending_the_file(example):
    with samestep.Run("runs/seen", lanes=2) as run:
        names, is_main = line(run), run.is_main
        for step in run.range(2):
            run.step(names["loss"], run.split(ROWS), names["optimizer"])
            run.log({"half": step / 2, "note": "text"})
    if is_main:
        example(Path=Path, json=json, wandb=tracker(sent := []))
        assert sent == [(1, {"half": 0.0}), (2, {"half": 0.5})]
