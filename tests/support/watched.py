"""A small script for the tests of what a run shows."""

import json
import os
import signal
from pathlib import Path

import torch

import samestep


class Script:
    def __init__(self, run):
        self.run, self.model = run, torch.nn.Linear(3, 1)
        self.optimizer = torch.optim.SGD(self.model.parameters(), lr=0.05)
        self.train = run.loader(torch.randn(30, 3), 6, shuffle=True)
        run.track(model=self.model, optimizer=self.optimizer, train=self.train)

    def loss(self, part):
        return (self.model(part) - 1).square().mean()

    def step(self, batch, fn=None):
        return self.run.step(fn or self.loss, batch, self.optimizer)

    def batches(self, epochs):
        """5 in each epoch."""
        for _ in self.run.epochs(epochs):
            yield from self.train


def play(body, folder, *arguments, **options):
    with samestep.Run(folder, **{"lanes": 3, "threads": 1, "device": "cpu", **options}) as run:
        return body(Script(run), *arguments)


def signal_after(run, step, number=signal.SIGTERM):
    if run.steps == step:
        os.kill(os.getpid(), number)


def rows(folder, name="metrics"):
    return [json.loads(line) for line in Path(folder, f"{name}.jsonl").read_text().splitlines()]
