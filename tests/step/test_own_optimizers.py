"""An optimizer's own `step`: the gradient that it wants, its random numbers and its collectives."""

import os
import random
import signal

import numpy as np
import pytest
import torch
import torch.distributed as dist
from processes import results
from torch import nn
from torch.optim import SGD, Optimizer
from torch.utils.checkpoint import checkpoint

import samestep
from samestep import SamestepError


def by_parts(run, loss, batch, optimizer):
    for part in run.parts(batch):
        loss(part).backward()
    optimizer.step()
    optimizer.zero_grad()


def by_backward(run, loss, batch, optimizer):
    run.backward(loss, batch)
    optimizer.step()
    optimizer.zero_grad()


def by_step(run, loss, batch, optimizer):
    run.step(loss, batch, optimizer)


def train_beside(run, way, other, use, update, is_tracked=False):
    """The loss passes through `other`, whose optimizer the loop steps after `update`."""
    model = nn.Linear(2, 2)
    own = SGD(other.parameters() if isinstance(other, nn.Module) else [other], 0.1)
    run.track(model=model, optimizer=(optimizer := SGD(model.parameters(), 0.1)))
    if is_tracked:
        run.track(other=other)
    for step in range(4):
        batch = run.split(x := torch.randn(6, 2))
        way(run, lambda x, step=step: use(other, model(x), step).mean(), batch, optimizer)
        if update(own, x):
            own.step()
    return samestep.digest(model)


def test_a_gradient_that_no_lane_sums_is_refused_only_if_an_optimizer_wants_it():
    def job():
        def call(other, y, step):
            return other(y)

        def scale(other, y, step):
            return other * y

        def later(other, y, step):
            return other(y) if step > 1 else y

        def hidden(other, y, step):
            return checkpoint(other, y, use_reentrant=True)

        def head():
            torch.manual_seed(0)
            return nn.Linear(2, 1)

        def lone():
            return torch.ones((), requires_grad=True)

        def on_its_own(other, use):
            def update(own, x):
                own.zero_grad(set_to_none=False)
                use(other, x.clone().requires_grad_(), 9).square().mean().backward()
                return True

            return other, use, update

        run, found = samestep.Run(lanes=3), []
        for way in by_parts, by_backward, by_step:
            for make, use in (head, call), (lone, scale), (head, later), (head, hidden):
                with pytest.raises(SamestepError, match=r"SGD holds a tensor .* no tracked model"):
                    train_beside(run, way, make(), use, lambda *_: True)
                found.append(train_beside(run, way, make(), use, lambda *_: False))  # a teacher
                found.append(train_beside(run, way, *on_its_own(make(), use)))  # a discriminator
        with pytest.raises(SamestepError, match=r"no gradient for other.weight, since run.step"):
            train_beside(run, by_step, head(), call, lambda *_: True, is_tracked=True)
        return found

    assert results(3, job) == results(1, job) * 3


class Langevin(Optimizer):
    def __init__(self, parameters):
        super().__init__(parameters, {})
        self.own, self.drawn = random.Random(1), []

    @torch.no_grad()
    def step(self):
        self.drawn.append(noise := random.random() + np.random.rand())
        for each in self.param_groups[0]["params"]:
            each -= 0.1 * each.grad + torch.randn_like(each) * noise * self.own.random()


def test_an_optimizer_that_draws_has_one_digest_on_any_processes_and_over_a_resume(tmp_path):
    def train(folder, stop_at):
        with samestep.Run(folder, lanes=3, progress=False) as run:
            model = nn.Sequential(nn.Linear(2, 4), nn.Dropout(), nn.Linear(4, 1))
            run.track(model=model, optimizer=(optimizer := Langevin(model.parameters())))
            for step in run.range(4):
                run.step(lambda x: model(x).mean(), run.split(torch.randn(6, 2)), optimizer)
                if step == stop_at:
                    os.kill(os.getpid(), signal.SIGTERM)
            assert len(set(optimizer.drawn)) == 4
            return samestep.digest(model)

    def alone():
        with pytest.raises(SystemExit, match="75"):
            train(tmp_path, 1)
        return train(None, None)

    def several():
        class Syncing(SGD):
            def step(self):
                dist.all_reduce(self.param_groups[0]["params"][0].grad)

        found = train(tmp_path, None)
        for way in by_step, by_parts:
            with samestep.Run(lanes=3) as run:
                run.track(model=(model := nn.Linear(2, 1)))
                arguments = lambda x, model=model: model(x).mean(), run.split(torch.ones(3, 2))
                with pytest.raises(SamestepError, match=r"Syncing.step .* all_reduce.*--ranks"):
                    way(run, *arguments, Syncing(model.parameters()))
                dist.all_reduce(torch.ones(1))  # the loop's own is fine
        return found

    assert results(1, alone) * 3 == results(3, several)
