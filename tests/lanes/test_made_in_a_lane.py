"""What `forward` makes at its first call is each lane's own, as it is each rank's."""

import functools
import itertools
import random

import numpy as np
import pytest
import torch
from processes import failure, results
from torch import nn

import samestep

LANES, STEPS = 4, 4
# How a lane makes it from its number, and how it is used.
THINGS = {
    "torch's generator": (
        lambda n: torch.Generator().manual_seed(n),
        lambda made: float(torch.rand((), generator=made)),
    ),
    "NumPy's generator": (np.random.default_rng, lambda made: made.random()),
    "Python's generator": (random.Random, lambda made: made.random()),
    "a default": (lambda n: lambda k=float(n): k, lambda made: made()),
    "a closure": (lambda n: lambda: n / 2, lambda made: made()),
    "a partial": (lambda n: functools.partial(pow, 2.0, n), lambda made: made()),
    "an iterator": (itertools.count, next),
}


@pytest.mark.parametrize("name", THINGS)
def test_it_stays_the_lane_s(name):
    make, use = THINGS[name]

    class Model(nn.Linear):
        thing = None

        def forward(self, x):
            self.thing = self.thing or make(samestep.lane().index)
            return {"loss": super().forward(x).mean(), "used": samestep.Sum(use(self.thing))}

    def script():
        run, model = samestep.Run(lanes=LANES), Model(1, 1)
        run.track(model=model)
        batch = run.split(torch.ones(LANES, 1))
        return [run.backward(model, batch).metrics["used"] for _ in range(STEPS)]

    things = list(map(make, range(LANES)))
    expected = pytest.approx([sum(map(use, things)) for _ in range(STEPS)])
    assert results(1, script) == [expected]
    assert results(3, script) == [expected] * 3


@pytest.mark.parametrize("name", ["an iterator", "torch's generator"])
def test_a_resume_does_not_begin_it_again_in_silence(name, tmp_path):
    make, use = THINGS[name]

    class Model(nn.Linear):
        thing = None

        def forward(self, x):
            self.thing = self.thing or make(samestep.lane().index)
            return super().forward(x).mean() * use(self.thing)

    def script(steps):
        run, model = samestep.Run(tmp_path, lanes=2, on_change="continue"), Model(1, 1)
        run.track(model=model)
        for _ in run.range(steps):
            run.backward(model, run.split(torch.ones(2, 1)))
            model.zero_grad()

    results(1, script, 3)
    assert "model.thing" in failure(1, script, 5)
