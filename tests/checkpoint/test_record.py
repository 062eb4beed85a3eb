"""Scripts whose place a resume could only guess: each is exact, or stops with the cause."""

import contextlib
import itertools
import random
import sys

import pytest
import torch
from loop_shapes import names, play, rows, signal_at
from processes import Job, results
from torch import nn
from torch.ao import quantization
from torch.nn.utils import prune
from torch.utils.data import IterableDataset

import samestep


def after_stops(script, folder, steps, **options):
    """The unbroken result, and that after a stop in each of `steps`."""
    found = []
    for step in steps:
        with pytest.raises(SystemExit, match="75"):
            play(script, folder / str(step), signal_at(step - 1), **options)
        found.append(play(script, folder / str(step), **options))
    return play(script, folder / "unbroken", **options), found


def previews_before_each_of_two_passes(s):
    train = s.loader(2)
    s.track()
    for _ in s.run.epochs(2):
        for _ in range(2):
            for _ in train:
                break
            for batch in train:
                s.step(batch)


def statistics_of_a_whole_pass(s):
    train = s.loader(4)
    s.track()
    for _ in s.run.epochs(2):
        mean = sum(batch.whole()[0].mean() for batch in train)
        for batch in train:
            s.step(batch, lambda part, mean=mean: s.loss((part[0] - mean, part[1])))


def a_weight_from_an_evaluation(s):
    train = s.loader(3)
    s.track()
    for _ in s.run.epochs(2):
        weight = s.evaluate()
        for batch in train:
            s.step(batch, lambda part, weight=weight: weight * s.loss(part))


def cut_by_islice(s):
    train = s.loader(4)
    s.track()
    for _ in s.run.epochs(2):
        for batch in itertools.islice(train, 3):
            s.step(batch)


def cut_by_enumerate(s):
    train = s.loader(4)
    s.track()
    for _ in s.run.epochs(2):
        for number, batch in enumerate(train):
            s.step(batch)
            if number == 2:
                break


def a_preview_in_the_first_start_alone(s):
    train = s.loader(3)
    s.track()
    for _ in s.run.epochs(2):
        if s.stop:
            list(train)
        if s.run.steps and not s.stop:
            next(iter(train)).whole()
        for batch in train:
            s.step(batch)


def drawn_ahead(s):
    s.track()
    inputs = torch.randn(9, 6)
    for _ in s.run.range(6):
        s.step(s.run.split((inputs, torch.arange(9) % 3)))
        inputs = torch.randn(9, 6)


def fetched_ahead(s):
    s.track()
    batches = s.loader(4).forever()
    batch = next(batches)
    for _ in s.run.range(6):
        s.step(batch)
        batch = next(batches)


def one_batch_for_ever(s):
    s.track()
    batch = next(iter(s.loader(4)))
    for _ in s.run.range(6):
        s.step(batch)


class Counting(IterableDataset):
    def __init__(self):
        self.passes, self.draws = 0, random.Random(1)

    def __iter__(self):
        for _ in range(18):
            yield torch.randn(6) + self.passes, self.draws.randrange(3)
        self.passes += 1


def an_iterable_that_counts_its_passes(s):
    train = s.run.loader(Counting(), 9)
    s.track()
    for _ in s.run.epochs(3):
        for batch in train:
            s.step(batch)


def _later(change, in_step=None):
    def script(s):
        train = s.loader(2)
        s.track()
        for epoch in s.run.epochs(3):
            if epoch == 1 and not in_step:
                change(s)
            for batch in train:
                dtype = s.model[4].bias.dtype
                result = s.step(batch, lambda p, dtype=dtype: s.loss((p[0].to(dtype), p[1])))
                if s.run.steps == in_step:
                    change(s)
            s.log(last=result.loss if s.calls else None)

    return script


def _quantise(s):
    s.model.qconfig = quantization.get_default_qat_qconfig("x86")
    quantization.prepare_qat(s.model, inplace=True)


def _swap(s):
    s.optimizer = torch.optim.SGD(s.model.parameters(), lr=0.1, momentum=0.9)
    s.run.track(optimizer=s.optimizer)


def _grow(s):
    s.optimizer.add_param_group({"params": s.model.append(nn.Linear(3, 3))[-1].parameters()})


def _hook(s):
    s.model[0].register_forward_hook(lambda _, __, output: output * 0.5)


def _prune(s):
    prune.l1_unstructured(s.model[0], "weight", 0.5)


SCRIPTS = {
    each.__name__: each
    for each in (
        *(previews_before_each_of_two_passes, statistics_of_a_whole_pass, cut_by_islice),
        *(a_weight_from_an_evaluation, a_preview_in_the_first_start_alone),
        *(drawn_ahead, fetched_ahead, one_batch_for_ever, an_iterable_that_counts_its_passes),
    )
} | {
    "quantised": _later(_quantise),
    "pruned": _later(_prune),
    "pruned in mid-pass": _later(_prune, in_step=1),
    "cast": _later(lambda s: s.model.double() and _swap(s)),
    "grown": _later(_grow),
    "another optimizer": _later(_swap),
    "a hook": _later(_hook),
    "cut by enumerate": cut_by_enumerate,
    "another dropout": _later(lambda s: setattr(s.model[3], "p", 0.6)),
}


@pytest.mark.parametrize("name", SCRIPTS)
def test_an_unchanged_script_resumes_exactly(name, tmp_path):
    [(expected, found)] = results(1, after_stops, SCRIPTS[name], tmp_path, [1, 2, 3, 5])
    assert found == [expected] * 4


def test_a_changed_form_resumes_on_more_processes(tmp_path):
    [stop] = Job(1, play, SCRIPTS["pruned"], tmp_path / "a", signal_at(4)).wait()
    assert stop.status == 75 and stop.output.count("samestep:") == 2
    resumed = results(3, play, SCRIPTS["pruned"], tmp_path / "a")[0]
    assert [resumed] == results(1, play, SCRIPTS["pruned"], tmp_path / "b")


def refusal(script, folder, step):
    def job():
        with pytest.raises(samestep.SamestepError) as error:
            after_stops(script, folder, [step])
        return str(error.value)

    return results(1, job)[0]


def test_an_iterable_that_shuffles_in_place_is_refused(tmp_path):
    class Own(IterableDataset):
        def __init__(self):
            self.samples = [(torch.randn(6), 0) for _ in range(18)]

        def __iter__(self):
            random.shuffle(self.samples)
            return iter(self.samples)

    def script(s):
        train = s.run.loader(Own(), 9)
        s.track()
        for _ in s.run.epochs(2):
            for batch in train:
                s.step(batch)

    assert "Own begins each pass with other samples" in refusal(script, tmp_path, 2)


def failing(s, how):
    train, scheduler = s.loader(2), s.scheduler()
    s.track(scheduler=scheduler)

    def loop():
        for epoch in s.run.epochs(4):
            for batch in train:
                s.step(batch)
                with contextlib.ExitStack():
                    try:  # noqa: SIM105
                        assert how != "in the body" or s.run.steps != 5
                    except KeyError:
                        pass
                scheduler.step()
            s.evaluate()
            assert how != "after an evaluation" or epoch != 1
            if how == "break, then exit(1)" and epoch == 1:
                break

    try:
        loop()
    except AssertionError:
        if how == "in the body":
            s.run.save()
    if how.startswith("break"):
        with contextlib.suppress(SystemExit):  # as where no `with` block sees it
            sys.exit(1)


@pytest.mark.parametrize("how", ["in the body", "after an evaluation", "break, then exit(1)"])
def test_a_failure_that_the_script_catches_is_not_the_end(how, tmp_path):
    def job():
        failed = play(failing, tmp_path / "a", None, [how], keep=1)
        kept = samestep.load(tmp_path / "a", nn.Sequential(*_like_the_model()))
        return failed, kept, *(play(failing, tmp_path / k, None, [""]) for k in "ab")

    [(failed, kept, again, unbroken)] = results(1, job)
    assert kept == failed["steps"] < 8
    assert again == unbroken


def _like_the_model():
    return nn.Linear(6, 8), nn.BatchNorm1d(8), nn.Tanh(), nn.Dropout(), nn.Linear(8, 3)


def test_a_break_after_an_error_that_was_caught_and_kept_is_still_the_end(tmp_path):
    def script(s):
        s.track()
        errors = []
        for _ in s.run.epochs(4):
            s.step(s.random_batch())
            try:
                raise KeyError
            except KeyError as error:
                errors.append(error)
            s.evaluate()
            break

    def job():
        first = play(script, tmp_path)
        return (
            first,
            names(tmp_path),
            play(script, tmp_path, lambda run: run.replaying or pytest.fail("it trained")),
        )

    [(first, saved, again)] = results(1, job)
    assert (again, saved, rows(tmp_path)) == (first, names(tmp_path), first["rows"])


def test_what_a_resume_would_lose_is_refused(tmp_path):
    def train(name, epochs, saves_early=False, below=None, **options):
        with samestep.Run(tmp_path / name, progress=False, **options) as run:
            model = nn.Linear(1, 1)
            run.track(model=model, optimizer=(optimizer := torch.optim.SGD(model.parameters())))
            loader = run.loader(torch.ones(2, 1), 1)

            def one_pass():
                for batch in loader:
                    run.step(lambda x: model(x).mean(), batch, optimizer)

            for _ in run.epochs(epochs):
                one_pass()
                if saves_early:
                    run.save()
                    one_pass()
            if below:
                below(run, model)
            return samestep.digest(model)

    def halve(run, model, saves=True):
        model.weight.data.mul_(0.5)
        if saves:
            run.save()

    def job():
        with pytest.raises(samestep.SamestepError, match="more training follows"):
            train("early", 1, saves_early=True)
        assert not names(tmp_path / "early")

        assert train("edit", 2, below=halve) == train("edit", 2, below=halve)
        with pytest.raises(samestep.SamestepError, match="changed it a second time"):
            train("edit", 2, below=lambda run, model: halve(run, model, saves=False))
        with pytest.raises(samestep.SamestepError, match="wouldn't make one longer run"):
            train("edit", 3, below=halve)
        before = tmp_path / "edit" / "checkpoints" / names(tmp_path / "edit")[0]
        assert train("edit", 3, below=halve, resume=before) == train("whole", 3, below=halve)

    results(1, job)
