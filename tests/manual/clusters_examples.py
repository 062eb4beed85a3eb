"""The checks of docs/clusters.md."""

import torch
from small_model import Plain, is_close, loss_of, network

import samestep


def compressed(example):
    run, model, plain = example(samestep=samestep)["run"], network(), Plain(16)
    run.track(model=model)
    run.backward(loss_of(model), run.split(plain.whole))
    plain.loss(plain.whole).backward()
    assert is_close(model.weight.grad, plain.model.weight.grad, atol=0.02)
    assert torch.equal(model.weight.grad, model.weight.grad.bfloat16().float())
