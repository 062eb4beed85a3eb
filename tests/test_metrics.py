"""Metrics and `run.evaluate`: each sample counts once, whatever the lanes return."""

import json
import math

import numpy as np
import pytest
import torch
from plain_loop import classify, fit, mlp, samples
from processes import failure, results, same_everywhere
from torch import nn

import samestep
from samestep import Cat, Max, Mean, Min, SamestepError, Sum, metrics

# Batches of 10, 10 and 3 in 4 lanes: uneven parts, and an empty lane.
VALUES = torch.randn(23, 3, dtype=torch.float64, generator=torch.Generator().manual_seed(0))
ROWS = torch.utils.data.TensorDataset(VALUES, torch.arange(23))


def score(part):
    values, numbers = part
    large = values[values > 1.5]
    found = {
        "scalar": values.square().mean(),
        "number": float(values.mean()),
        "elements": values.abs(),
        "flags": values[:, 0] > 0,
        "array": values.numpy(),
        "ragged": large,
        "mean": Mean(large.mean(), len(large)),
        "never": Mean(math.nan, 0),
        "sum": Sum(values),
        "count": Sum(len(values)),
        "huge": Sum(numbers + 2**55),
        "columns": Sum(values, dim=0),
        "max": Max(values),
        "column max": Max(values, dim=0),
        "min": Min(large),
        "cat": Cat(values),
        "names": Cat([f"sample {number}" for number in numbers.tolist()]),
        "picked": Cat([row for row in values if row[0] > 0.5]),
        "none": None,
    }
    if 7 in numbers:
        found["only here"] = 7
    found["counted"] = len(numbers)
    found["an integer among floats"] = 2 if 7 in numbers else 2.0
    if 22 in numbers:
        found["only there"] = Sum(22)
    return found


def evaluated():
    run = samestep.Run(lanes=4)
    scores = run.evaluate(score, run.loader(ROWS, 10))
    assert type(scores) is dict
    return json.dumps(scores, default=torch.Tensor.tolist)


def test_every_kind_of_metric_covers_the_whole_set():
    found = json.loads(same_everywhere(evaluated))
    large = VALUES[VALUES > 1.5]
    assert math.isnan(found.pop("never"))
    assert found.pop("names") == [f"sample {number}" for number in range(23)]
    assert found.pop("huge") == 23 * 2**55 + sum(range(23))
    expected = {
        "scalar": VALUES.square().mean(),
        "number": VALUES.mean(),
        "elements": VALUES.abs().mean(),
        "flags": (VALUES[:, 0] > 0).double().mean(),
        "array": VALUES.mean(),
        "ragged": large.mean(),
        "mean": large.mean(),
        "sum": VALUES.sum(),
        "count": torch.tensor(23),
        "columns": VALUES.sum(0),
        "max": VALUES.max(),
        "column max": VALUES.amax(0),
        "min": large.min(),
        "cat": VALUES,
        "picked": VALUES[VALUES[:, 0] > 0.5],
        "only here": torch.tensor(7),
        "only there": torch.tensor(22),
        "counted": torch.tensor(len(VALUES)),
        "an integer among floats": torch.tensor(2.0),
    }
    expected = {name: value.tolist() for name, value in expected.items()}
    torch.testing.assert_close(found, expected, rtol=0, atol=1e-12)


def tally(*lanes):
    total = metrics.Tally()
    for value in lanes:
        tensors = []
        total.add(metrics.pack({"m": value}, 2, tensors), tensors)
    return total.result()["m"]


def test_low_precision_values_are_summed_in_double():
    ones = torch.ones(1001, dtype=torch.bfloat16)
    assert tally(Sum(ones), Sum(ones)) == 2002
    assert tally(ones, ones * 0) == 0.5


def test_a_mean_over_nothing_needs_no_value():
    assert tally(Mean(None, 0), Mean(np.float32(3), torch.tensor([2]))) == 3


def test_cat_takes_lists_of_tensors_that_need_gradients():
    weight = torch.ones(2, dtype=torch.bfloat16, requires_grad=True)
    assert tally(Cat([weight, weight * 2]), Cat([weight])).tolist() == [[1, 1], [2, 2], [1, 1]]


@pytest.mark.parametrize(
    ("lanes", "words"),
    [
        (["text"], "is a str"),
        ([{"nested": 1}], "is a dict"),
        ([Sum(1), 1.0], "Sum in one lane and a Mean in another"),
        ([Mean(1.0, -1)], "0 or more"),
        ([Mean(1.0, torch.ones(3))], "must be one number"),
        ([Sum(torch.ones(2, 3), dim=0), Sum(torch.ones(2, 1), dim=0)], "Only the dimension"),
        ([Cat(torch.ones(2, 3)), Cat(torch.ones(2))], "as many dimensions"),
        ([[torch.ones(3), torch.ones(4)]], "pad"),
    ],
)
def test_a_bad_metric_is_named(lanes, words):
    with pytest.raises(SamestepError, match=words) as caught:
        tally(*lanes)
    assert "'m'" in str(caught.value)


def test_a_cat_of_different_widths_is_filled_up():
    short, long = torch.tensor([[1], [2]]), torch.tensor([[3, 4]])
    assert tally(Cat(short), Cat(long)).tolist() == [[1, -100], [2, -100], [3, 4]]
    assert tally(Cat([[1], [2, 3]], pad=9), Cat([long[0]], pad=9)).tolist() == [
        [1, 9],
        [2, 3],
        [3, 4],
    ]
    assert tally(Cat(torch.ones(1, 1, 2)), Cat(torch.ones(1, 2, 1))).tolist() == [
        [[1, 1], [0, 0]],
        [[1, 0], [1, 0]],
    ]


def test_a_step_reports_metrics_for_the_whole_batch():
    def script():
        run, model = samestep.Run(lanes=4), nn.Linear(3, 1).double()
        run.track(model=model)
        batch, expected = run.split(VALUES), model(VALUES).square().mean().item()

        def loss(part):
            return {"loss": model(part).square().mean(), "x": part[:, 0], "n": Sum(len(part))}

        for result in (
            run.backward(loss, batch),
            model.zero_grad() or run.step(loss, batch, torch.optim.SGD(model.parameters())),
        ):
            assert float(result) == result.loss == pytest.approx(expected, abs=1e-12)
            assert result.metrics == {"x": pytest.approx(VALUES[:, 0].mean().item()), "n": 23}
            assert f"{result:.3f}" == f"{expected:.3f}"
            assert not result.skipped

    results(3, script)


def test_evaluation_has_no_gradients_and_restores_each_modules_mode():
    def script():
        run = samestep.Run(lanes=2)
        model = nn.Sequential(nn.Sequential(nn.Dropout(), nn.Dropout()), nn.Dropout())
        model[0][1].eval()
        model[1].eval()
        run.track(head=model[1], model=model)
        before = [each.training for each in model.modules()]

        def inside(part):
            training = any(each.training for each in model.modules())
            return {"wrong": Max(training or torch.is_grad_enabled())}

        assert run.evaluate(inside, run.loader(ROWS, 10)) == {"wrong": 0}
        assert [each.training for each in model.modules()] == before
        with pytest.raises(ZeroDivisionError):
            run.evaluate(lambda part: 1 / 0, run.loader(ROWS, 10))
        assert [each.training for each in model.modules()] == before

    results(1, script)


def test_evaluating_changes_nothing_that_is_trained():
    def script(evaluates):
        run, model = samestep.Run(lanes=2), nn.Sequential(mlp(), nn.Dropout())
        test, draws = run.loader(samples(), 7, shuffle=True), []

        def after():
            if evaluates:
                run.evaluate(lambda part: {"loss": classify(model)(part) + torch.rand(())}, test)
            draws.append(float(torch.rand(())))

        fit(run, model, torch.optim.Adam(model.parameters()), after=after)
        return samestep.digest(model), draws, run.steps

    assert results(1, script, False)[0] == results(2, script, True)[1]


def test_evaluate_needs_a_dict():
    def script():
        run = samestep.Run()
        run.evaluate(lambda part: part[0].mean(), run.loader(ROWS, 10))

    assert "Return a dict of metrics" in failure(1, script)
