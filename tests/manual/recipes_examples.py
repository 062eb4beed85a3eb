"""The checks of docs/recipes.md."""

import re
from pathlib import Path

from example_jobs import on, starts_jobs

from samestep.cli import main


@starts_jobs
def digits(example):
    said = example(replacements={"--epochs 10": "--epochs 1"})
    assert float(re.search(r"test accuracy: ([\d.]+)%", said)[1]) > 80
    assert re.search(r"^digest: \w{16}$", said, re.M)
    for name in ("model.safetensors", "batch.png", "settings.toml"):
        assert Path("runs/images", name).exists()


@starts_jobs
def repeating(example):
    assert on(1, main, ["train", "relu", "--steps", "3", "--lr", "0.01", "--seed", "5"]) == 0
    example()
    first, again = (Path("runs", name, "model.safetensors") for name in ("relu", "again"))
    assert first.read_bytes() == again.read_bytes()
