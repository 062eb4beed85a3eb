"""One training script, into which any of many changes can be planted."""

import os
import signal

import numpy as np
import torch
import torch.nn.functional as F
from torch import nn

import samestep

LANES, SIZE, STEPS, SAVED, KILLED = 4, 8, 12, 4, 7


class Data(torch.utils.data.Dataset):
    """Unshuffled, so sample 45 is in step 6 and lane 2."""

    def __init__(self, change):
        generator = torch.Generator().manual_seed(1)
        self.x, self.change = torch.randn(SIZE * STEPS, 6, generator=generator), change
        self.y = (self.x[:, 0] > 0).long()
        if change == "a label":
            self.y[45] ^= 1
        if change == "a pixel's last bit":
            self.x.view(torch.int32)[45, 0] ^= 1 << 4
        if change == "two samples swapped":
            self.x[[44, 46]] = self.x[[46, 44]]
        if change == "two labels swapped":
            self.y[42], self.y[43] = 1, 0
        if change == "a negated sample":
            self.x[47] *= -1

    def __len__(self):
        return len(self.x)

    def __getitem__(self, index):
        noise = 0.2 if self.change == "the augmentation" else 0.1
        x = self.x[index] + noise * torch.randn(6) * (index != 45)
        if self.change == "an unseeded augmentation" and index == 41:
            x = x + np.random.default_rng().random()
        return x, self.y[index], f"/{self.change == 'moved files'}/{index}.png"


def train(folder, change=None, kill=None, stop=None, **options):
    """It dies after step `kill`, or gets a signal after step `stop` and stops a step later."""
    options = {"lanes": LANES, "threads": 1, "save_every": SAVED, "progress": False} | options
    options |= {"threads": {"threads": 2}, "lanes": {"lanes": 2}}.get(change, {})
    options |= {"precision": "bf16"} if change == "precision" else {}
    options |= {"compress": "bf16"} if change == "compression" else {}
    shards = options.pop("shards", False)
    run = samestep.Run(folder, **options)
    last = nn.Tanh() if change == "an activation" else nn.GELU()
    dropout = nn.Dropout(0.2 if change == "dropout" else 0.1)
    model = nn.Sequential(nn.Linear(6, 9), dropout, last, nn.Linear(9, 2))
    model.unused = nn.Parameter(torch.ones(3))
    model = run.shard(model, units=nn.Linear) if shards else model
    optimizer = torch.optim.AdamW(model.parameters(), lr=0.01)
    loader = run.loader(Data(change), SIZE)
    run.track(model=model, optimizer=optimizer, loader=loader)

    def on_gradient(gradient):
        if run.steps != 5 or samestep.lane().index != 1:
            return gradient
        if change == "a flipped bit in a gradient":
            gradient = gradient.clone()
            gradient.view(torch.int32)[0] ^= 1 << 8
        return gradient * (1 + 1e-6) if change == "a gradient off by a millionth" else gradient

    model[3].bias.register_hook(on_gradient)

    def loss(part):
        smoothing = 0.1 * (change == "the loss")
        value = F.cross_entropy(model(part[0]), part[1], label_smoothing=smoothing)
        if change == "an unseeded generator" and samestep.lane().index == 3:
            value = value * np.random.default_rng().random()
        return value

    for _ in run.epochs(1):
        for batch in loader:
            if change == "the schedule" and run.steps == 5:
                optimizer.param_groups[0]["lr"] /= 2
            run.step(loss, batch, optimizer, clip=0.01 if change == "clipping" else None)
            if (change, run.steps) in (("an edit of a weight", 6), ("an early edit", 5)):
                model[0].weight.data[2, 2] = 0
            if change == "the optimizer's state" and run.steps == 5:
                optimizer.state[model[0].weight]["exp_avg"].zero_()
            if run.steps in (kill, stop):
                os.kill(os.getpid(), signal.SIGTERM if stop else signal.SIGKILL)
            if kill and run.steps == SAVED + 1:
                _await_checkpoint(run)
    return samestep.digest(model)


def _await_checkpoint(run):
    while not list(run.dir.glob("checkpoints/step-*")):
        os.sched_yield()


def curriculum(folder, workers, label):
    run = samestep.Run(folder, lanes=LANES, progress=False)
    run.state.setdefault("scale", 1)
    shift = [0]

    class Growing(torch.utils.data.Dataset):
        def __len__(self):
            return 8

        def __getitem__(self, index):
            return torch.ones(2) * index * run.state["scale"] + shift[0]

    labels = torch.zeros(500, 2)
    labels[321] = label
    model = torch.nn.Linear(2, 1)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
    loaders = run.loader(Growing(), 8, num_workers=workers), run.loader(labels, 250)
    run.track(model=model, optimizer=optimizer)
    for _ in run.epochs(2):
        run.state["scale"] += 1
        shift[0] += workers
        for loader in loaders:
            for batch in loader:
                run.step(lambda x: model(x).square().mean(), batch, optimizer)
    return samestep.digest(model)
