"""The files that a script writes itself end as in the unbroken run."""

import builtins
import csv
import io
import json
import logging
import os
import pickle
import shutil
import signal
from pathlib import Path

import numpy as np
import pytest
import safetensors.torch
import torch
from processes import Job, results

import samestep
from samestep.checkpoint import files


def script(folder, stop=None, note="first", padding=0):
    """`stop` is a step, "on the way" or "failure"."""
    folder.mkdir(exist_ok=True)
    os.chdir(folder)
    with samestep.Run("run", lanes=2, progress=False, save_every=2) as run:
        model = torch.nn.Linear(2, 1)
        optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
        train = run.loader(torch.randn(12, 2), 4)
        run.track(model=model, optimizer=optimizer)
        held = open(f"held-{run.rank}.csv", "w")  # noqa: SIM115
        rows = csv.writer(held)
        rows.writerow(["step", "loss", " " * padding])
        if run.is_main:
            Path("config.json").write_text(note)
            Path("best.json").write_text("null")
            Path("removed.txt").unlink(missing_ok=True)
            with open("run/appended.txt", "a") as file:
                file.write("header\n")

        def train_on(batch):
            loss = run.step(lambda x: model(x).square().mean(), batch, optimizer).loss
            rows.writerow([run.steps, loss])
            for name in ["removed.txt", "run/appended.txt"] * run.is_main:
                with open(name, "a") as file:
                    file.write(f"{run.steps}\n")
            if run.is_main and run.steps == 2:
                Path("best.json").write_text(json.dumps(loss))
            if run.steps == stop:
                held.flush()
                run.load(model.__class__(2, 1), name="model")  # waits for the last save
                os.kill(os.getpid(), signal.SIGKILL)

        for _ in run.epochs(1, name="first"):
            for batch in train:
                train_on(batch)
        if run.is_main:
            torch.save(model.state_dict(), "phase.pt")
            safetensors.torch.save_file(model.state_dict(), "phase.safetensors")
            np.save("phase.npy", model.weight.detach().numpy())
            Path("partial").write_text(samestep.digest(model))
            os.replace("partial", "renamed.txt")
            shutil.copy("renamed.txt", "copied.txt")
        if stop == "on the way":
            held.flush()
            os.kill(os.getpid(), signal.SIGKILL)
        assert stop != "failure"
        for _ in run.epochs(2, name="second"):
            for batch in train:
                train_on(batch)
        rows.writerow(["done"])
        held.close()


def written(folder):
    paths = [*folder.glob("*.*"), folder / "run" / "appended.txt"]
    found = {path.name: path.read_bytes() for path in paths}
    return found | {"phase.pt": samestep.digest(torch.load(folder / "phase.pt"))}


def stopped(count, *arguments):
    assert all(each.status for each in Job(count, script, *arguments).wait())


@pytest.mark.parametrize(("count", "padding"), [(1, 100_000), (2, 0)])
def test_they_end_as_in_the_unbroken_run(count, padding, tmp_path):
    whole, parts = tmp_path / "whole", tmp_path / "parts"
    results(count, script, whole, None, "second", padding)
    stopped(count, parts, 7, "first", padding)
    before = written(parts)
    for stop in ["on the way", "failure"] * (count == 1):
        stopped(count, parts, stop, "first", padding)
        assert written(parts) == before
    for _ in range(2):  # the second start finds the run finished
        results(count, script, parts, None, "second", padding)
        assert written(parts) == written(whole)
    kept = [path.read_bytes() for path in parts.glob("run/set-aside/*.*")]
    assert before["held-0.csv"] in kept
    assert not list(parts.glob("run/.stand-ins*"))


class Stop(Exception):
    pass


def two_starts(folder, above, in_loop, between=lambda: None):
    """The first start fails in its second epoch, after `in_loop`."""
    os.chdir(folder)
    for is_first in (True, False):
        try:
            with samestep.Run("run", lanes=1, progress=False) as run:
                run.track(model=(model := torch.nn.Linear(1, 1)))
                above()
                for epoch in run.epochs(3):
                    run.backward(lambda x, m=model: m(x).sum(), run.split(torch.ones(1, 1)))
                    in_loop(epoch)
                    if is_first and epoch == 1:
                        raise Stop
        except Stop:
            between()


def append(name, line):
    with open(name, "a") as file:
        print(line, file=file)


def test_a_logger_s_file_loses_no_line(tmp_path):
    def above():
        logging.basicConfig(filename="log.txt", filemode="w", format="%(message)s", force=True)
        logging.warning("start")

    results(1, two_starts, tmp_path, above, logging.warning)
    assert (tmp_path / "log.txt").read_text().split() == ["start", "0", "1", "start", "1", "2"]


def test_a_file_that_others_may_append_to_is_not_cut(tmp_path):
    own, other = (lambda epoch: append("all.txt", epoch)), (lambda: append("all.txt", "other"))
    [outcome] = Job(1, two_starts, tmp_path, lambda: None, own, other).wait()
    assert (tmp_path / "all.txt").read_text().split() == ["0", "1", "other", "1", "2"]
    assert "some rows may come twice" in outcome.output


def test_a_small_log_that_is_emptied_above_the_run_comes_back(tmp_path):
    log = tmp_path / "run" / "rows.txt"
    results(1, two_starts, tmp_path, lambda: None, lambda n: append(log, n), log.unlink)
    assert log.read_text().split() == ["0", "1", "2"]


def test_rows_below_a_header_that_was_all_at_the_checkpoint_come_once(tmp_path):
    def in_loop(epoch):
        if epoch == 0:
            Path("run/rows.txt").write_text("header\n")
        else:
            append("run/rows.txt", epoch)

    results(1, two_starts, tmp_path, lambda: None, in_loop)
    assert (tmp_path / "run" / "rows.txt").read_text().split() == ["header", "1", "2"]


def test_a_handle_from_above_the_run_goes_on_once_it_is_adopted(tmp_path):
    def start(last):
        with (
            open(tmp_path / "rows.txt", "w") as log,
            samestep.Run(tmp_path / "run", lanes=1) as run,
        ):
            print("header", file=log)
            run._checkpoints._files.adopt([log, io.StringIO()])
            for epoch in run.epochs(last):
                print(epoch, file=log)

    results(1, lambda: [start(2), start(3)])
    assert (tmp_path / "rows.txt").read_text().split() == ["header", "0", "1", "2"]


def test_a_script_that_only_looks_writes_its_files(tmp_path):
    def both():
        before = open, io.open, os.replace, torch.save
        script(tmp_path)
        with samestep.Run("run", lanes=2):
            assert pickle.loads(pickle.dumps(open)) is builtins.open is io.open
            Path("best.json").write_text("looked")
            append("removed.txt", "looked")
            held = open("held-0.csv", "w")  # noqa: SIM115
            held.write("one ")
        held.write("two")
        held.close()
        assert before == (open, io.open, os.replace, torch.save)

    results(1, both)
    found = written(tmp_path)
    assert (found["best.json"], found["held-0.csv"]) == (b"looked", b"one two")
    assert found["removed.txt"].endswith(b"9\nlooked\n")


def test_only_the_script_s_files_are_listed(tmp_path):
    def in_loop(epoch):
        append("own.txt", epoch)
        append(os.devnull, epoch)
        append("/dev/stdout", epoch)
        Path(f"epoch-{epoch}.txt").write_text("")
        Path(f"epoch-{epoch - 1}.txt").unlink(missing_ok=True)

    results(1, two_starts, tmp_path, lambda: Path("config.txt").write_text(""), in_loop)
    listed = files.state_of(max(tmp_path.glob("run/checkpoints/step-*")))["files"]
    assert sorted(Path(name).name for name in listed) == ["epoch-2.txt", "own.txt"]
