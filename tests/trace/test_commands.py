"""`samestep replay`, and `samestep diff` on what isn't two plain folders."""

import os
import runpy
import sys
from pathlib import Path

import launches
import pytest
from processes import Job

from samestep import cli

SCRIPT = """
import sys, torch, samestep
folder, scale = sys.argv[1], float(sys.argv[2])
run = samestep.Run(folder, default_lanes=1, save_every=4, keep="all", progress=False)
model, critic = torch.nn.Linear(3, 1), torch.nn.Linear(1, 1)
optimizers = [torch.optim.Adam(each.parameters()) for each in (model, critic)]
run.track(model=model, critic=critic, first=optimizers[0], second=optimizers[1])

def loss(x):
    spike = scale if step == 5 and samestep.lane().index == 1 else 1
    return critic(model(x)).square().mean() * spike

for step in run.range(10):
    batch = run.split(torch.randn(6, 3))
    for optimizer in optimizers:
        run.step(loss, batch, optimizer)
    if run.is_main:
        torch.save(step, "latest.pt")
        with open(f"{folder}/own.txt" if "://" not in folder else "own.txt", "a") as file:
            print(step, file=file)
print("below the loop")
"""


def train(folder, *arguments, **variables):
    (folder / "train.py").write_text(SCRIPT)
    return Job(
        2, command, folder, None, *arguments, environment={"SAMESTEP_LANES": "3", **variables}
    ).wait()[0]


def command(folder, typed, *arguments):
    os.chdir(folder)
    if arguments[0] == "train.py":
        sys.argv = list(arguments)
        runpy.run_path("train.py", run_name="__main__")
        return None
    if typed:
        Path("typed.txt").write_text(typed)
    sys.stdin = open("typed.txt" if typed else os.devnull)  # noqa: SIM115
    return cli.main(list(arguments))


def replay(folder, *arguments, typed=None, **variables):
    [outcome] = Job(1, command, folder, typed, "replay", *arguments, environment=variables).wait()
    return outcome.status or outcome.value or 0, outcome.output


@pytest.fixture(scope="module")
def trained(tmp_path_factory):
    folder = tmp_path_factory.mktemp("trained")
    assert train(folder, "train.py", "run", "1").status == 0
    return folder


def contents(folder):
    files = (each for each in folder.rglob("*") if each.is_file() and each.name != "typed.txt")
    return {each: (each.read_bytes(), each.stat().st_mtime_ns) for each in files}


@pytest.mark.parametrize(("step", "first"), [(2, 1), (5, 5), (8, 5), (10, 9)])
def test_a_replay_matches_and_writes_nothing(step, first, trained):
    before = contents(trained)
    status, output = replay(trained, "run", "--step", str(step), "train.py", "run", "1")
    since = f", and so does each from step {first} on" * (first < step)
    assert status == 0 and output.endswith(f"Step {step} matches the run{since}.\n"), output
    assert contents(trained) == before and "below the loop" not in output


def test_a_replay_says_where_it_parts(trained):
    status, output = replay(trained, "--step", "7", "run", "train.py", "run", "2")
    assert status == 1 and "parts from the run in step 6: the loss of lane 1 differs" in output


def test_it_stops_in_the_debugger_inside_a_lane(trained):
    typed = "p 'here', step, samestep.lane().index, len(x)\nc\nc\n"
    flags = "--step", "6", "--lane", "2"
    status, output = replay(trained, "run", *flags, "train.py", "run", "1", typed=typed)
    assert status == 0 and "('here', 5, 2, 2)" in output and "train.py(9)loss()" in output


def test_a_step_that_ended_the_run_with_a_nan_is_made_again(tmp_path):
    assert "NaN" in train(tmp_path, "train.py", "run", "nan").error
    status, output = replay(tmp_path, "run", "--step", "6", "train.py", "run", "nan")
    assert status == 0 and "in step 6, in lane 1" in output and "Step 6 matches" in output


def test_a_script_can_neither_clear_the_folder_nor_log_into_it(trained):
    opening = """
import logging, shutil, sys
logging.basicConfig(filename="run/own.log")
logging.error("started")
if len(sys.argv) > 3:
    shutil.rmtree("run", ignore_errors=True)
"""
    (trained / "clears.py").write_text(opening + SCRIPT)
    before = contents(trained)
    assert replay(trained, "run", "--step", "5", "clears.py", "run", "1")[0] == 0
    status, output = replay(trained, "run", "--step", "5", "clears.py", "run", "1", "--overwrite")
    assert status == 1 and "would remove or move" in output and contents(trained) == before


def test_a_recipe_is_replayed_on_one_process_whatever_its_flags(tmp_path):
    recipe = "train", "relu", "--steps", "6", "--save-every", "2", "--out", "run"
    assert Job(1, command, tmp_path, None, *recipe).wait()[0].value == 0
    before = contents(tmp_path)
    status, output = replay(tmp_path, "run", "--step", "5", "-m", "samestep", *recipe, "-n", "2")
    assert status == 0 and "Step 5 matches" in output and contents(tmp_path) == before


def test_mistakes(trained, capsys):
    script = str(trained / "train.py")
    assert cli.main(["replay", str(trained / "run"), "--step", "11", script]) == 1
    assert "has no step 11. Its last is 10" in capsys.readouterr().err
    assert cli.main(["diff", str(trained), str(trained / "run")]) == 2
    assert "has no trace.jsonl. Name the folder" in capsys.readouterr().err
    with pytest.raises(SystemExit):
        cli.main(["replay", str(trained / "run"), script])
    assert "--step" in capsys.readouterr().err


@pytest.mark.slow
def test_a_run_in_a_bucket(trained, store, tmp_path):
    url = "s3://runs/[a]"
    assert train(tmp_path, "train.py", url, "2", **store.environment).status == 0
    before = store.contents("")
    arguments = "diff", str(trained / "run"), url
    [found] = Job(1, command, tmp_path, None, *arguments, environment=store.environment).wait()
    assert found.value == 1 and "in step 6: the loss of lane 1 differs" in found.output
    status, output = replay(tmp_path, url, "--step", "6", "train.py", url, "2", **store.environment)
    assert status == 0 and "from step 5 on" in output and store.contents("") == before


@pytest.mark.slow
def test_the_traces_of_ranks(tmp_path, capsys):
    body = """
    dist.init_process_group("gloo")
    for step in range(3):
        dist.all_reduce(torch.ones(2) * (sys.argv[1] == "c" and (step, rank) == (2, 1)))
    """
    path = launches.script(tmp_path, body)
    for name, at_once in ("a", 1), ("b", 2), ("c", 2):
        assert launches.run(2, "-n", at_once, "--trace", tmp_path / name, path, name).status == 0
    assert cli.main(["diff", str(tmp_path / "a"), str(tmp_path / "b")]) == 0
    assert cli.main(["diff", str(tmp_path / "a"), str(tmp_path / "c")]) == 1
    output = capsys.readouterr().out
    # init_process_group makes the first.
    assert "part at collective 4" in output and "The input of rank 1 differs" in output
    assert "holds a trace already" in launches.run(2, "--trace", tmp_path / "a", path).output
