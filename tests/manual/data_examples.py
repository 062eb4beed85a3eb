import torch
import torch.nn.functional as F
from small_model import LIBRARIES, Plain, is_close, script
from torch import nn

import samestep


def whole_batches(example):
    model, expected = nn.BatchNorm1d(3), nn.BatchNorm1d(3)
    example(**vars(script()) | {"model": model})
    torch.optim.swa_utils.update_bn(Plain().batches, expected)
    assert is_close(model.state_dict(), expected.state_dict())


def own_batches(example):
    def loss(part):
        return F.mse_loss(model(part[0]), part[1])

    run, model = samestep.Run(lanes=4), nn.Linear(3, 1)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    run.track(model=model, optimizer=optimizer)
    example(**LIBRARIES, run=run, loss=loss, optimizer=optimizer)
    assert is_close(model.weight, torch.ones(1, 3), atol=1e-3)


def a_preview(example):
    given = script()
    example(**vars(given))
    Plain().train().has_weights_of(given.model)
