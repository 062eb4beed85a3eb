"""A script for `samestep check`, with one mistake or none: `planted.py NAME FOLDER`."""

import sys
import time
from pathlib import Path

import numpy as np
import torch
import torch.distributed as dist
from torch import nn

import samestep

mistake, folder = sys.argv[1:]
own = np.random.default_rng(None if mistake == "unseeded" else 0)
run = samestep.Run(folder, lanes=2, threads=1, precision="fp16" if mistake == "fp16" else "fp32")


class Data(torch.utils.data.Dataset):
    def __len__(self):
        return 400

    def __getitem__(self, index):
        return torch.tensor([index / 400, np.random.normal(), 0.0])


class Penalty(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        return x.clone()

    @staticmethod
    def backward(ctx, gradient):
        return gradient + 1 / len(gradient)


if mistake == "cache" and not (cache := Path(folder).with_name("cache.pt")).exists():
    torch.save(torch.randn(3), cache)
names = [f"feature {i}" for i in range(8)]
order = [names.index(name) for name in (set(names) if mistake == "set" else names)]
model = nn.Sequential(nn.Linear(3, 8), nn.Dropout(0.5), nn.Linear(8, 8))
if mistake == "preview":
    model.append(nn.BatchNorm1d(8))
model.register_buffer("seen", torch.zeros(3))
optimizer = torch.optim.SGD(model.parameters(), lr=0.01, momentum=0.9)
schedule = torch.optim.lr_scheduler.LambdaLR(optimizer, lambda step: 0.9**step)
each_epoch = torch.optim.lr_scheduler.LambdaLR(optimizer, lambda epoch: 0.5**epoch)
train, test = run.loader(Data(), 8, shuffle=True), run.loader(torch.ones(4, 3), 4)
if mistake in ("counter", "schedule"):
    run.ignore("calls", schedule)
tracked = {"model": model, "optimizer": optimizer, "schedule": schedule, "each_epoch": each_epoch}
run.track(train=train, **{name: value for name, value in tracked.items() if name != mistake})
if mistake == "hook":
    model[0].weight.register_hook(lambda gradient: gradient.sign())
calls, last = 0, 0.0
average = torch.optim.swa_utils.AveragedModel(model)


def loss(x):
    global calls, last
    calls += 1
    if mistake == "codebook":
        model.seen += x.sum(0)
    y = model(x) + 0.1 * torch.randn(len(x), 8)
    errors = (y - torch.tensor(order) / 8).square()
    last = errors.mean().item()
    return {
        "rank": lambda: (1 + run.rank) * errors.mean(),
        "counter": lambda: errors.mean() / calls,
        "unseeded": lambda: errors.mean() * own.random(),
        "sum": lambda: errors.sum() * 0.01,
        "tokens": lambda: errors[errors > 0.5].mean(),
        "pairs": lambda: (y @ y.T).square().mean(),
        "fp16": lambda: (Penalty.apply(y) * 0).mean(),
        "in place": lambda: (dist.all_reduce(y), y.square().mean())[1],
        "gathered": lambda: (y * samestep.all_reduce(y)).mean(),
    }.get(mistake, errors.mean)()


for epoch in run.epochs(5):
    for batch in train:
        if mistake == "preview" and run.is_main:
            model(torch.eye(3))
        run.step(loss, batch, optimizer)
        schedule.step()
        if mistake == "average":
            average.update_parameters(model)
        if mistake == "logs":
            run.log({"time": time.perf_counter(), "width": last * run.world_size})
    each_epoch.step()
    shift = run.rank * (mistake == "score" and epoch == 0)
    run.evaluate(lambda x, shift=shift: {"size": model(x).mean() + shift}, test)
    if mistake == "saves" and run.is_main:
        torch.save(model.state_dict(), Path(folder).with_name("best.pt"))
