import torch
import torch.distributed as dist
from small_model import Plain, script
from torch import nn

import samestep


def gathered_negatives(example):
    given, plain = script(10), Plain(10)
    inputs = plain.whole[0]
    given.run.backward(example(**vars(given))["loss"], given.run.split(inputs))
    outputs = plain.model(inputs)
    (outputs @ outputs.T).logsumexp(1).mean().backward()
    plain.has_gradients_of(given.model)


class Averaging(nn.Module):
    def __init__(self):
        super().__init__()
        self.ranks = dist.get_world_size()

    def forward(self, x):
        dist.all_reduce(total := x.clone())
        return total / self.ranks


def built_for_lanes(example):
    run = samestep.Run(lanes=4)
    layer = example(run=run, Averaging=Averaging)["layer"]
    loader = run.loader(torch.tensor([1.0, 2.0, 3.0, 6.0]), 4)
    means = run.evaluate(lambda part: {"means": samestep.Cat(layer(part))}, loader)["means"]
    assert means.tolist() == [3.0] * 4
