"""Mistakes raise at once, and say where and how to mend them."""

import functools
import inspect
import os
import signal
import threading
import time
import traceback

import pytest
import torch
from processes import Job, results, same_everywhere
from torch import nn
from torch.utils.checkpoint import checkpoint

import samestep


def different_calls(lane, x):
    if lane == 1:
        return samestep.all_gather(x)
    return samestep.all_reduce(x)


def crossed_groups(lane, x):
    return samestep.all_reduce(x, group=[lane, (lane + 1) % 3])


def unused_in_reentrant_checkpoint(lane, x):
    total = checkpoint(samestep.all_reduce, x, use_reentrant=True)
    return total if lane else x


def unused_in_inner_gradient(lane, x):
    total = samestep.all_reduce(x)
    torch.autograd.grad(total.sum() if lane else x.sum(), x, retain_graph=True)
    return samestep.all_gather(x)


def graph_freed_under_a_collective(lane, x):
    h = x.sin()
    samestep.all_reduce(h)
    return x + torch.autograd.grad(h.sum(), x)[0]


MISTAKES = {
    "reentrant": (unused_in_reentrant_checkpoint, "lane 0: has returned", "use_reentrant=False"),
    "calls": (different_calls, "same calls in the same order"),
    "ops": (
        lambda lane, x: samestep.all_reduce(x, "max" if lane else "min"),
        "lane 0: all_reduce(min) of [2, 3] float32",
        "lanes 1 and 2: all_reduce(max) of [2, 3] float32",
    ),
    "sources": (lambda lane, x: samestep.broadcast(x, lane), "lane 2: broadcast(src=2)"),
    "dtypes": (
        lambda lane, x: samestep.all_gather(x.double() if lane == 2 else x),
        "lane 2: all_gather of [2, 3] float64",
        "one dtype",
    ),
    "widths": (lambda lane, x: samestep.all_gather(x[:, lane:]), "[2, 1]", "shapes must be equal"),
    "short sum": (lambda lane, x: samestep.all_reduce(x[lane // 2 :]), "[1, 3]", "drop_last=True"),
    "short max": (lambda lane, x: samestep.all_reduce(x[lane // 2 :], "max"), "drop_last=True"),
    "short scatter": (lambda lane, x: samestep.reduce_scatter(x[lane // 2 :]), "drop_last=True"),
    "absent": (lambda lane, x: samestep.all_reduce(x) if lane else x, "lane 0: has returned"),
    "groups": (crossed_groups, "over lanes 0 and 2", "wait for each other"),
    "inner": (unused_in_inner_gradient, "the backward of all_reduce(sum)", "autograd.grad"),
    "freed": (graph_freed_under_a_collective, "retain_graph=True"),
    "op": (lambda lane, x: samestep.all_reduce(x, "product"), "not 'product'"),
    "group": (lambda lane, x: samestep.all_reduce(x, group=[0, 3]), "lanes are 0 to 2"),
    "src": (lambda lane, x: samestep.broadcast(x, 5), "src is lane 5"),
    "sizes": (lambda lane, x: samestep.all_to_all(x, [1, 1, 1]), "tensor's 2 rows"),
    "number": (lambda lane, x: samestep.all_reduce(1.5), "needs a dense tensor, not 1.5"),
    "scalar": (lambda lane, x: samestep.reduce_scatter(x.sum()), "at least one dimension"),
    "detached": (lambda lane, x: samestep.all_reduce(x).detach(), "doesn't depend on any"),
}


def start():
    run = samestep.Run(lanes=3)
    weight = nn.Parameter(torch.ones(2, 3))
    run.track(weight=weight)
    run.ignore("unwound")
    batch = run.split(torch.zeros(3))
    return lambda fn: run.backward(lambda _: fn(samestep.lane().index, weight * 1).sum(), batch)


def make_every_mistake():
    backward, messages = start(), {}
    for name, (fn, *_) in MISTAKES.items():
        with pytest.raises(samestep.SamestepError) as caught:
            backward(fn)
        messages[name] = str(caught.value)
    assert backward(lambda _, x: samestep.all_reduce(x)).loss == 18
    return messages


@functools.cache
def messages():
    return same_everywhere(make_every_mistake)


@pytest.mark.parametrize("name", MISTAKES)
def test_every_process_names_the_mistake(name):
    for words in MISTAKES[name][1:]:
        assert words in messages()[name]


def test_a_mismatch_names_the_line_of_each_lane():
    first = inspect.getsourcelines(different_calls)[1]
    assert messages()["calls"].splitlines()[1:3] == [
        f"  lanes 0 and 2: all_reduce(sum) of [2, 3] float32, at {__file__}:{first + 3}",
        f"  lane 1: all_gather of [2, 3] float32, at {__file__}:{first + 2}",
    ]


def test_a_reentrant_checkpoint_that_appears_later_loses_no_gradient():
    def job():
        class CheckpointFunction(torch.utils.checkpoint.CheckpointFunction):
            """Another library's copy."""

        run = samestep.Run()
        model = nn.Sequential(nn.Linear(2, 2), nn.Linear(2, 1))
        run.track(model=model)
        batch = run.split(torch.ones(1, 2))

        def fn(x):
            x.requires_grad_()
            return model[1](first_layer(x)).sum()

        first_layer = model[0]
        run.backward(fn, batch)
        once = model[0].weight.grad.clone()
        first_layer = functools.partial(checkpoint, model[0], use_reentrant=True)
        run.backward(fn, batch)
        assert torch.equal(model[0].weight.grad, 2 * once)
        first_layer = functools.partial(CheckpointFunction.apply, model[0], True)
        run.backward(fn, batch)
        assert torch.equal(model[0].weight.grad, 3 * once)

    results(1, job)


def fail_in(culprit, when, unwound):
    def own_mistake(*_):
        raise KeyError("the user's own")

    def fn(lane, x):
        try:
            if (lane, when) == (culprit, "first"):
                own_mistake()
            total = samestep.all_reduce(x)
            if (lane, when) == (culprit, "between"):
                own_mistake()
            if (lane, when) == (culprit, "backward"):
                total.register_hook(own_mistake)
            return samestep.all_reduce(total)
        finally:
            unwound.append(lane)

    return fn


def test_an_exception_unwinds_the_other_lanes_and_the_run_goes_on():
    def job():
        backward = start()
        for culprit in range(3):
            for when in ("first", "between", "backward"):
                unwound = []
                with pytest.raises(KeyError, match="the user's own") as caught:
                    backward(fail_in(culprit, when, unwound))
                assert traceback.extract_tb(caught.tb)[-1].name == "own_mistake"
                assert caught.value.__context__ is None
                assert sorted(unwound) == list(range(culprit + 1 if when == "first" else 3))
                assert backward(lambda _, x: samestep.all_reduce(x)).loss == 18

    results(1, job)


@pytest.mark.parametrize("transport", ["shared", "network"])
def test_an_exception_ends_every_process_and_shows_the_traceback(transport):
    outcomes = Job(2, lambda: start()(fail_in(1, "between", [])), transport=transport).wait()
    assert all(each.status for each in outcomes)
    for words in ("in fn\n", "in own_mistake\n", "KeyError"):
        assert words in outcomes[0].output
    assert "_Unwind" not in outcomes[0].output
    assert "KeyError" not in outcomes[1].error


def test_an_interrupt_while_another_lane_has_the_turn_unwinds_all():
    def job():
        backward, unwound, interrupted = start(), [], threading.Event()

        def interrupt(*_):
            interrupted.set()
            raise KeyboardInterrupt

        def fn(lane, x):
            try:
                if lane == 1:
                    time.sleep(0.1)  # for the caller's thread to fall asleep
                    os.kill(os.getpid(), signal.SIGINT)
                    assert interrupted.wait(30)
                    time.sleep(0.1)
                return samestep.all_reduce(x)
            finally:
                unwound.append(lane)

        signal.signal(signal.SIGINT, interrupt)
        with pytest.raises(KeyboardInterrupt):
            backward(fn)
        assert unwound == [1, 0]
        assert backward(lambda _, x: samestep.all_reduce(x)).loss == 18

    results(1, job)
