"""The checks of docs/troubleshooting.md."""

import itertools
from types import SimpleNamespace

from example_jobs import line

import samestep


def a_time_limit(example):
    """Process 1's clock is ahead, and would have it leave after one step."""
    with samestep.Run(lanes=2) as run:
        clock = SimpleNamespace(time=itertools.count(1 + 10 * run.rank).__next__)
        example(**line(run), time=clock, deadline=2.5)
        assert run.gather(run.steps) == [3, 3]
