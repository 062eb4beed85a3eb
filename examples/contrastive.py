"""Learns to match two views of a thing, with InfoNCE and the whole batch as negatives.

`python examples/contrastive.py` and `samestep run -n 4 examples/contrastive.py` print the same.
"""

import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.data import TensorDataset

import samestep

run = samestep.Run(seed=0, lanes=4)

# Each view is a different noisy projection of the same 8 hidden numbers.
hidden = torch.randn(1250, 8)
views = [hidden @ torch.randn(8, 32) + 0.5 * torch.randn(1250, 32) for _ in range(2)]
train = run.loader(TensorDataset(*(view[:1000] for view in views)), batch_size=128, shuffle=True)
test = run.loader(TensorDataset(*(view[1000:] for view in views)), batch_size=125)

towers = nn.ModuleList(
    nn.Sequential(nn.Linear(32, 64), nn.ReLU(), nn.Linear(64, 16)) for _ in range(2)
).to(run.device)
optimizer = torch.optim.AdamW(towers.parameters(), lr=0.01)
run.track(towers=towers, optimizer=optimizer, train=train)


def match(part):
    queries, keys = (F.normalize(tower(view)) for tower, view in zip(towers, part, strict=True))
    # The gradient flows back through the gather to the lane that made each key.
    logits = queries @ samestep.all_gather(keys).T / 0.1
    partners = samestep.lane().offset + torch.arange(len(queries), device=run.device)
    return {"loss": F.cross_entropy(logits, partners), "accuracy": logits.argmax(1) == partners}


run.log(run.evaluate(match, test))
for _ in run.epochs(4):
    for batch in train:
        run.step(match, batch, optimizer)
    run.log(run.evaluate(match, test))
run.print(f"digest: {samestep.digest(towers)}")
