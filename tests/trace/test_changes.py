"""What `diff` and a resume make of planted changes; and that they raise no false alarm."""

import json
import os
import shutil
import signal
from functools import partial

import pytest
import torch
from planted_runs import KILLED, STEPS, curriculum, train
from processes import Job, results

import samestep
from samestep import cli
from samestep.trace import file

# What a diff with the whole run says; and what a resume from step 4 says, if that is otherwise.
CHANGES = {
    "a label": "in step 6: the data of lane 2 differs",
    "a pixel's last bit": "in step 6: the data of lane 2 differs",
    "two samples swapped": "in step 6: the data of lanes 2 and 3 differs",
    "two labels swapped": "in step 6: the data of lane 1 differs",
    "a negated sample": "in step 6: the data of lane 3 differs",
    "an unseeded augmentation": "in step 6: the data of lane 0 differs",
    "the augmentation": "in step {}: the data of all lanes differs",
    "the loss": "in step {}: the loss of all lanes differs, on equal data",
    "an activation": "in step {}: the loss of all lanes differs, on equal data",
    "dropout": "in step {}: the loss of all lanes differs, on equal data",
    "an unseeded generator": "in step {}: the loss of lane 3 differs, on equal data",
    "a flipped bit in a gradient": "in step 6: the gradient differs, on equal data and losses",
    "a gradient off by a millionth": "in step 6: the gradient differs",
    "the schedule": (
        "in step 6: the update differs, on an equal gradient: a hyper",
        "step 6: a hyper",
    ),
    "clipping": ("in step 1: the update differs, on an equal gradient: a hyper", "step 5: a hyper"),
    "an edit of a weight": "in step 6: the update differs, on an equal gradient.",
    "the optimizer's state": "in step 6: the update differs, on an equal gradient.",
    "precision": ("precision: 'fp32' and 'bf16'", "step 5 on: precision was fp32 and is now bf16"),
    "lanes": ("lanes: 4 and 2", "from step 5 on: lanes was 4 and is now 2"),
    "compression": ("in step 1: the gradient differs", "compress was None and is now bf16"),
    "threads": ("threads: 1 and 2", "from step 5 on: threads was 1 and is now 2"),
}


@pytest.fixture(scope="module")
def runs(tmp_path_factory):
    """The folders of a whole run, a killed one and a stopped one; and the first's digest."""
    whole, killed, stopped = (tmp_path_factory.mktemp(each) for each in "abc")
    [digest] = results(1, train, whole)
    assert Job(1, train, killed, None, KILLED).wait()[0].status == -9
    assert Job(1, train, stopped, None, None, 4).wait()[0].status == 75
    return whole, killed, stopped, digest


def kept(folder):
    """All but the logs."""
    files = (each for each in folder.rglob("*") if each.is_file() and "logs" not in each.parts)
    return {
        each: each.read_bytes() for each in files if each.name not in (".lock", "timeline.jsonl")
    }


def events(folder, kind):
    rows = map(json.loads, (folder / "timeline.jsonl").read_text().splitlines())
    return [row for row in rows if row["event"] == kind]


def trace(folder):
    return (folder / "trace.jsonl").read_bytes()


@pytest.mark.parametrize("change", CHANGES)
def test_diff_and_a_resume_name_the_step_and_the_cause(change, runs, tmp_path, capsys):
    whole, killed, _, _ = runs
    expected = CHANGES[change]
    if isinstance(expected, str):
        expected = expected.format(1), expected.format(5)
    shutil.copytree(killed, resumed := tmp_path / "resumed")
    before = kept(resumed)

    def both():
        train(tmp_path / "changed", change)
        train(resumed, change)

    [outcome] = Job(1, both).wait()
    assert expected[1] in outcome.error and "on_change" in outcome.error
    assert kept(resumed) == before
    # These tensors are too small for a second thread.
    assert cli.main(["diff", str(whole), str(tmp_path / "changed")]) == (change != "threads")
    assert expected[0] in capsys.readouterr().out


@pytest.mark.parametrize(("count", "options"), [(2, {}), (3, {"shards": True}), (3, {})])
def test_the_trace_is_the_same_on_any_processes_and_over_a_resume(count, options, runs, tmp_path):
    whole, killed, stopped, digest = runs
    for start, made_again in (None, 0), (killed, 3), (stopped, 1):
        folder = tmp_path / str(made_again)
        if start:
            shutil.copytree(start, folder)
        transport = "network" if count == 3 else "shared"
        found = results(count, lambda f=folder: train(f, **options), transport=transport)
        assert found == [digest] * count and trace(folder) == trace(whole)
        assert sum(each["calls"] for each in events(folder, "verified")) == made_again
    assert len(trace(whole)) < 250 * STEPS + 1000


def test_a_stop_leaves_one_step_to_match(runs, tmp_path):
    shutil.copytree(runs[2], tmp_path / "run")
    outcomes = Job(2, train, tmp_path / "run", "the loss").wait()
    assert all("in step 5: the loss of all lanes" in each.error for each in outcomes)


def test_a_stop_s_step_shows_another_hyper_parameter(runs, tmp_path):
    shutil.copytree(runs[2], folder := tmp_path / "run")
    assert "a hyper-parameter differs" in Job(1, train, folder, "clipping").wait()[0].error
    [allowed] = Job(1, lambda: train(folder, "clipping", hyperparameters="script")).wait()
    assert allowed.status == 0 and len(events(folder, "change")) == 1


def test_no_save_comes_before_an_update_has_matched(runs, tmp_path):
    shutil.copytree(runs[1], folder := tmp_path / "run")
    [refused] = Job(1, lambda: train(folder, "an early edit", save_every=1)).wait()
    assert "in step 5: the update differs" in refused.error
    assert results(1, train, folder) == [runs[3]]


def test_a_run_that_ended_by_a_break_refuses_other_data(tmp_path):
    def script(shift):
        run = samestep.Run(tmp_path, lanes=2, progress=False)
        run.track(model=(model := torch.nn.Linear(2, 1)))
        for batch in run.loader(torch.ones(40, 2) + shift, 4):
            run.backward(lambda x: model(x).mean(), batch)
            if run.steps >= 3:
                break
        return run.steps

    assert results(1, script, 0) == results(1, script, 0) == [3]
    assert "has other data" in Job(1, script, 1).wait()[0].error


class Shifted(torch.utils.data.Dataset):
    def __init__(self, shift):
        self.shift = shift

    def __len__(self):
        return 16

    def __getitem__(self, index):
        return torch.rand(2) + index + self.shift


@pytest.mark.parametrize(
    ("stop", "kind", "workers"),
    [("slow steps", "tensor", 0), ("slow steps", "items", 1), ("an evaluation", "items", 0)],
)
def test_a_stop_that_leaves_no_step_to_match_refuses_other_data(stop, kind, workers, tmp_path):
    def script(folder, shift=0, stop=None):
        if stop == "slow steps":
            file._SHORT_STEP_S = 0
        run = samestep.Run(tmp_path / folder, lanes=2, progress=False)
        run.track(model=(model := torch.nn.Linear(2, 1)))
        optimizer = torch.optim.SGD(model.parameters(), 0.01)
        data = Shifted(shift) if kind == "items" else torch.ones(16, 2) + shift
        train, test = run.loader(data, 4, num_workers=workers), run.loader(torch.ones(16, 2), 4)

        def loss(x):
            if run.steps == {"slow steps": 1, "an evaluation": 4}.get(stop):
                os.kill(os.getpid(), signal.SIGTERM)
            return {"loss": model(x).mean()}

        for _ in run.epochs(2):
            for batch in train:
                run.step(loss, batch, optimizer)
            run.evaluate(loss, test)
        return samestep.digest(model)

    assert Job(1, script, "run", 0, stop).wait()[0].status == 75
    assert b'"trial"' not in trace(tmp_path / "run")
    assert "has other data" in Job(1, script, "run", 1).wait()[0].error
    assert results(2, script, "run") == results(1, script, "whole") * 2


def test_data_that_has_no_effect_is_no_change(runs, tmp_path, capsys):
    shutil.copytree(runs[1], tmp_path / "run")
    assert results(1, train, tmp_path / "run", "moved files") == [runs[3]]
    assert cli.main(["diff", str(runs[0]), str(tmp_path / "run")]) == 0
    assert f"agree in all {STEPS} steps" in capsys.readouterr().out


def test_continue_goes_on_and_marks_the_place(runs, tmp_path, capsys):
    shutil.copytree(runs[1], folder := tmp_path / "run")
    variables = {"SAMESTEP_ON_CHANGE": "continue"}
    first, _ = Job(2, train, folder, "a label", environment=variables).wait()
    assert first.status == 0 and "It differs in step 6: the data of lane 2" in first.output
    assert [first.value] == results(1, train, tmp_path / "changed", "a label")
    assert cli.main(["diff", str(tmp_path / "changed"), str(folder)]) == 0
    assert [each["step"] for each in events(folder, "change")] == [6]
    assert cli.main(["report", str(folder)]) == 0
    assert "in step 6: the data of lane 2" in (folder / "report.html").read_text()


def test_a_branch_from_an_earlier_checkpoint_may_differ(runs, tmp_path, capsys):
    start = runs[0] / "checkpoints" / "step-000000004"
    results(1, lambda: train(tmp_path, "a label", resume=start))
    assert cli.main(["diff", str(runs[0]), str(tmp_path)]) == 1
    assert "in step 6: the data of lane 2" in capsys.readouterr().out


DAMAGE = {
    "missing": None,
    "empty": lambda data: b"",
    "cut before the checkpoint": lambda data: data[: data.index(b'"call":3') + 40],
    "cut after it": lambda data: data[: data.index(b'"call":6') + 40],
    "a wrong digit": lambda data: data.replace(
        b'"call":6,"step":6,"weights":"', b'"call":6,"step":6,"weights":"0'
    ),
    "zeros": lambda data: bytes(len(data)),
    "saved on Windows": lambda data: data.replace(b"\n", b"\r\n"),
}


@pytest.mark.parametrize("damage", DAMAGE)
def test_a_damaged_trace_costs_nothing(damage, runs, tmp_path, capsys):
    shutil.copytree(runs[1], folder := tmp_path / "run")
    if DAMAGE[damage]:
        (folder / "trace.jsonl").write_bytes(DAMAGE[damage](trace(folder)))
    else:
        (folder / "trace.jsonl").unlink()
    assert results(1, train, folder) == [runs[3]]
    assert cli.main(["diff", str(runs[0]), str(folder)]) == 0
    assert f"up to step {STEPS}" in capsys.readouterr().out


def test_a_run_without_a_checkpoint_starts_afresh(runs, tmp_path):
    shutil.copy(runs[1] / "trace.jsonl", tmp_path)
    results(1, train, tmp_path, "the loss")
    assert (
        trace(tmp_path).count(b'"call":1,') == 1 and trace(tmp_path)[:999] != trace(runs[0])[:999]
    )


def test_a_finished_run_refuses_other_data(runs, tmp_path):
    shutil.copytree(runs[0], folder := tmp_path / "run")
    assert results(1, train, folder, "moved files") == [runs[3]]
    before = kept(folder)
    assert "has other data" in Job(2, train, folder, "the augmentation").wait()[1].error
    assert kept(folder) == before and results(1, train, folder) == [runs[3]]


@pytest.mark.parametrize("workers", [0, 1])
def test_a_curriculum_is_no_other_data_and_one_label_is(workers, tmp_path):
    script = partial(curriculum, tmp_path, workers)
    assert results(1, script, 0) == results(1, script, 0)
    assert "loader 1 has other data" in Job(1, script, 1).wait()[0].error
