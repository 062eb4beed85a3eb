"""Random programs of collectives, written once for lanes and once for plain autograd.

A lane carries a vector. Each stage makes a tensor from it, calls a collective, and folds the result
back in. Seeds decide the batch size, the groups, the shapes and which lanes use which result.
"""

import random
from dataclasses import dataclass

import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

import samestep

LANES, WIDTH = 5, 3
KINDS = ["sum", "mean", "max", "min", "all_gather", "reduce_scatter", "broadcast", "all_to_all"]
# In these, autograd runs only what a lane's own loss needs, so every lane must use every result.
NESTED = ["reentrant", "second order", "inner gradient"]
STYLES = ["plain", "checkpoint", *NESTED]


@dataclass
class Stage:
    kind: str
    group: list[int] | None
    members: list[int]
    data: list[torch.Tensor]
    src: int
    sizes: list[list[int] | None]
    constant: list[bool]
    used: list[bool]

    def source(self, lane, vector, weight):
        if self.constant[lane]:
            return self.data[lane]
        return torch.tanh(self.data[lane] * weight + vector)

    def fold(self, lane, vector, result):
        if not self.used[lane]:
            return vector
        # Each place has its own factor, so that rows in the wrong order show.
        factors = torch.arange(result.numel()).view(result.shape) + lane + 1
        return vector + (result * factors.double().cos()).sin().reshape(-1, WIDTH).sum(0) / 4

    def in_lane(self, lane, x):
        if self.kind == "broadcast":
            return samestep.broadcast(x, self.src, group=self.group)
        if self.kind == "all_to_all":
            return samestep.all_to_all(x, self.sizes[lane], group=self.group)
        if self.kind in ("all_gather", "reduce_scatter"):
            return getattr(samestep, self.kind)(x, group=self.group)
        return samestep.all_reduce(x, self.kind, group=self.group)

    def plain(self, lane, xs):
        if lane not in self.members:
            return xs[lane]
        position, count = self.members.index(lane), len(self.members)
        theirs = [xs[member] for member in self.members]
        if self.kind == "broadcast":
            return xs[self.src]
        if self.kind == "all_gather":
            return torch.cat(theirs)
        if self.kind == "reduce_scatter":
            return torch.stack(theirs).sum(0).tensor_split(count)[position]
        if self.kind == "all_to_all":
            parts = [
                xs[m].split(self.sizes[m]) if self.sizes[m] else xs[m].tensor_split(count)
                for m in self.members
            ]
            return torch.cat([each[position] for each in parts])
        name = {"max": "amax", "min": "amin"}.get(self.kind, self.kind)
        return getattr(torch.stack(theirs), name)(0)


def _stage(rng, generator, kind, filled, all_use):
    group = None
    if rng.random() < 0.4:
        group = rng.sample(range(LANES), rng.randint(1, LANES))
    members = [lane for lane in range(filled) if group is None or lane in group]
    rows = [rng.randint(0, 6) for _ in range(filled)]
    if kind not in ("all_gather", "all_to_all"):
        rows = [rows[0]] * filled
    middle = rng.choice([(), (2,), (1, 2)])
    data = [
        torch.randn(WIDTH, *middle, count, dtype=torch.float64, generator=generator)
        for count in rows
    ]
    data = [each.transpose(0, -1) for each in data]
    sizes = [None] * filled
    for lane in members:
        if rng.random() < 0.7:
            targets = [rng.choice(members) for _ in range(rows[lane])]
            sizes[lane] = [targets.count(member) for member in members]
    constant = [not all_use and rng.random() < 0.15 for _ in range(filled)]
    used = [all_use or rng.random() < 0.7 for _ in range(filled)]
    return Stage(kind, group, members, data, rng.choice(members or [0]), sizes, constant, used)


class Program:
    """Up to four stages, of which one is of `kind`."""

    def __init__(self, style, kind, seed):
        rng = random.Random(f"{style} {kind} {seed}")
        generator = torch.Generator().manual_seed(rng.getrandbits(32))
        self.style = style
        self.size = [2, 7, 5, 3, 13, 4, 1, 8][seed % 8]
        self.filled = filled = min(self.size, LANES)
        kinds = [kind, *rng.choices(KINDS, k=rng.randint(0, 3))]
        rng.shuffle(kinds)
        self.stages = [_stage(rng, generator, each, filled, style in NESTED) for each in kinds]
        # What each lane's loss counts for. None leaves the lane out.
        self.counts = [len(part) for part in torch.arange(self.size).tensor_split(LANES)][:filled]
        self.own_counts = rng.random() < 0.3
        if self.own_counts:
            self.counts = [rng.randint(1, 9) for _ in range(filled)]
        if style != "reentrant":
            for lane in rng.sample(range(filled), rng.randint(0, filled - 1) // 2):
                self.counts[lane] = None

    def in_lane(self, model):
        """The lane's last vector, and each collective's result."""
        lane, results = samestep.lane().index, {}

        def stages(vector):
            for number, stage in enumerate(self.stages):
                x = stage.source(lane, vector, model.weight)
                before = x.detach().clone()
                result = stage.in_lane(lane, x)
                assert torch.equal(x, before)
                assert not x.numel() or result.data_ptr() != x.data_ptr()
                results.setdefault(number, result.detach())
                vector = stage.fold(lane, vector, result)
            return vector

        start = model.starts[lane] * 1
        if self.style in ("checkpoint", "reentrant"):
            vector = checkpoint(stages, start, use_reentrant=self.style == "reentrant")
        else:
            vector = stages(start)
        if self.style == "second order":
            vector = vector + torch.autograd.grad(vector.sin().sum(), start, create_graph=True)[0]
        if self.style == "inner gradient":
            vector = stages(model.starts[lane] + torch.autograd.grad(vector.sin().sum(), start)[0])
        return vector, list(results.values())

    def loss_in_lane(self, vector):
        count = self.counts[samestep.lane().index]
        if count is None:
            return None
        return samestep.Mean(vector.cos().sum(), count) if self.own_counts else vector.cos().sum()

    def plain(self, model):
        """The whole batch's loss, and each lane's results."""
        lanes, results = range(self.filled), {}

        def stages(vectors):
            for number, stage in enumerate(self.stages):
                xs = [stage.source(i, vectors[i], model.weight) for i in lanes]
                ys = [stage.plain(i, xs) for i in lanes]
                results.setdefault(number, [y.detach() for y in ys])
                vectors = [stage.fold(i, vectors[i], ys[i]) for i in lanes]
            return torch.stack(vectors)

        starts = model.starts[: self.filled] * 1
        vectors = stages(starts)
        if self.style == "second order":
            vectors = (
                vectors + torch.autograd.grad(vectors.sin().sum(), starts, create_graph=True)[0]
            )
        if self.style == "inner gradient":
            slopes = torch.autograd.grad(vectors.sin().sum(), starts)[0]
            vectors = stages(model.starts[: self.filled] + slopes)
        counts = torch.tensor([count or 0 for count in self.counts], dtype=torch.float64)
        loss = (vectors.cos().sum(1) * counts).sum() / counts.sum()
        return loss, list(zip(*results.values(), strict=True))


class Model(nn.Module):
    def __init__(self):
        super().__init__()
        self.starts = nn.Parameter(torch.randn(LANES, WIDTH, dtype=torch.float64))
        self.weight = nn.Parameter(torch.randn(WIDTH, dtype=torch.float64))
