"""A hook on the optimizer, or a wrapper around its step, runs and changes no bit."""

import functools

import pytest
import torch
from plain_loop import Comparison, fit, mlp
from processes import same_everywhere
from torch import nn, optim
from torch.optim.optimizer import register_optimizer_step_post_hook

import samestep

MAKERS = {
    "AdamW": optim.AdamW,
    "momentum": functools.partial(optim.SGD, lr=0.1, momentum=0.9, weight_decay=0.1),
    "Adagrad": optim.Adagrad,
    "NAdam": optim.NAdam,
}


def wrap_instance(optimizer, note):
    step = optimizer.step
    optimizer.step = lambda: (note(), step())


def wrap_class(optimizer, note):
    step = type(optimizer).step
    type(optimizer).step = functools.wraps(step)(lambda self: (note(), step(self)))
    return lambda: setattr(type(optimizer), "step", step)


# Each may return what undoes it.
WAYS = {
    "before": lambda optimizer, note: optimizer.register_step_pre_hook(note).remove,
    "after": lambda optimizer, note: optimizer.register_step_post_hook(note).remove,
    "global": lambda optimizer, note: register_optimizer_step_post_hook(note).remove,
    "instance": wrap_instance,
    "class": wrap_class,
}


def observed(run, make, dtype, way, only_main=False):
    torch.manual_seed(0)
    model, seen = nn.Sequential(nn.Linear(6, 301), nn.Tanh(), nn.Linear(301, 3)).to(dtype), []
    optimizer = make([{"params": model[0].parameters()}, {"params": model[2].parameters()}])
    is_here = way and (run.is_main or not only_main)
    undo = is_here and way(optimizer, lambda *_: seen.append(model[0].bias.grad.any()))
    fit(run, model, optimizer, lambda part: model(part[0].to(dtype)).square().mean(), clip=0.1)
    if undo:
        undo()
    assert seen == [True] * 6 * bool(is_here)
    state = optimizer.state_dict()["state"]
    flat = {f"{index} {key}": state[index][key] for index in state for key in state[index]}
    return samestep.digest(model), samestep.digest(flat)


@pytest.mark.parametrize("dtype", [torch.float, torch.bfloat16])
@pytest.mark.parametrize("name", MAKERS)
def test_weights_and_state_are_those_of_a_run_without(name, dtype):
    def digests():
        case = functools.partial(observed, samestep.Run(lanes=3), MAKERS[name], dtype)
        found = {key: case(way) for key, way in WAYS.items()}
        return case(None), found | {"on one process": case(WAYS["after"], only_main=True)}

    expected, found = same_everywhere(digests, layouts=[(1, "alone"), (3, "shared")])
    assert found == dict.fromkeys(found, expected)


def edited(run):
    model = mlp()
    model[2].bias.requires_grad_(False)
    optimizer = optim.AdamW(model.parameters(), lr=0.02)

    def edit(*_):
        model[0].weight.grad = model[0].weight.grad.t().contiguous().t().clamp(-0.01, 0.01)
        model[0].bias.grad = None
        model[2].bias.grad = torch.ones(3).double()

    optimizer.register_step_pre_hook(edit)
    return fit(run, model, optimizer)


def test_what_a_hook_does_to_the_gradients_counts():
    Comparison({"edited": edited}).check("edited")
