"""An edited hyper-parameter in a used folder is refused, and an unedited script never is."""

import functools
from types import SimpleNamespace

import pytest
import torch
from earlier_releases import as_released
from processes import Job, failure, results
from torch import nn
from torch.optim import lr_scheduler

import samestep

refused = functools.partial(pytest.raises, samestep.SamestepError)


def train(out, steps=6, schedule=None, apart=False, each_step=None, below=None, sgd=(), **options):
    """The rates that this start has trained with."""
    with samestep.Run(out, lanes=2, progress=False, **options) as run:
        model, rates = nn.Linear(3, 1), []
        run.ignore("rates")
        optimizer = torch.optim.SGD(model.parameters(), **{"lr": 0.1, "momentum": 0.5, **dict(sgd)})
        if apart:
            run.track(model=model, optimizer=optimizer)
        scheduler = schedule and schedule(optimizer, run)
        run.track(**{} if apart else {"model": model, "optimizer": optimizer})
        run.track(**{"scheduler": scheduler} if scheduler else {})
        if below:
            optimizer.param_groups[0]["lr"] = below
        run.log({"started": 1}, show=False)
        for step in run.range(steps):
            rates.append(float(optimizer.param_groups[0]["lr"]))
            run.step(lambda x: model(x).mean(), run.split(torch.ones(2, 3)), optimizer)
            if each_step:
                each_step(run, optimizer, step)
            if scheduler:
                scheduler.step()
    return rates


def stored(out):
    paths = [*out.glob("checkpoints/*/*"), *out.glob("set-aside"), out / "metrics.jsonl"]
    return {path: path.read_bytes() for path in paths}


@pytest.mark.parametrize("steps", [6, 9])
def test_a_rate_is_refused_with_both_values_and_the_fix_and_nothing_is_harmed(steps, tmp_path):
    results(1, train, tmp_path)
    before = stored(tmp_path)
    said = failure(2, lambda: train(tmp_path, steps, sgd={"lr": 0.3}))
    assert "lr was 0.1 and is now 0.3" in said and 'hyperparameters="script"' in said
    assert stored(tmp_path) == before


def warm_up(options):
    return lambda optimizer, _: lr_scheduler.LambdaLR(
        optimizer, lambda s: min(1, s / options.steps)
    )


def nested(steps):
    def schedule(optimizer, run):
        inner = warm_up(SimpleNamespace(steps=steps))(optimizer, run)
        return lr_scheduler.SequentialLR(optimizer, [inner, lr_scheduler.StepLR(optimizer, 2)], [4])

    return schedule


def of(kind, *arguments):
    return lambda optimizer, _: kind(optimizer, *arguments)


EDITS = {
    "momentum was 0.5 and is now 0.9": ({}, {"sgd": {"momentum": 0.9}}),
    "T_max was 6 and is now 9": [
        {"schedule": of(lr_scheduler.CosineAnnealingLR, n)} for n in (6, 9)
    ],
    "max_lr was 1 and is now 2": [{"schedule": of(lr_scheduler.OneCycleLR, n, 20)} for n in (1, 2)],
    "was a StepLR and is now a ExponentialLR": (
        {"schedule": of(lr_scheduler.StepLR, 2, 0.5)},
        {"schedule": of(lr_scheduler.ExponentialLR, 0.5)},
    ),
    # Both functions have come to the full rate by the time of the checkpoint.
    "0.05 at its step 1, and now gives 0.025": [
        {"schedule": warm_up(SimpleNamespace(steps=n))} for n in (2, 4)
    ],
    "0.06 at its step 6, and now gives 0.03": [
        {"schedule": of(lr_scheduler.LambdaLR, lambda step, table=table: table[step].item())}
        for table in (torch.arange(12) / 10, torch.arange(12) / 20)
    ],
    "the function gave a rate of": [{"schedule": nested(n)} for n in (2, 3)],
    "and is now 0.7": (
        {"schedule": of(lr_scheduler.StepLR, 2)},
        {"schedule": of(lr_scheduler.StepLR, 2), "below": 0.7},
    ),
}


def test_each_kind_of_edit_is_refused_until_a_side_is_chosen(tmp_path):
    def job():
        for number, (message, (first, second)) in enumerate(EDITS.items()):
            for apart in False, True:
                start = functools.partial(train, tmp_path / f"{number} {apart}", apart=apart)
                start(**first)
                with refused(match=message):
                    start(9, **second)
                assert len(start(7, **first)) == 1
                assert len(start(8, **second, hyperparameters="script")) == 1
                if "below" not in second:  # the new values are the run's own from then on
                    assert len(start(9, **second)) == 1

    results(1, job)


def halve(run, optimizer, _):
    optimizer.param_groups[0]["lr"] /= 2
    run.state["factor"] /= 2


def by_state(_, run):
    run.state.setdefault("factor", 1.0)


def function_of_state(optimizer, run):
    state = run.state
    state.setdefault("factor", 1.0)
    return lr_scheduler.LambdaLR(optimizer, lambda step: state["factor"] / (1 + step))


UNEDITED = [
    {"schedule": by_state, "each_step": halve},
    {"schedule": by_state, "each_step": halve, "below": 0.4},
    {"schedule": function_of_state, "each_step": halve},
    {"schedule": lambda o, run: lr_scheduler.LambdaLR(o, lambda _: 1 / (1 + run.steps))},
    {
        "schedule": lambda o, _: lr_scheduler.OneCycleLR(o, o.param_groups[0]["lr"], 9),
        "apart": True,
    },
    {"schedule": nested(2), "apart": True},
]


def test_an_unedited_script_is_exact_however_its_rate_moves(tmp_path):
    def job():
        for number, options in enumerate(UNEDITED):
            parts = [train(tmp_path / str(number), steps, **options) for steps in (3, 5, 7)]
            assert [rate for each in parts for rate in each] == train(None, 7, **options), number
        train(tmp_path / "spelling", 3, sgd={"weight_decay": 0})
        train(tmp_path / "spelling", 4, sgd={"weight_decay": 0.0, "lr": torch.tensor(0.1)})

    [outcome] = Job(1, job).wait()
    assert outcome.status == 0 and "oing on with" not in outcome.output, outcome.output


def test_a_function_that_is_edited_only_for_later_steps_is_used(tmp_path):
    def job():
        decay = lambda at: of(lr_scheduler.LambdaLR, lambda step: 1 if step < at else 0.5)  # noqa: E731
        train(tmp_path, 4, decay(100))
        return train(tmp_path, 8, decay(6))

    assert results(1, job) == [[0.1, 0.1, 0.05, 0.05]]


def test_a_script_that_only_looks_may_have_any_rate(tmp_path):
    def job():
        train(tmp_path)
        with samestep.Run(tmp_path) as run:
            model = nn.Linear(3, 1)
            run.track(model=model, optimizer=torch.optim.SGD(model.parameters(), lr=9))
            for batch in run.loader(torch.ones(4, 3), 2):
                run.evaluate(lambda x: {"mean": model(x).mean()}, [batch])
        assert len(train(tmp_path, 7)) == 1

    results(1, job)


def test_a_refusal_that_is_caught_saves_nothing(tmp_path):
    def job():
        with samestep.Run(tmp_path) as run:
            model = nn.Linear(3, 1)
            run.track(model=model, optimizer=torch.optim.SGD(model.parameters(), lr=9))
            run.state["tried"] = True
            with refused():
                list(run.range(9))

    results(1, train, tmp_path)
    before = stored(tmp_path)
    assert "lr was 0.1 and is now 9" in failure(1, job)
    assert stored(tmp_path) == before


def test_a_run_that_began_in_format_1_is_never_refused_for_what_its_loop_has_changed(tmp_path):
    def job():
        options = {"schedule": by_state, "each_step": halve}
        train(tmp_path, 3, **options)
        as_released(tmp_path, "hyperparameters")
        return train(tmp_path, 4, **options) + train(tmp_path, 5, **options)

    assert results(1, job) == [[0.1 / 8, 0.1 / 16]]


def test_the_rate_of_any_phase_is_refused(tmp_path):
    def phases(*rates):
        with samestep.Run(tmp_path, progress=False) as run:
            run.track(model=(model := nn.Linear(3, 1)))
            for number, rate in enumerate(rates):
                run.track(optimizer=(optimizer := torch.optim.SGD(model.parameters(), lr=rate)))
                run.track(scheduler=lr_scheduler.LinearLR(optimizer, rate))
                for _ in run.range(2, name=str(number)):
                    run.step(lambda x: model(x).mean(), run.split(torch.ones(2, 3)), optimizer)

    def job():
        phases(0.1, 0.2)
        phases(0.1, 0.2, 0.3)
        for old, edited in [(0.1, (0.5, 0.2, 0.3)), (0.2, (0.1, 0.5, 0.3)), (0.3, (0.1, 0.2, 0.5))]:
            with refused(match=f"was {old} and is now 0.5"):
                phases(*edited)

    results(1, job)
