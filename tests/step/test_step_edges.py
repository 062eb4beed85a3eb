"""Odd steps, which must leave the reducer ready for the next one and the bits equal."""

import os
import time

import pytest
import torch
from processes import results, same_everywhere
from torch import nn
from torch.utils._pytree import tree_map_only
from torch.utils.data import Subset

import samestep
from samestep.parallel.reducer import Reducer


def mixed_kinds(index):
    return (samestep.Sum if index else samestep.Max)(torch.ones(2))


def ragged(index):
    return samestep.Cat(torch.ones([1] * (1 + index)))


@pytest.mark.parametrize("metric", [mixed_kinds, ragged])
def test_training_goes_on_after_a_caught_error_in_the_metrics(metric):
    def train():
        run = samestep.Run(lanes=3)
        model = nn.Linear(40, 40)
        optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
        run.track(model=model)
        on_time = Reducer.finish

        def late(reducer, reports):
            time.sleep(0.2 * (run.rank == 1))
            return on_time(reducer, reports)

        def faulty(x):
            return {"loss": model(x).sum(), "odd": metric(samestep.lane().index)}

        def loss(x):
            return model(x).square().mean()

        batch = run.split(torch.randn(6, 40))
        run.step(loss, batch, optimizer)
        Reducer.finish = late
        with pytest.raises(samestep.SamestepError, match="'odd'"):
            run.step(faulty, batch, optimizer)
        run.step(loss, batch, optimizer)
        return samestep.digest(model)

    same_everywhere(train)


def test_the_script_draws_the_same_numbers_everywhere_after_a_caught_error():
    def draws():
        run = samestep.Run(lanes=3)
        model = nn.Linear(1, 1)
        optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
        run.track(model=model)
        batch, drawn = run.split(torch.full((3, 1), torch.nan)), []
        for call, more in [(run.step, [optimizer]), (run.backward, [])]:
            with pytest.raises(samestep.SamestepError, match="NaN"):
                call(lambda x: model(x).mean(), batch, *more)
            drawn.append(torch.rand(()).item())
        return drawn

    first, second = same_everywhere(draws, layouts=[(1, "alone"), (3, "shared")])
    assert first != second


def test_a_parameter_may_be_the_loss():
    def train():
        run = samestep.Run(lanes=2)
        model = nn.Linear(1, 1)
        run.track(model=model)
        return run.backward(lambda _: model.bias, run.split(torch.ones(4))).grad_norm

    assert same_everywhere(train, layouts=[(1, "alone"), (2, "network")]) == 1


def test_a_parameter_without_memory_of_its_own_is_not_read_by_address():
    def sign():
        from samestep.engine.agreement import DesyncCheck

        class Wrapper(torch.Tensor):
            @classmethod
            def __torch_dispatch__(cls, function, types, arguments=(), options=None):
                return function(*tree_map_only(cls, lambda _: torch.ones(4), arguments))

        check = DesyncCheck([torch.Tensor._make_wrapper_subclass(Wrapper, (4,))])
        return check.sign([], torch.device("cpu")).checksum

    assert results(1, sign) == [0]


@pytest.mark.parametrize("through", ["sampler", "subset"])
def test_an_index_before_the_first_sample_is_refused(through):
    def read():
        run, samples = samestep.Run(), [10, 11, 12]

        def first(indices):
            if through == "sampler":
                return next(iter(run.loader(samples, 2, sampler=indices))).whole().tolist()
            return next(iter(run.loader(Subset(samples, indices), 2))).whole().tolist()

        with pytest.raises(IndexError):
            first([-4])
        return first([-3, -1])

    assert results(1, read) == [[10, 12]]


def uneven_steps(lanes, width, per_host):
    """Lanes that skip a layer, are empty or are left out, with steps dropped in between."""
    os.environ["GROUP_RANK"] = str(int(os.environ["RANK"]) // per_host)
    run = samestep.Run(lanes=lanes, skip_nonfinite=True)
    layers = nn.ModuleList(nn.Linear(width, width) for _ in range(3))
    layers[2].double()
    optimizer = torch.optim.AdamW(layers.parameters())
    run.track(layers=layers, optimizer=optimizer)

    def loss(x):
        turn = samestep.lane().index + run.steps
        x = layers[0](x)
        x = layers[1](x) if turn % 3 and run.steps != 3 else x
        x = layers[2](x.double()) if turn % 2 else x
        return None if turn % 5 == 4 else x.square().mean()

    norms = []
    for size, factor in [(16, 1), (lanes - 1, 1), (9, torch.nan), (16, 1), (2, 1), (11, 1)]:
        batch = run.split(torch.randn(size, width) * factor)
        norms.append(run.step(loss, batch, optimizer, clip=0.5).grad_norm)
    return samestep.digest(layers), norms


@pytest.mark.parametrize(("lanes", "width"), [(4, 30), (7, 1100)])
def test_uneven_steps_give_the_same_bits_on_any_hosts(lanes, width):
    [expected] = results(1, uneven_steps, lanes, width, 1)
    for count, per_host in [(2, 2), (2, 1), (3, 1), (3, 2), (4, 2)]:
        assert results(count, uneven_steps, lanes, width, per_host) == [expected] * count


def test_calls_show_up_by_name_in_the_profiler():
    def names():
        run, model = samestep.Run(lanes=2), nn.Linear(2, 1)
        run.track(model=model)
        batch = run.split(torch.ones(4, 2))

        def loss(x):
            return {"loss": model(x).mean()}

        with torch.profiler.profile() as profile:
            run.step(loss, batch, torch.optim.SGD(model.parameters()))
            run.backward(loss, batch)
            run.evaluate(loss, batch)
        return [event.name for event in profile.events() if event.name.startswith("samestep")]

    assert results(1, names) == [["samestep.step", "samestep.backward", "samestep.evaluate"]]
