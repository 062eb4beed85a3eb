"""What comes back from a checkpoint, whose hyper-parameters win, and what looking leaves alone."""

import copy
import functools
import json
import os
from collections import UserDict, namedtuple
from dataclasses import dataclass

import pytest
import torch
from loop_shapes import Script, epochs, names, play, rows
from processes import Job, failure, results
from torch import nn
from torch.optim import lr_scheduler

import samestep
from samestep.checkpoint import files, folder


def fit(out, steps, build, dtype=torch.float32, **options):
    """`build` gives a model, its optimizer and whatever else is tracked."""
    with samestep.Run(out, lanes=2, progress=False, **options) as run:
        model, optimizer, others = build()
        run.track(model=model, optimizer=optimizer, **others)
        for _ in run.range(steps):
            batch = run.split(torch.randn(4, 3).to(dtype))
            run.step(lambda x: model(x).abs().mean(), batch, optimizer)
    return samestep.digest(model)


class WithMasterWeights(torch.optim.Optimizer):
    def __init__(self, parameters):
        super().__init__(parameters, {})

    @torch.no_grad()
    def step(self):
        for each in self.param_groups[0]["params"]:
            master = self.state[each].setdefault("master", each.float())
            each.copy_(master.sub_(each.grad, alpha=0.003))


@pytest.mark.parametrize(
    ("dtype", "kind"), [(torch.bfloat16, WithMasterWeights), (torch.cfloat, torch.optim.AdamW)]
)
def test_state_comes_back_with_its_dtype(dtype, kind, tmp_path):
    def build():
        model = nn.Sequential(nn.Linear(3, 3), nn.Linear(3, 1, bias=False)).to(dtype)
        return model, kind(model.parameters()), {}

    def job():
        return [fit(tmp_path / k, n, build, dtype) for k, n in (("a", 9), ("b", 4), ("b", 9))]

    unbroken, _, resumed = results(2, job)[0]
    assert resumed == unbroken


def test_no_key_names_a_compiled_module_and_either_form_resumes(tmp_path):
    def build(compiled):
        model = nn.Sequential(nn.Sequential(nn.Linear(3, 3), nn.Dropout()), nn.Linear(3, 1))
        plain.append(copy.copy(model[0]))
        if compiled:
            model[0] = torch.compile(model[0], backend="eager")
        return model, torch.optim.Adam(model.parameters()), {}

    def job():
        fit(tmp_path / "a", 6, functools.partial(build, False))
        for steps in (2, 4, 6):
            fit(tmp_path / "b", steps, functools.partial(build, steps != 4))
        return samestep.digest(plain[0]), samestep.digest(plain[-1])

    plain = []
    [(unbroken, resumed)] = results(1, job)
    assert resumed == unbroken
    for each in folder.listed(tmp_path / "b"):
        assert b"_orig_mod" not in (each / files.STATE).read_bytes()


class Total:
    value = 0.0

    def state_dict(self):
        return {"value": self.value}

    def load_state_dict(self, state):
        self.value = state["value"]


def summing(out, steps):
    with samestep.Run(out, lanes=2, progress=False) as run:
        weight, total = nn.Parameter(torch.ones(())), Total()
        run.track(weight=weight, total=total)

        for step in run.range(steps):
            run.backward(lambda _: weight * 1, run.split(torch.zeros(2)))
            total.value += step * (1 + run.rank)
        return run.reduce(total.value)


def test_state_that_differs_by_process_resumes_on_as_many_and_is_refused_on_others(tmp_path):
    assert "resumes only on 2 process" in Job(2, summing, tmp_path / "a", 2).wait()[0].output
    assert "Resume on 2" in failure(1, summing, tmp_path / "a", 4)
    assert results(2, lambda: [summing(tmp_path / "b", n) for n in (2, 4)])[0] == [3, 18]


def test_records_of_classes_that_come_below_the_run_are_resumed(tmp_path):
    def job(steps):
        run, model = samestep.Run(tmp_path, lanes=2), nn.Linear(1, 1)

        @dataclass(slots=True)
        class Best:
            seen: list
            pair: tuple = ()

        class Table(UserDict):
            pass

        Pair = namedtuple("Pair", "step weight")
        best = run.state.setdefault("best", Best([]))
        table = run.state.setdefault("tables", [Table(count=0)])[0]
        run.track(model=model)
        for step in run.range(steps):
            run.backward(lambda x: model(x).mean(), run.split(torch.ones(2, 1)))
            best.seen.append(step)
            best.pair = Pair(step, torch.tensor(step))
            table["count"] += 1
        return type(best) is Best, type(table) is Table, best.seen, best.pair.step, table["count"]

    results(1, job, 2)
    assert results(2, job, 4)[1] == (True, True, [0, 1, 2, 3], 3, 4)


SCHEDULES = {
    "none": lambda optimizer, length: None,
    "cosine": lr_scheduler.CosineAnnealingLR,
    "one cycle": lambda o, length: lr_scheduler.OneCycleLR(o, o.defaults["lr"], 2 * length),
    "warm-up": lambda o, length: lr_scheduler.SequentialLR(
        o, [lr_scheduler.LinearLR(o, total_iters=2), lr_scheduler.CosineAnnealingLR(o, length)], [2]
    ),
    "function": lambda o, length: lr_scheduler.LambdaLR(o, lambda step: 1 - step / (2 * length)),
}


def rates(out, name, length, lr, apart=False, **options):
    with samestep.Run(out, progress=False, **options) as run:
        model, found = nn.Linear(3, 1), []
        run.ignore(found)
        optimizer = torch.optim.SGD(model.parameters(), lr=lr, momentum=0.5, weight_decay=lr / 10)
        if apart:
            run.track(model=model, optimizer=optimizer)
        schedule = SCHEDULES[name](optimizer, length)
        run.track(**{} if apart else {"model": model, "optimizer": optimizer})
        run.track(**{"schedule": schedule} if schedule else {})
        for _ in run.range(length):
            found += [optimizer.param_groups[0][key] for key in ("lr", "weight_decay")]
            run.step(lambda x: model(x).mean(), run.split(torch.ones(2, 3)), optimizer)
            if schedule:
                schedule.step()
    return found


@pytest.mark.parametrize("name", SCHEDULES)
def test_the_script_s_hyperparameters_win_with_one_argument(name, tmp_path):
    def job():
        found = []
        for number, (lr, apart) in enumerate([(0.1, False), (0.3, False), (0.3, True)]):
            rates(tmp_path / str(number), name, 4, 0.1, apart)
            resumed = rates(tmp_path / str(number), name, 8, lr, apart, hyperparameters="script")
            found.append((resumed, rates(None, name, 8, lr)[8:]))
        return found

    [outcome] = Job(1, job).wait()
    assert outcome.status == 0, outcome.output
    for resumed, from_the_start in outcome.value:
        assert resumed == pytest.approx(from_the_start, rel=1e-12)
    assert "weight_decay was 0.01 and is now 0.03. Going on with the new values" in outcome.output


def test_where_the_checkpoint_wins_each_resume_names_both_values_unless_they_are_equal(tmp_path):
    def job():
        for name in SCHEDULES:
            for _ in range(2):
                rates(tmp_path / name, name, 4, 0.1)
        print("edited", flush=True)
        resume = functools.partial(rates, hyperparameters="checkpoint")
        resume(tmp_path / "function", "function", 8, 0.1)
        return [resume(tmp_path / "cosine", "cosine", length, 0.2)[1] for length in (5, 6)]

    [outcome] = Job(1, job).wait()
    before, after = outcome.output.split("edited")
    assert outcome.value == [0.01, 0.01] and "Going on" not in before
    assert after.count("lr was 0.1 and is now 0.2") == after.count("T_max was 4 and is now") == 2
    assert after.count("Going on with the checkpoint's values") == 4
    assert "gave a rate of 0.05 at its step 4, and now gives 0.075" in after


def scored(s, where):
    s.track()
    digests = {}

    def score():
        digests[s.run.steps], error = samestep.digest(s.model), abs(s.run.steps - 3)
        if where == "logged":
            if s.run.is_main:
                s.log(error=error)
        else:
            s.run.evaluate(lambda _: {"error": error}, [s.random_batch()])

    for _ in s.run.range(3):
        if where == "before":
            score()
        s.step(s.random_batch())
        if where != "before":
            score()
        if where == "between":
            s.step(s.random_batch())
        s.step(s.random_batch()) if where == "before" else None
    step = s.run.load(s.model, best=True)
    assert samestep.digest(s.model) == digests[step]
    s.log(best=step)


@pytest.mark.parametrize(("where", "step"), [("before", 2), ("between", 3), ("logged", 3)])
def test_the_best_is_kept_wherever_its_figure_comes(where, step, tmp_path):
    job = functools.partial(play, scored, tmp_path, None, [where], best=("error", "min"), keep=1)
    assert results(2, job)[0]["rows"][-1]["best"] == step
    model = Script(None).model
    assert samestep.load(tmp_path, model, best=True) == step
    assert (
        samestep.load(folder.listed(tmp_path)[-1], model)
        == folder.order(folder.listed(tmp_path)[-1])[0]
    )
    with pytest.raises(samestep.SamestepError, match=r"(?s)0.weight was .*Build the model"):
        samestep.load(tmp_path, nn.Linear(1, 1, bias=False))


def test_neither_a_training_loss_nor_a_last_test_replaces_the_best_or_the_last(tmp_path):
    def script(s):
        def evaluate(value):
            s.run.evaluate(lambda _: {"loss": value}, [s.random_batch()])

        s.track()
        for step in s.run.range(9):
            s.step(s.random_batch())  # it logs a "loss" of about 1
            if step % 2:
                evaluate(10 + abs(step - 3))
            if step == 7:
                break
        last = samestep.digest(s.model)
        s.log(best=s.run.load(s.model, best=True), last=last)
        evaluate(0)

    row = results(2, lambda: play(script, tmp_path, best=("loss", "min"), keep=1))[0]["rows"][-1]
    model = Script(None).model
    assert row["best"] == samestep.load(tmp_path, model, best=True) == 4
    assert (samestep.load(tmp_path, model), samestep.digest(model)) == (8, row["last"])


def test_rows_of_scores_are_set_aside_when_the_run_is_extended(tmp_path):
    def job():
        play(epochs, tmp_path, None, [1])
        score = play(lambda s: (s.track(), s.log(test=0.5)), tmp_path)["rows"][-1]
        return score, play(epochs, tmp_path, None, [2])["rows"]

    [(score, extended)] = results(1, job)
    assert score not in extended and score in rows(tmp_path / "set-aside")


def test_a_best_that_never_comes_is_reported_after_the_first_evaluation(tmp_path):
    def stop(run):
        run.print("step", run.steps + 1)

    [outcome] = Job(1, lambda: play(epochs, tmp_path, stop, best=("scor", "min"))).wait()
    assert "best= names 'scor'" in outcome.output.partition("step 5\n")[0]
    assert "score" in outcome.output.partition("They gave:")[2]


def scoring(s):
    s.track(train=s.loader(3), scheduler=s.scheduler())
    s.evaluate()
    s.run.state["looked"] = True
    s.run.save()


def test_only_training_rewinds_and_the_rows_are_then_set_aside(tmp_path):
    def job():
        before = play(epochs, tmp_path)["rows"], names(tmp_path)
        old = tmp_path / "checkpoints" / "step-000000003"
        play(scoring, tmp_path, resume=old)
        assert (rows(tmp_path), names(tmp_path)) == before
        play(scoring, tmp_path)
        assert rows(tmp_path)[:-1] == before[0] and "score" in rows(tmp_path)[-1]
        before = rows(tmp_path)
        play(epochs, tmp_path, None, [2], resume=old)
        return before

    [before] = results(1, job)
    [aside] = tmp_path.glob("set-aside/step-000000009-*/metrics.jsonl")
    assert [json.loads(line) for line in aside.read_text().splitlines()] == before
    assert rows(tmp_path)[-1]["step"] == 6


def test_a_cut_file_of_rows_is_mended_with_a_notice(tmp_path):
    def job():
        first = play(epochs, tmp_path, None, [1])["rows"]
        os.truncate(tmp_path / "metrics.jsonl", 40)
        return first, play(epochs, tmp_path, None, [2])["rows"]

    [outcome] = Job(1, job).wait()
    first, mended = outcome.value
    assert "bytes of whole rows" in outcome.output
    assert mended[0] == first[0] and [mended[1]["step"], mended[-1]["step"]] == [3, 6]
