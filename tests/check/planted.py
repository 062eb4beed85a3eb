"""A script for `samestep check`, with one mistake or none: `planted.py NAME FOLDER`."""

import sys

import numpy as np
import torch
from torch import nn

import samestep

mistake, folder = sys.argv[1:]
own = np.random.default_rng(None if mistake == "unseeded" else 0)
run = samestep.Run(folder, lanes=2, threads=1)


class Data(torch.utils.data.Dataset):
    def __len__(self):
        return 64

    def __getitem__(self, index):
        noise = own.normal() if mistake in ("generator", "unseeded") else np.random.normal()
        return torch.tensor([index / 64, noise, 1.0])


names = [f"feature {i}" for i in range(8)]
order = [names.index(name) for name in (set(names) if mistake == "set" else names)]
model = nn.Sequential(nn.Linear(3, 8), nn.Dropout(0.5), nn.Linear(8, 8))
optimizer = torch.optim.SGD(model.parameters(), lr=0.1, momentum=0.9)
schedule = torch.optim.lr_scheduler.LambdaLR(optimizer, lambda step: 0.9**step)
train = run.loader(Data(), 8, shuffle=True)
tracked = {"model": model, "optimizer": optimizer, "schedule": schedule, "train": train}
run.track(**{name: value for name, value in tracked.items() if name != mistake})
calls = 0


def loss(x):
    global calls
    calls += 1
    weight = {"rank": 1 + run.rank, "counter": 1 / calls}.get(mistake, 1)
    return weight * (model(x) - torch.tensor(order) / 8).square().mean()


for _ in run.epochs(3):
    for batch in train:
        run.step(loss, batch, optimizer)
        schedule.step()
