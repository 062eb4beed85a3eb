"""Extending, rewinding, changed scripts, and the rules on passes and on what runs twice."""

import itertools
import random

import loop_shapes
import pytest
import torch
from loop_shapes import Noisy, epochs, names, play, rows, signal_at
from processes import Job, failure, results
from torch import nn

import samestep


def played(*arguments, count=1, **options):
    """The main process's result, and what it printed."""
    outcomes = Job(count, lambda: play(*arguments, **options)).wait()
    assert [each.status for each in outcomes] == [0] * count, outcomes[0].output
    return outcomes[0].value, outcomes[0].output


def stopped(function, folder, step, **options):
    [outcome] = Job(1, lambda: play(function, folder, signal_at(step - 1), **options)).wait()
    assert outcome.status == 75, outcome.output


@pytest.mark.parametrize(
    ("name", "lengths"),
    [
        ("epochs", [1, 1, 3]),
        ("range_with_split", [2, 2, 5]),
        ("range_with_forever", [2, 3, 7]),
        ("no_loop_of_the_run", [2, 2, 3, 7]),
        ("only_splits", [2, 2, 4]),
        ("a_limit_on_steps", [1, 1, 3, 5, 7]),
    ],
)
def test_a_run_that_is_extended_equals_a_longer_one(name, lengths, tmp_path):
    function = getattr(loop_shapes, name)

    def both():
        parts = [play(function, tmp_path / "parts", None, [length]) for length in lengths]
        return parts, play(function, tmp_path / "whole")

    [(parts, whole)] = results(1, both)
    assert parts[-1] == whole
    if lengths[0] == lengths[1]:
        assert parts[0] == parts[1]


def test_a_finished_run_says_so_and_trains_no_more(tmp_path):
    first, _ = played(epochs, tmp_path)
    before = names(tmp_path)
    again, output = played(epochs, tmp_path, lambda run: pytest.fail("it trained"), count=2)
    assert (again, names(tmp_path)) == (first, before)
    assert output.count("already finished") == 1


def test_an_edit_below_the_loop_is_left_out_of_a_longer_run(tmp_path):
    def script(s, count):
        loop_shapes.range_with_forever(s, count)
        s.model[0].weight.data.zero_()
        s.run.state["pruned at"] = count

    played(script, tmp_path, None, [2])
    assert played(script, tmp_path, None, [4])[0] == played(script, tmp_path / "4", None, [4])[0]


def test_resume_rewinds_and_sets_newer_checkpoints_aside(tmp_path):
    expected, _ = played(epochs, tmp_path)
    chosen = tmp_path / "checkpoints" / "step-000000003"
    stopped(epochs, tmp_path, 7, resume=chosen, keep=1)
    assert names(tmp_path) == ["step-000000003", "step-000000007"]
    aside = sorted(path.name[:14] for path in (tmp_path / "set-aside").iterdir())
    assert aside == ["step-000000006", "step-000000009"]
    assert rows(tmp_path)[-1]["step"] == 7
    result, output = played(epochs, tmp_path, resume=chosen, keep=1)
    assert result == expected
    assert "after step 7" in output


def test_the_tenth_checkpoint_of_a_step_is_newer_than_the_ninth(tmp_path):
    played(epochs, tmp_path)
    folder = tmp_path / "checkpoints"
    chosen = (folder / "step-000000003").rename(folder / "step-000000003.9")
    stopped(epochs, tmp_path, 4, resume=chosen)
    (folder / "step-000000004").rename(folder / "step-000000003.10")
    assert "after step 4" in played(epochs, tmp_path, resume=chosen)[1]


def test_resume_branches_into_a_new_folder_but_not_into_a_used_one(tmp_path):
    expected, _ = played(epochs, tmp_path / "a")
    chosen = tmp_path / "a" / "checkpoints" / "step-000000006"
    branch, _ = played(epochs, tmp_path / "b", resume=chosen)
    assert branch["digests"] == expected["digests"]
    assert rows(tmp_path / "a") == expected["rows"]
    other = chosen.with_name("step-000000003")
    assert "of its own" in failure(1, lambda: play(epochs, tmp_path / "b", resume=other))


def changeable(s, width=8, size=26, batch_size=9, kind=torch.optim.SGD, name="epochs", lr=None):
    s.model = s.models[0] = nn.Sequential(nn.Linear(6, width), nn.Linear(width, 3))
    s.optimizer = kind(s.model.parameters(), lr=0.1)
    train = s.run.loader(Noisy(size), batch_size, shuffle=True)
    s.track()
    if lr:
        s.optimizer.param_groups[0]["lr"] = lr
    for _ in s.run.epochs(2, name=name):
        for batch in train:
            s.log(samples=batch.whole()[0].sum(), lr=s.optimizer.param_groups[0]["lr"])
            s.step(batch)


@pytest.mark.parametrize(
    ("change", "options", "message"),
    [
        ({"width": 5}, {}, "0.weight was [8, 6] float32 and is now [5, 6] float32"),
        ({"size": 30}, {}, "dataset length was 26 and is now 30"),
        ({"batch_size": 12}, {}, "batch size was 9 and is now 12"),
        ({"kind": torch.optim.Adam}, {}, "it was SGD and is now Adam"),
        ({"name": "other"}, {}, "trains before it gets there"),
        ({}, {"seed": 4}, "seed was 0 and is now 4"),
    ],
)
def test_a_change_is_named_and_harms_nothing(change, options, message, tmp_path):
    stopped(changeable, tmp_path, 4)
    before = names(tmp_path), rows(tmp_path)
    assert message in failure(
        1, lambda: play(lambda s: changeable(s, **change), tmp_path, **options)
    )
    assert (names(tmp_path), rows(tmp_path)) == before


def test_other_lanes_keep_the_data_order_if_the_change_is_allowed(tmp_path):
    expected, _ = played(changeable, tmp_path / "a")
    stopped(changeable, tmp_path / "b", 2)
    result, output = played(changeable, tmp_path / "b", lanes=2, on_change="continue")
    assert "lanes was 3 and is now 2" in output and "with other bits" in output
    samples = [[row.get("samples") for row in each["rows"]] for each in (expected, result)]
    assert samples[0] == samples[1]


def test_lanes_come_from_the_checkpoint(tmp_path):
    expected, _ = played(changeable, tmp_path / "a")
    stopped(changeable, tmp_path / "b", 2)
    assert played(changeable, tmp_path / "b", count=2, lanes=None)[0] == expected


def test_a_learning_rate_that_is_set_after_track_stands(tmp_path):
    stopped(changeable, tmp_path, 2)
    result, output = played(lambda s: changeable(s, lr=0.5), tmp_path)
    assert [row["lr"] for row in result["rows"] if "lr" in row] == [0.1] * 2 + [0.5] * 4
    assert "the script's changes to 'optimizer'" in output


def test_a_resume_reads_no_earlier_sample_and_counts_from_its_place(tmp_path):
    def script(s):
        read, seen = [], []

        class Counted(Noisy):
            def __getitem__(self, index):
                read.append(index)
                return super().__getitem__(index)

        train = s.run.loader(Counted(36), 9)
        s.run.ignore(read)
        s.track(train=train)
        for _ in s.run.epochs(1):
            seen.append((train.position, next(iter(train)).index))
            for number, batch in enumerate(train, train.position):
                seen.append((number, batch.index))
                s.step(batch)
            s.log(read=read, seen=seen)

    stopped(script, tmp_path, 2)
    result, _ = played(script, tmp_path)
    assert result["rows"][-1]["read"] == list(range(18, 36))
    assert result["rows"][-1]["seen"] == [[0, 0], [0, 0], [1, 1], [2, 2], [3, 3]]


def test_only_training_moves_a_loader_and_brings_a_new_shuffle():
    def script():
        with samestep.Run(threads=1) as run:
            s = loop_shapes.Script(run)
            train = run.loader(torch.arange(18.0)[:, None].repeat(1, 6), 9, shuffle=True)
            s.track()

            def order():
                return [batch.whole()[:, 0].tolist() for batch in train]

            first = order()
            assert order() == first and train.position == 0
            for batch in train:
                s.step(batch, lambda part: s.model(part).sum())
                assert train.position == batch.index + 1
            assert order() != first and train.position == 0

    results(1, script)


def test_no_save_happens_inside_evaluate(tmp_path):
    def script(s):
        train = s.loader(3)
        s.track()
        for batch in train:
            s.step(batch)
            s.run.evaluate(lambda part: {"loss": s.loss(part)}, itertools.islice(train, 3))
            s.run.state["evaluated"] = s.run.steps
            s.log(saved=len(names(tmp_path)))

    stopped(script, tmp_path, 1, save_every=1)
    assert rows(tmp_path)[-1]["saved"] == 0


@pytest.mark.parametrize("guarded", [True, False])
def test_training_above_the_batch_loop_needs_a_guard(guarded, tmp_path):
    def script(s):
        train = s.loader(3)
        s.track()
        for _ in s.run.epochs(1):
            if train.position == 0 or not guarded:
                s.step(s.random_batch())
            for batch in train:
                s.step(batch)

    stopped(script, tmp_path / "b", 2)
    if guarded:
        assert played(script, tmp_path / "b")[0] == played(script, tmp_path / "a")[0]
    else:
        assert "loader.position == 0" in failure(1, play, script, tmp_path / "b")


def test_random_batches_outside_any_loop_come_back(tmp_path):
    def script(s):
        s.track()
        while s.run.steps < 4:
            s.step(s.run.split((torch.full((9, 6), random.random()), torch.zeros(9).long())))

    stopped(script, tmp_path / "a", 2)
    assert played(script, tmp_path / "a")[0] == played(script, tmp_path / "b")[0]


def test_a_loop_name_is_used_once_and_a_passed_loop_cannot_grow(tmp_path):
    def script(s, first, second_name):
        s.track()
        for count, name in [(first, "first"), (1, second_name)]:
            for _ in s.run.range(count, name=name):
                s.step(s.random_batch())

    assert "already has a loop" in failure(1, play, script, tmp_path / "a", None, [1, "first"])
    played(script, tmp_path / "b", None, [1, "second"])
    assert "can't grow to 2" in failure(1, play, script, tmp_path / "b", None, [2, "second"])
