import json
from pathlib import Path


def the_script(example):
    """The page's transcripts have the steps; their figures depend on the CPU."""
    names = example()
    if names["run"].is_main:
        rows = map(json.loads, Path("runs/circle/metrics.jsonl").read_text().splitlines())
        rows = [row for row in rows if "accuracy" in row]
        assert [(row["step"], row["epoch"]) for row in rows] == [(160, 9), (320, 19), (480, 29)]
        right = names["model"].eval()(names["points"][1000:]).argmax(1) == names["inside"][1000:]
        assert rows[-1]["accuracy"] == int(right.sum()) / 200 > 0.95
