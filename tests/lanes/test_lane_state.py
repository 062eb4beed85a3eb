"""What belongs to a lane stays its own while others run, and what that costs."""

import contextvars
import random
import threading

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from processes import results, same_everywhere
from torch import nn
from torch.utils.checkpoint import checkpoint

import samestep


def meet():
    samestep.all_reduce(torch.zeros(1))


def start(model, lanes=4):
    run = samestep.Run(lanes=lanes)
    torch.manual_seed(0)
    model = model()
    run.track(model=model)
    return run, model, run.split(torch.randn(3 * lanes, 4))


def gradient_bits(model):
    return samestep.digest({name: each.grad for name, each in model.named_parameters()})


def draws(with_collectives):
    run, _, batch = start(nn.Identity)

    def fn(_):
        drawn = []
        for _ in range(3):
            drawn += [torch.rand(()).item(), np.random.normal(), random.gauss(0, 1)]
            if with_collectives:
                meet()
        return {"drawn": samestep.Cat(drawn)}

    return run.evaluate(fn, [batch])["drawn"]


def test_a_collective_leaves_the_random_numbers_of_each_lane_as_they_were():
    drawn = same_everywhere(draws, True)
    assert drawn == results(1, draws, False)[0]
    assert len(set(drawn)) == 4 * 9


class Stateful(nn.Module):
    def __init__(self):
        super().__init__()
        self.linear, self.norm = nn.Linear(4, 4), nn.BatchNorm1d(4)
        self.register_buffer("edited", torch.ones(4))
        self.register_buffer("large", torch.ones(5000))
        self.register_buffer("replaced", torch.ones(4))

    def forward(self, x, pause):
        h = self.norm(self.linear(x))
        self.penalty = h.abs().mean()
        self.edited.add_(x[0])
        self.large.mul_(x[0, 0])
        self.replaced = self.replaced + x[1]
        h = h * self.edited
        pause()
        return (h * self.replaced * self.large[-1]).square().mean() + self.penalty


def train_stateful(pause):
    run, model, batch = start(Stateful)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.001)
    losses = [run.step(lambda x: model(x, pause), batch, optimizer).loss for _ in range(3)]
    return losses, samestep.digest(model)


def test_buffers_and_tensor_attributes_belong_to_the_lane():
    assert same_everywhere(train_stateful, meet) == results(1, train_stateful, lambda: None)[0]


def test_a_buffer_is_sent_with_the_values_of_its_own_lane():
    def job():
        run, model, batch = start(Stateful)

        def fn(_):
            model.edited.add_(samestep.lane().index)
            model.edited.copy_(samestep.all_reduce(model.edited))

        run.evaluate(fn, [batch])
        return model.edited.tolist()

    assert same_everywhere(job) == [1 + 2 + 3 + 4] * 4


def test_a_mode_or_parameters_swapped_around_a_collective_reach_no_other_lane():
    class Pausing(nn.Linear):
        def forward(self, x, pause):
            pause()
            return F.dropout(super().forward(x), 0.5, self.training)

    def job(pause):
        run, model, batch = start(lambda: Pausing(4, 4))
        weight = model.weight

        def fn(x):
            student = model(x, lambda: None)
            model.eval()
            teacher = torch.func.functional_call(model, {"weight": model.weight * 2}, (x, pause))
            model.train()
            return F.mse_loss(student, teacher)

        run.backward(fn, batch)
        assert model.weight is weight
        assert model.training
        return gradient_bits(model)

    assert same_everywhere(job, meet) == results(1, job, lambda: None)[0]


def under_autocast(where):
    run, model, batch = start(lambda: nn.Linear(4, 4))

    def fn(x):
        with torch.autocast("cpu", torch.bfloat16):
            return body(x)

    def body(x):
        total = samestep.all_reduce(model(x), "mean")
        output = model(total)
        assert total.dtype == output.dtype == torch.bfloat16
        return output.float().square().mean()

    with torch.autocast("cpu", torch.bfloat16, enabled=where == "around"):
        run.backward(body if where == "around" else fn, batch)
    plain = model(model(batch.whole().view(4, 3, 4)).mean(0)).square().mean()
    expected = torch.autograd.grad(plain, model.weight)[0]
    assert (model.weight.grad - expected).norm() < 0.03 * expected.norm()
    return gradient_bits(model)


@pytest.mark.parametrize("where", ["inside", "around"])
def test_autocast_holds_in_every_lane(where):
    same_everywhere(under_autocast, where)


def test_the_modes_of_the_caller_hold_in_every_lane():
    class Doubling(torch.overrides.TorchFunctionMode):
        def __torch_function__(self, function, types, args=(), kwargs=None):
            result = function(*args, **(kwargs or {}))
            return 2 * result if function is torch.ones else result

    def job():
        run, _, batch = start(nn.Identity)

        def fn(_):
            meet()
            modes = [torch.is_grad_enabled(), torch.is_inference_mode_enabled()]
            return {"modes": samestep.Cat([*modes, torch.ones(()).item(), torch.get_num_threads()])}

        with torch.inference_mode(), Doubling():
            first = run.evaluate(fn, [batch])["modes"]
        return first, run.evaluate(fn, [batch])["modes"]

    assert same_everywhere(job) == ([False, True, 2, 1] * 4, [False, False, 1, 1] * 4)


def test_context_variables_hold_in_every_lane():
    def job():
        run, _, batch = start(nn.Identity)
        setting = contextvars.ContextVar("setting", default="default")
        setting.set("the script's")

        def fn(_):
            meet()
            return {"seen": samestep.Cat([setting.get()])}

        return run.evaluate(fn, [batch])["seen"]

    assert results(1, job) == [["the script's"] * 4]


@pytest.mark.skipif(not hasattr(torch.jit, "script"), reason="torch has dropped TorchScript")
def test_a_torchscript_model_keeps_its_buffers_across_a_collective():
    def job(convert):
        run, model, batch = start(lambda: convert(nn.BatchNorm1d(4)))
        run.backward(lambda x: samestep.all_reduce(model(x)).sin().mean(), batch)
        return samestep.digest(model)

    assert same_everywhere(job, torch.jit.script) == results(1, job, lambda model: model)[0]


def with_dropout(reentrant):
    run, model, batch = start(lambda: nn.ModuleList(nn.Linear(4, 4) for _ in range(3)))

    def block(layer, x):
        return F.dropout(samestep.all_reduce(F.dropout(layer(x))).tanh())

    def fn(x):
        x = model[0](x)
        for layer in model[1:]:
            if reentrant is None:
                x = block(layer, x)
            else:
                x = checkpoint(block, layer, x, use_reentrant=reentrant)
        return x.square().mean()

    run.backward(fn, batch)
    run.backward(fn, batch)
    return gradient_bits(model)


@pytest.mark.parametrize("reentrant", [False, True])
def test_checkpointed_blocks_draw_the_same_dropout_again(reentrant):
    assert same_everywhere(with_dropout, reentrant) == results(1, with_dropout, None)[0]


def test_threads_start_at_the_first_collective_and_are_kept_until_the_end():
    def lane_threads():
        return [each for each in threading.enumerate() if each.name.startswith("samestep lane")]

    def job():
        run, model, batch = start(lambda: nn.Linear(4, 4))
        run.ignore(used := set())

        def fn(x, pause):
            used.add(threading.current_thread())
            pause()
            return model(x).sum()

        with run:
            run.backward(lambda x: fn(x, lambda: None), batch)
            assert used == {threading.current_thread()}
            assert not lane_threads()
            for _ in range(3):
                run.backward(lambda x: fn(x, meet), batch)
            threads = lane_threads()
        for thread in threads:
            thread.join(30)
        return len(threads), len(used), len(lane_threads())

    assert results(1, job) == [(3, 4, 0)]
    assert results(4, job) == [(0, 1, 0)] * 4
