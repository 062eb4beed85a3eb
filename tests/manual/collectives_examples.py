import torch
import torch.distributed as dist
from small_model import LIBRARIES

import samestep


def a_group(example):
    """The page has what it prints."""
    example(**LIBRARIES, run=samestep.Run(lanes=4))


def built_for_lanes(example):
    run = samestep.Run(lanes=4)
    layer = example(**LIBRARIES, run=run, dist=dist)["layer"]
    loader = run.loader(torch.tensor([1.0, 2.0, 3.0, 6.0]), 4)
    means = run.evaluate(lambda part: {"means": samestep.Cat(layer(part))}, loader)["means"]
    assert means.tolist() == [3.0] * 4
