"""The port in docs/plain-loop.md: its line counts are true, and both sides work."""

import difflib
import json
import os
import re
import sys
import types
from pathlib import Path

import torch
from processes import results
from torch.utils.data import TensorDataset

import samestep

PAGE = (Path(__file__).parents[2] / "docs" / "plain-loop.md").read_text()
DIFF = re.search(r"```diff\n(.*?)```", PAGE, re.S)[1].splitlines()
PLAIN, PORT = ([line[1:] for line in DIFF if line[:1] in (" ", sign)] for sign in "-+")


def execute(lines, folder, epochs=5):
    """Gives the digest, and the share of test samples that the model gets right."""
    folder.mkdir(exist_ok=True)
    os.chdir(folder)
    x = torch.randn(403, 20, generator=torch.Generator().manual_seed(1))
    y = (x[:, 0] > x[:, 1]).long()
    sys.modules["mine"] = types.SimpleNamespace(
        Net=lambda: torch.nn.Linear(20, 2),
        train_set=TensorDataset(x[:200], y[:200]),
        test_set=TensorDataset(x[200:], y[200:]),
    )
    names = {}
    exec("\n".join(lines).replace("5):", f"{epochs}):"), names)
    model = names["model"]
    return samestep.digest(model), int((model(x[200:]).argmax(1) == y[200:]).sum()) / 203


def test_the_page_counts_its_lines_rightly():
    signs = [line[0] for line in difflib.ndiff(PLAIN, PORT)]
    text = " ".join(PAGE.split())
    assert f"This {len(PLAIN)}-line loop" in text
    assert f"{signs.count('+')} new or changed lines, which replace {signs.count('-')}." in text
    assert signs.count("+") <= 10
    assert max(map(len, PORT)) <= 100 and ";" not in "".join(PORT)


def test_the_plain_loop_learns_and_resumes(tmp_path):
    [first] = results(1, execute, PLAIN, tmp_path)
    assert first[1] > 0.85
    assert results(1, execute, PLAIN, tmp_path, 0) == [first]


def test_the_port_evaluates_exactly_and_resumes_on_other_processes(tmp_path):
    [(digest, accuracy)] = results(1, execute, PORT, tmp_path / "unbroken")
    assert accuracy > 0.85
    assert results(2, execute, PORT, tmp_path / "resumed", 2)[0][0] != digest
    assert results(3, execute, PORT, tmp_path / "resumed") == [(digest, accuracy)] * 3
    rows = map(json.loads, (tmp_path / "resumed/runs/mine/metrics.jsonl").read_text().splitlines())
    scores = [row["accuracy"] for row in rows if "accuracy" in row]
    assert (len(scores), scores[-1]) == (5, accuracy)
