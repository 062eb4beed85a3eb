"""A lane's backward pass is a rank's: where it starts, and what hooks see of it."""

import copy
import os

import pytest
import torch
import torch.distributed as dist
from plain_loop import Comparison, fit
from processes import results, same_everywhere
from torch import nn
from torch.multiprocessing.reductions import StorageWeakRef
from torch.utils.checkpoint import checkpoint

import samestep


class Inject(torch.autograd.Function):
    """Adds an auxiliary loss in the backward pass, as some mixtures of experts do."""

    forward = staticmethod(lambda ctx, x, auxiliary: x.view_as(x))
    backward = staticmethod(lambda ctx, gradient: (gradient, torch.ones(()).double()))


class Nonlinear(nn.Module):
    """Nothing in its backward pass is linear in the gradient that comes in."""

    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.first, self.second, self.gate = (nn.Linear(5, 5).double() for _ in range(3))
        self.first.bias.register_hook(lambda gradient: gradient.clamp(-0.01, 0.01))
        self.second.register_full_backward_hook(lambda _, inputs, __: (inputs[0].tanh(),))

    def forward(self, x):
        hidden = self.first(x)
        hidden.register_hook(lambda gradient: gradient / gradient.norm())
        return Inject.apply(self.second(hidden), self.gate(x).square().mean()).square().mean()


def inputs(size=12):
    return torch.randn(size, 5, dtype=torch.double, generator=torch.Generator().manual_seed(1))


def under_ddp():
    dist.init_process_group("gloo")
    model = nn.parallel.DistributedDataParallel(Nonlinear())
    model(inputs().chunk(dist.get_world_size())[int(os.environ["RANK"])]).backward()
    dist.barrier()
    return [each.grad for each in model.parameters()]


@pytest.mark.parametrize("lanes", [3, 4])
def test_a_backward_pass_that_is_not_linear_gives_ddps_gradient(lanes):
    def gradients():
        run, model, found = samestep.Run(lanes=lanes), Nonlinear(), []
        run.track(model=model)
        for fn in (model, lambda x: samestep.Mean(model(x), 7 * len(x))):
            model.zero_grad()
            run.backward(fn, run.split(inputs()))
            found.append([each.grad.tolist() for each in model.parameters()])
        return found

    expected = results(lanes, under_ddp)[0]
    for found in same_everywhere(gradients):
        found = [torch.tensor(each, dtype=torch.double) for each in found]
        torch.testing.assert_close(found, expected, rtol=0, atol=1e-14)


@pytest.mark.parametrize("counts", [(5, 1, 9), (0, 2, 300)])
def test_lanes_of_unequal_counts_weight_each_others_gradients_in_a_collective(counts):
    def gap():
        run, model = samestep.Run(lanes=3), nn.Linear(5, 5).double()
        plain = copy.deepcopy(model)
        run.track(model=model)

        def loss(x):
            hidden = model(x)
            value = (hidden * samestep.all_reduce(hidden.sum(0))).sin().mean()
            return samestep.Mean(value, counts[samestep.lane().index])

        run.backward(loss, run.split(inputs()))
        hidden = plain(inputs())
        means = (hidden * hidden.sum(0)).sin().view(3, -1).mean(1)
        (means * torch.tensor(counts)).sum().div(sum(counts)).backward()
        return float((model.weight.grad - plain.weight.grad).abs().max())

    assert same_everywhere(gap) < 1e-14


@pytest.mark.parametrize("lanes", [1, 3])
def test_an_fp16_loss_does_not_overflow_its_own_seed(lanes):
    def gradient():
        run, model = samestep.Run(lanes=lanes, precision="fp16"), nn.Linear(5, 1)
        run.track(model=model)
        result = run.backward(lambda x: model(x).mean() / 64, run.split(inputs().float()))
        return result.skipped, model.bias.grad.item()

    assert results(1, gradient) == [(False, pytest.approx(1 / 64, rel=1e-3))]


def test_a_post_accumulate_hook_finds_each_lanes_gradient_whenever_it_is_registered():
    def seen():
        run, model, found = samestep.Run(lanes=4), nn.Linear(1, 1), []
        optimizer = torch.optim.SGD(model.parameters(), lr=1.0)
        run.track(model=model)
        batch = run.split(torch.arange(4.0).view(4, 1))
        run.step(lambda x: model(x).mean(), batch, optimizer)

        def halve(weight):
            found.append(weight.grad.item())
            weight.grad /= 2

        model.weight.register_post_accumulate_grad_hook(halve)
        before = model.weight.item()
        run.step(lambda x: model(x).mean(), batch, optimizer)
        return found, before - model.weight.item()

    assert results(1, seen) == [([0, 1, 2, 3], pytest.approx(0.75))]


def test_a_large_gradient_is_freed_before_the_next_is_made():
    def held():
        run, made, alive = samestep.Run(lanes=2), [], []
        model = nn.Sequential(*(nn.Linear(400, 400, bias=False) for _ in range(3)))
        run.track(model=model)

        def look(weight):
            alive.append(sum(not each.expired() for each in made))
            made.append(StorageWeakRef(weight.grad.untyped_storage()))

        for layer in model:
            layer.weight.register_post_accumulate_grad_hook(look)
        run.backward(lambda x: model(x).mean(), run.split(torch.randn(4, 400)))
        return alive

    assert results(1, held) == [[0] * 6]


def test_parameters_that_the_optimizer_lacks_keep_their_grad():
    def grads():
        run = samestep.Run(lanes=2)
        student, critic, teacher = (nn.Linear(5, 5).double() for _ in range(3))
        optimizer = torch.optim.SGD(student.parameters(), lr=0.1)
        run.track(student=student, critic=critic)
        critic.bias.grad = torch.ones(5).double()
        target = teacher(inputs(1))  # its graph is outside fn, and is never needed
        for _ in range(3):
            run.step(lambda x: (critic(student(x)) - target).mean(), run.split(inputs()), optimizer)
        return critic.bias.grad.tolist(), critic.weight.grad, teacher.weight.grad

    assert results(1, grads) == [([1.0] * 5, None, None)]


def test_hooks_are_gone_after_the_run():
    def hooks():
        with samestep.Run() as run:
            run.track(model=(model := nn.Linear(5, 1).double()))
            run.backward(lambda x: model(x).mean(), run.split(inputs()))
        return len(model.weight._post_accumulate_grad_hooks)

    assert results(1, hooks) == [0]


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.half])
@pytest.mark.parametrize("way", ["step", "backward", "sparse"])
def test_gradients_of_16_bit_parameters_are_summed_in_32_bits(dtype, way):
    """In 16 bits, the first sum loses the 1 or overflows."""
    terms = [60000.0, 60000.0, -60000.0, 0.0] if dtype is torch.half else [512.0, 1.0, -512.0, 0.0]

    def gradient():
        run, model = samestep.Run(lanes=4), nn.Embedding(1, 70, sparse=way == "sparse").to(dtype)
        nn.init.zeros_(model.weight)
        run.track(model=model)
        arguments = lambda x: model(x.long() * 0).float().sum() * x, run.split(torch.tensor(terms))
        if way == "step":
            run.step(*arguments, torch.optim.SGD(model.parameters(), lr=1.0))
            return (-model.weight).unique().tolist()
        run.backward(*arguments)
        assert model.weight.grad.dtype is dtype
        return model.weight.grad.to_dense().unique().tolist()

    assert same_everywhere(gradient) == [sum(terms) / 4]


@pytest.mark.parametrize("make", [torch.optim.AdamW, torch.optim.Adafactor])
def test_a_layer_that_several_reentrant_checkpoints_share(make):
    def shared(run):
        layer, head = nn.Linear(6, 6).double(), nn.Linear(6, 3).double()
        model = nn.ModuleList([layer, head])

        def loss(part):
            x = part[0].requires_grad_()
            for _ in range(3):
                x = checkpoint(layer, x.tanh(), use_reentrant=True)
            return head(layer(x)).square().mean()

        return fit(run, model, make(model.parameters()), loss, clip=0.1)

    Comparison({"shared": shared}).check("shared")
