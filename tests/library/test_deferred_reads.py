"""The path that a GPU takes, forced on the CPU: no value is read before one fetch ends the call."""

import pytest
import torch
import torch.nn.functional as F
from processes import results
from torch import nn
from torch.overrides import TorchFunctionMode

import samestep
from samestep.step import fetching

READS = {"item", "tolist", "numpy", "equal", "__float__", "__int__", "__bool__"}


def prepare(defers):
    run = samestep.Run(lanes=4, skip_nonfinite=True)
    run._session.caller.defers = defers
    model = nn.Sequential(nn.Linear(6, 300), nn.BatchNorm1d(300), nn.Dropout(), nn.Linear(300, 3))
    optimizer = torch.optim.AdamW(model.parameters())
    run.track(model=model, optimizer=optimizer)

    def loss(part):
        x, y = part
        logits = model(x)
        value = F.cross_entropy(logits, y)
        return {
            "loss": samestep.Mean(value, samestep.lane().index % 3 * len(y)),
            "right": logits.argmax(1) == y,
            "scalar": value,
            "weighted": samestep.Mean(value, samestep.lane().index),
            "largest": samestep.Max(logits),
        }

    return run, model, optimizer, loss


def a_batch(run, scale=1.0):
    return run.split((torch.randn(14, 6) * scale, torch.randint(3, (14,))))


def train(defers):
    run, model, optimizer, loss = prepare(defers)
    seen = [run.step(loss, a_batch(run), optimizer, clip=0.1) for _ in range(3)]
    skipped = [
        run.step(loss, a_batch(run, float("nan")), optimizer).skipped,
        run.step(lambda part: None, a_batch(run), optimizer).skipped,
    ]
    last = run.backward(loss, a_batch(run))
    optimizer.step()
    scores = run.evaluate(loss, [a_batch(run)])
    return [samestep.digest(model), seen, skipped, last.loss, scores], last.grad_norm


@pytest.mark.parametrize(
    ("count", "transport"), [(1, "alone"), (2, "shared"), (2, "network"), (3, "network")]
)
def test_it_changes_no_figure(count, transport):
    [(expected, norm)] = results(1, train, False)
    assert expected[2] == [True, True]
    for found, found_norm in results(count, train, True, transport=transport):
        assert found == expected
        assert found_norm == pytest.approx(norm, rel=1e-5)


def events_of_a_step(defers):
    """Each fetch, and each read of a tensor that is still where the model is."""
    run, _, optimizer, loss = prepare(defers)
    run.step(loss, a_batch(run), optimizer)
    events, fetch, computed = [], fetching.fetch, []

    class Reads(TorchFunctionMode):
        def __torch_function__(self, function, types, arguments=(), options=None):
            if function.__name__ in READS and any(arguments[0] is each for each in computed):
                events.append(function.__name__)
            result = function(*arguments, **(options or {}))
            if function.__name__ not in ("__getitem__", "view", "frombuffer"):
                computed.append(result)
            return result

    def fetch_copies(tensors):
        events.append("fetch")
        with torch._C.DisableTorchFunction():
            return [each.clone() for each in fetch(tensors)]

    fetching.fetch = fetch_copies
    batch = a_batch(run)
    with Reads():
        run.step(lambda part: loss(part) | {"largest": None}, batch, optimizer, clip=1.0)
    return events


@pytest.mark.parametrize("count", [1, 3])
def test_a_step_reads_nothing_but_through_one_fetch(count):
    assert results(count, events_of_a_step, True, transport="network") == [["fetch"]] * count
    assert "item" in results(count, events_of_a_step, False, transport="network")[0]


def test_calls_show_up_by_name_in_the_profiler():
    def names():
        run, _, optimizer, loss = prepare(False)
        with torch.profiler.profile() as profile:
            run.step(loss, a_batch(run), optimizer)
            run.backward(loss, a_batch(run))
            run.evaluate(loss, [a_batch(run)])
        return [event.name for event in profile.events() if event.name.startswith("samestep")]

    assert results(1, names) == [["samestep.step", "samestep.backward", "samestep.evaluate"]]
