"""Layers written for DDP, each with one habit of real models. All map [rows, 4] to [rows, 4].

DDP shares only buffers, so whatever else a layer keeps between steps is its rank's own.
"""

import types
from collections import deque
from dataclasses import dataclass

import numpy as np
import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import nn
from torch.utils.checkpoint import checkpoint

LAYERS = {}


class Layer(nn.Module):
    def __init_subclass__(cls):
        LAYERS[cls.__name__] = cls

    def __init__(self):
        super().__init__()
        self.linear = nn.Linear(4, 4)
        self.prepare()

    def prepare(self):
        pass


def world_mean(x):
    dist.all_reduce(total := x.detach().mean(0))
    return total / dist.get_world_size()


class ReluSummedInPlace(Layer):
    def forward(self, x):
        y = F.relu(self.linear(x))
        dist.all_reduce(y, group=dist.new_group([0, 1]))
        return y


class ByRank(Layer):
    def prepare(self):
        self.size = dist.get_world_size()

    def forward(self, x):
        return self.linear(x) * (1 + dist.get_rank() / self.size)


class GatheredWithOwnSlot(Layer):
    def forward(self, x):
        h = self.linear(x).sin()
        dist.all_gather(parts := [torch.empty_like(h) for _ in range(dist.get_world_size())], h)
        parts[dist.get_rank()] = h
        return h * torch.cat(parts).mean(0)


class Differentiable(Layer):
    def forward(self, x):
        from torch.distributed.nn import functional

        h = functional.all_reduce(self.linear(x).sin()) * x
        h = h + torch.stack(functional.all_gather(h))[-1].cos()
        return h + functional.broadcast(h, 1).sin()


class Functional(Layer):
    def forward(self, x):
        from torch.distributed._functional_collectives import all_gather_tensor_autograd

        return x * all_gather_tensor_autograd(self.linear(x), 0, dist.group.WORLD).sin().mean(0)


class BatchNorm(Layer):
    def prepare(self):
        self.norm = nn.BatchNorm1d(4)

    def forward(self, x):
        return self.norm(self.linear(x))


class Queue(Layer):
    """Large enough to be watched by itself."""

    def prepare(self):
        self.register_buffer("queue", torch.randn(1000, 4))
        self.register_buffer("at", torch.zeros((), dtype=torch.long))

    def forward(self, x):
        old = self.queue[: int(self.at) + 1].mean(0)
        self.queue.data[int(self.at)] = x.detach()[0]
        self.at += 1
        return self.linear(x) + old + world_mean(self.queue[:4])


class ReplacedBuffers(Layer):
    def prepare(self):
        self.register_buffer("now", torch.zeros(4))
        self.register_buffer("earlier", torch.ones(4))

    def forward(self, x):
        self.earlier, self.now = self.now, 0.5 * self.earlier + x.detach().mean(0)
        return self.linear(x) * self.now + self.earlier


class RegisteredInForward(Layer):
    def prepare(self):
        self.register_buffer("first", torch.zeros(1))
        self.length = 0

    def forward(self, x):
        if not hasattr(self, "centre"):
            self.register_buffer("centre", x.detach().mean(0))
        self.length += 1
        self.register_buffer("table", torch.arange(self.length).double(), self.length % 2 == 0)
        return self.linear(x - self.centre) + self.table.mean()


class Resized(Layer):
    def prepare(self):
        self.register_buffer("seen", torch.zeros(3000))

    def forward(self, x):
        self.seen.resize_(len(self.seen) + 1000)[-1000:] = x.detach().sum()
        return self.linear(x) + self.seen.mean()


class Attributes(Layer):
    def prepare(self):
        self.calls, self.history, self.cache = 0, deque(maxlen=2), {}
        self.meter = types.SimpleNamespace(total=0.0, values=[])
        self.tensor, self.array = torch.ones(4).double(), np.ones(4)
        self.generator = torch.Generator().manual_seed(1)

    def forward(self, x):
        self.calls += 1
        self.penalty = self.linear(x).square().mean()
        self.history.append(mean := world_mean(x))
        self.cache.setdefault((self.calls % 2, "mean"), mean)
        self.meter.total += self.calls
        self.meter.values.append(self.calls)
        self.tensor.mul_(0.9)
        self.array[self.calls % 4] += 1
        noise = torch.rand(4, generator=self.generator)
        kept = sum(self.history) + sum(self.cache.values()) + self.tensor + torch.tensor(self.array)
        return x * self.penalty + noise + kept * sum(self.meter.values) / self.meter.total


class CachedTargets(Layer):
    def prepare(self):
        self.targets, self.length = {}, 0

    def forward(self, x):
        if x.device.type not in self.targets:
            self.targets[x.device.type] = torch.arange(4) + 4 * dist.get_rank()
            self.length = len(x)
        return self.linear(x) + self.targets[x.device.type] / self.length / 10


class OwnStatistics(Layer):
    def prepare(self):
        self.hidden, self.total, self.best = None, 0.0, -1.0
        self.recent, self.by_sign, self.signs = deque(maxlen=2), {}, set()
        self.small, self.large = torch.zeros(4).double(), torch.zeros(3000, 4).double()
        self.array, self.generator = np.zeros(4), np.random.default_rng(0)

    def forward(self, x):
        mean = x.detach().mean(0)
        old = 0 if self.hidden is None else self.hidden
        self.hidden, self.total = 0.5 * old + mean, self.total + float(mean[0])
        self.best = max(self.best, float(mean[1]))
        self.recent.append(mean)
        self.by_sign.setdefault(sign := bool(mean[2] > 0), []).append(float(mean[3]))
        self.signs.add(sign)
        self.small += mean
        self.large.data[1] += mean
        self.array += mean.numpy()
        noise = self.generator.random(1 + dist.get_rank()).sum()
        kept = (
            self.hidden + sum(self.recent) + self.small + self.large[1] + torch.tensor(self.array)
        )
        numbers = self.total + self.best + sum(self.by_sign[sign]) + len(self.signs) + noise
        return self.linear(x) + (kept + numbers) / 10

    def between(self, step):
        self.hidden = self.hidden.detach()
        if step == 1:
            self.total, self.best = 0.0, -1.0
            self.small.zero_()
            self.recent.append(torch.ones(4))


class Slotted:
    __slots__ = "last", "total", "values"

    def __init__(self):
        self.total, self.values = 0.0, []


class ResetsThatLaneZeroHides(Layer):
    """It also has an object with slots, and keeps an output that the script's own pass replaces."""

    def prepare(self):
        self.count, self.kept, self.decayed, self.items = 0, None, 0.0, []
        self.sums, self.meter = torch.zeros(4).double(), Slotted()

    def forward(self, x):
        self.output, meter = self.linear(x), self.meter
        meter.total += getattr(meter, "last", 0.0)
        meter.last = x.mean().item()
        meter.values.append(meter.last)
        if dist.get_rank():
            self.count, self.decayed = self.count + 1, self.decayed + 0.1
            self.kept = x.detach() if self.kept is None else self.kept
            self.items.append(meter.last)
            self.sums += x.detach()[0]
        numbers = self.count + self.decayed + sum(self.items) + meter.total + sum(meter.values)
        return self.output + self.sums + numbers / 10 + (0 if self.kept is None else self.kept)

    def between(self, step):
        self.output = torch.ones(2)
        self.decayed = self.decayed * 1
        if step == 1:
            self.count, self.kept, self.items = 0, None, []
            self.sums.zero_()


class Rollouts(Layer):
    """It replaces a list that is its rank's own, and one that it has just added to."""

    def prepare(self):
        self.kept, self.pending = None, []

    def forward(self, x):
        self.pending.append(x.detach().mean(0))
        if self.kept is None or len(self.pending) == 2:
            self.kept, self.pending = [{"mean": sum(self.pending)}], []
        return self.linear(x) + self.kept[0]["mean"] + sum(self.pending)


class OneRankWrites(Layer):
    def prepare(self):
        self.scale, self.shift, self.notes = 1.0, torch.zeros(4).double(), {"old": [0.5]}
        self.steps = 0

    def forward(self, x):
        self.steps += 1
        if dist.get_rank() == self.steps % 3:
            self.scale *= 0.9
            self.shift.add_(0.1)
            self.notes = {f"at {self.steps}": [0.1 * self.steps]}
        elif dist.get_rank() == 3:
            next(iter(self.notes.values())).append(0.2)
        return self.linear(x) * self.scale + self.shift + sum(map(sum, self.notes.values()))


class MomentumEncoder(Layer):
    def prepare(self):
        self.keys = nn.ModuleList(nn.Linear(4, 4) for _ in range(3)).requires_grad_(False)

    def forward(self, x):
        query, (assigned, through_data, in_place) = self.linear.weight.data, self.keys
        assigned.weight.data = 0.5 * assigned.weight.data + 0.5 * query
        through_data.weight.data.lerp_(query, 0.3)
        in_place.weight.mul_(0.7).add_(query)
        return self.linear(x) * sum(key(x) for key in self.keys) + world_mean(x)


class SpectralNorm(Layer):
    def prepare(self):
        self.linear = nn.utils.parametrizations.spectral_norm(self.linear)

    def forward(self, x):
        return self.linear(x)


class Hooks(Layer):
    def prepare(self):
        def halve(parameter):
            parameter.grad.mul_(0.5).add_(world_mean(parameter.grad[None]))

        self.linear.weight.register_hook(lambda gradient: gradient.clamp(-0.02, 0.02))
        self.linear.bias.register_post_accumulate_grad_hook(halve)
        self.linear.register_forward_hook(lambda _, __, output: output.sin())
        self.linear.register_full_backward_pre_hook(lambda _, gradients: (gradients[0].tanh(),))

    def forward(self, x):
        (h := self.linear(x) + x).register_hook(torch.sin)
        return h


class HookOnFirstUse(Layer):
    def forward(self, x):
        if not getattr(self, "is_hooked", False):
            self.linear.register_forward_hook(lambda _, __, output: 2 * output)
            self.is_hooked = True
        return self.linear(x)


class _Recomputed(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, layer):
        ctx.x, ctx.layer = x.detach(), layer
        return layer(x).tanh()

    @staticmethod
    def backward(ctx, gradient):
        with torch.enable_grad():
            ctx.layer(x := ctx.x.requires_grad_()).tanh().backward(gradient)
        return x.grad, None


class BackwardInBackward(Layer):
    def forward(self, x):
        return _Recomputed.apply(x, self.linear)


class Checkpointed(Layer):
    def forward(self, x):
        return checkpoint(lambda x: self.linear(x) * world_mean(x), x, use_reentrant=False)


@dataclass(frozen=True)
class Stack:
    names: tuple[str, ...]

    def build(self):
        layers = [each for name in self.names for each in (LAYERS[name](), nn.Tanh())]
        return nn.Sequential(nn.Linear(4, 4), *layers).double()

    @staticmethod
    def loss(model, part):
        return (model(part) - part.flip(1)).square().mean()

    @staticmethod
    def between(model, step):
        for layer in model:
            if hasattr(layer, "between"):
                layer.between(step)

    @staticmethod
    def batch(step):
        return torch.randn(12, 4, generator=torch.Generator().manual_seed(step)).double()
