"""Contrastive learning with a momentum encoder and a queue of negatives, as in MoCo.

The model is written for DDP, with plain torch.distributed. Inside `run.step` its ranks are the
lanes, so `python examples/momentum_encoder.py` and `samestep run -n 3` of it print the same.
"""

import argparse
import copy

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import nn

import samestep


def from_all_ranks(rows):
    gathered = [torch.empty_like(rows) for _ in range(dist.get_world_size())]
    dist.all_gather(gathered, rows)
    return torch.cat(gathered)


class MomentumContrast(nn.Module):
    def __init__(self):
        super().__init__()
        self.encoder = nn.Sequential(nn.Linear(32, 64), nn.ReLU(), nn.Linear(64, 16))
        self.follower = copy.deepcopy(self.encoder).requires_grad_(False)
        self.register_buffer("queue", F.normalize(torch.randn(256, 16)))

    def forward(self, first, second):
        with torch.no_grad():
            # Every lane does this to the step's weights, so it takes effect once in a step.
            for slow, fast in zip(
                self.follower.parameters(), self.encoder.parameters(), strict=True
            ):
                slow.lerp_(fast, 0.1)
            keys = F.normalize(self.follower(second))
        queries = F.normalize(self.encoder(first))
        positives = (queries * keys).sum(1, keepdim=True)
        logits = torch.cat([positives, queries @ self.queue.T], 1) / 0.2
        self.queue = torch.cat([from_all_ranks(keys), self.queue])[: len(self.queue)]
        return -logits.log_softmax(1)[:, 0].mean()


parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--out", default="runs/momentum_encoder")
run = samestep.Run(parser.parse_args().out, seed=0, lanes=4)

things = torch.randn(1024, 8) @ torch.randn(8, 32)
train = run.loader(things, batch_size=64, shuffle=True, drop_last=True)
model = MomentumContrast().to(run.device)
optimizer = torch.optim.AdamW(model.encoder.parameters(), lr=0.01)
run.track(model=model, optimizer=optimizer, train=train)


def loss(part):
    return model(part + torch.randn_like(part), part + torch.randn_like(part))


for _ in run.epochs(4):
    for batch in train:
        result = run.step(loss, batch, optimizer)
        if batch.index == len(train) - 1:
            run.log({"loss": result.loss})
run.print(f"digest: {samestep.digest(model)}")
