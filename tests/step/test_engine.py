"""The engine's own promises: a step can be dropped, and the membership replaced."""

import inspect

import pytest
import torch
import torch.nn.functional as F
from processes import results
from torch import nn

import samestep
from samestep.engine.passes import Request


class Counting(nn.Module):
    def __init__(self):
        super().__init__()
        self.calls, self.inner = 0, nn.Sequential(nn.BatchNorm1d(300), nn.Dropout())

    def forward(self, x):
        self.calls += 1
        return self.inner(x) * (1 + self.calls / 10)


def train(before_step=None, shard=False, carries=True, **options):
    run = samestep.Run(lanes=5, **options)
    model = nn.Sequential(nn.Linear(4, 300), Counting(), nn.Linear(300, 600), nn.Linear(600, 3))
    model = run.shard(model, nn.Linear) if shard else model
    optimizer = torch.optim.AdamW(model.parameters())
    run.track(model=model, optimizer=optimizer)
    carry = run.carry() if carries else None

    def loss(part):
        logits = model(part[0])
        if carry:
            logits = logits + (0 if carry.value is None else carry.value)
            carry.value = logits.mean()
        return F.cross_entropy(logits, part[1])

    losses = []
    for _ in run.range(4):
        data = torch.randn(20, 4), torch.randint(3, (20,))
        if before_step:
            before_step(run, Request("step", loss, run.split(data), [optimizer]))
        losses.append(run.step(loss, run.split(data), optimizer, clip=1.0).loss)
    return samestep.digest(model), losses, run.engine.precision.state_dict(), model[1].calls


def drop(run, request):
    # Sharded lanes need every process until `reduce`, so before that only an error drops them.
    for reduces in (True, run.engine.gatherer.is_in_use):
        step = run.engine.begin(request, run.position.calls, run.steps)
        step.run_lanes()
        if reduces:
            step.reduce()
        step.drop()


@pytest.mark.parametrize(
    ("count", "transport", "options"),
    [
        (1, "alone", {"precision": "fp16"}),
        (3, "shared", {}),
        (3, "network", {}),
        (2, "network", {"shard": True}),
    ],
)
def test_a_dropped_step_leaves_no_trace(count, transport, options):
    expected = results(1, lambda: train(**options))
    assert results(count, lambda: train(drop, **options), transport=transport) == expected * count


def test_a_dropped_step_adds_nothing_to_a_metric():
    def script():
        from torchmetrics import SumMetric

        run, model, total = samestep.Run(lanes=2), nn.Linear(1, 1), SumMetric()
        run.track(model=model, total=total)

        def loss(x):
            total.update(x.sum())
            return model(x).mean()

        drop(run, Request("backward", loss, batch := run.split(torch.ones(4, 1))))
        run.backward(loss, batch)
        return total.compute().item(), model.bias.grad.item()

    assert results(1, script) == [(4, 1)]


@pytest.mark.parametrize("transport", ["shared", "network"])
def test_the_lanes_can_be_dealt_out_anew_between_steps(transport):
    def deal(run, _):
        first, second = [(1, 2), (3, 4), (1, 4), (2, 3)][run.steps]
        membership = run.engine.membership
        membership.lanes_by_rank = [range(first), range(first, second), range(second, 5)]
        membership.hosted = membership.lanes_by_rank[membership.rank]
        membership.generation += 1

    expected = results(1, lambda: train(carries=False))
    assert results(3, lambda: train(deal, carries=False), transport=transport) == expected * 3


def test_at_most_seven_frames_lie_between_the_script_and_its_loss():
    def script():
        run, model, depths = samestep.Run(lanes=2), nn.Linear(1, 1), []
        run.track(model=model)

        def loss(x):
            depths.append(len(inspect.stack(0)))
            return model(x).mean()

        run.step(loss, run.split(torch.ones(4, 1)), torch.optim.SGD(model.parameters()))
        return max(depths) - len(inspect.stack(0)) - 1

    assert results(1, script)[0] <= 7
