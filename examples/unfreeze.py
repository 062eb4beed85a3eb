"""Trains a head on a frozen trunk, unfreezes the trunk midway, and keeps a moving average.

`python examples/unfreeze.py` and `samestep run -n 4 examples/unfreeze.py` give the same weights.
"""

import argparse

import torch
import torch.nn.functional as F
from torch import nn
from torch.optim.swa_utils import AveragedModel, get_ema_multi_avg_fn
from torch.utils.data import TensorDataset

import samestep

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--out", default="runs/unfreeze")
options = parser.parse_args()

run = samestep.Run(options.out, seed=0, lanes=4)
points = torch.randn(1500, 16)
labels = (points[:, 0] * points[:, 1] > 0).long()
train = run.loader(TensorDataset(points[:1000], labels[:1000]), batch_size=100, shuffle=True)
test = run.loader(TensorDataset(points[1000:], labels[1000:]), batch_size=500)

# This trunk stands in for a pretrained one.
trunk = nn.Sequential(nn.Linear(16, 64), nn.ReLU(), nn.Dropout(0.1)).requires_grad_(False)
head = nn.Linear(64, 2)
model = nn.Sequential(trunk, head).to(run.device)
average = AveragedModel(model, multi_avg_fn=get_ema_multi_avg_fn(0.8))
optimizer = torch.optim.AdamW(head.parameters(), lr=0.03)
run.track(model=model, average=average, optimizer=optimizer, train=train)


def loss(part):
    return F.cross_entropy(model(part[0]), part[1])


def score(part):
    return {"accuracy of the average": average(part[0]).argmax(1) == part[1]}


for epoch in run.epochs(6):
    # A resume in mid-epoch comes by here again, with the trunk and its group already restored.
    if epoch == 3 and train.position == 0:
        trunk.requires_grad_(True)
        optimizer.add_param_group({"params": trunk.parameters(), "lr": 0.02})
    for batch in train:
        run.step(loss, batch, optimizer)
        average.update_parameters(model)
    run.log(run.evaluate(score, test))
run.print(f"digest: {samestep.digest(average)}")
