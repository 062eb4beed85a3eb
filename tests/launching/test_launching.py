"""`samestep run`, torchrun and plain python, as real commands.

Most scripts here import no torch, which takes seconds to start.
"""

import json
import os
import signal
import subprocess
import sys
import time
from pathlib import Path

import pytest
import torch
from plain_loop import classify, mlp, samples
from processes import Job

import samestep
from samestep import cli
from samestep.comm.devices import usable_cores

TRAIN = """
import torch, samestep

run = samestep.Run(lanes=3)
model = torch.nn.Sequential(torch.nn.Linear(4, 9), torch.nn.Dropout(), torch.nn.Linear(9, 1))
optimizer = torch.optim.SGD(model.parameters(), lr=0.1, momentum=0.9)
train = run.loader(torch.randn(40, 4), 7, shuffle=True)
run.track(model=model, optimizer=optimizer, train=train)
for epoch in run.epochs(2):
    for batch in train:
        run.step(lambda part: model(part).square().mean(), batch, optimizer)
run.print(run.world_size, samestep.digest(model))
"""

# Each process leaves a file that is named after its rank.
REPORT = """
import json, os, pathlib, sys, time
rank = int(os.environ["RANK"])
note = pathlib.Path(__file__).with_name(f"{rank}.partial")
note.write_text(json.dumps({"argv": sys.argv[1:], "pid": os.getpid(), **os.environ}))
note.rename(note.with_suffix(".json"))
"""


def command(*arguments):
    """Runs the command line in a process that no launcher started."""
    for name in ("RANK", "WORLD_SIZE", "LOCAL_RANK", "LOCAL_WORLD_SIZE", "MASTER_PORT"):
        del os.environ[name]
    sys.exit(cli.main([str(each) for each in arguments]))


def launch(*arguments):
    return Job(1, command, "run", *arguments)


@pytest.fixture
def script(tmp_path):
    def write(text):
        (tmp_path / "script.py").write_text(text)
        return tmp_path / "script.py"

    return write


def reports(folder, count, job=None):
    while job and len(list(folder.glob("*.json"))) < count:
        assert job.processes[0].is_alive(), job.output(0)
        time.sleep(0.01)
    found = [json.loads(path.read_text()) for path in sorted(folder.glob("*.json"))]
    assert len(found) == count
    return found


def is_running(pid):
    try:
        return Path(f"/proc/{pid}/stat").read_text().rpartition(")")[2].split()[0] != "Z"
    except OSError:
        return False


def test_python_torchrun_and_samestep_run_give_one_digest(script):
    path, folder = script(TRAIN), Path(sys.executable).parent
    printed = [
        subprocess.run([*start, path], capture_output=True, text=True, timeout=200, check=False)
        for start in (
            [sys.executable],
            [folder / "torchrun", "--standalone", "--local-addr=127.0.0.1", "--nproc-per-node=2"],
            [folder / "samestep", "run", "-n", "2"],
        )
    ]
    assert [each.returncode for each in printed] == [0, 0, 0], printed
    digest = printed[0].stdout.split()[1]
    assert [each.stdout for each in printed] == [f"{count} {digest}\n" for count in (1, 2, 2)]
    assert not printed[2].stderr or "cores" in printed[2].stderr


@pytest.mark.parametrize(
    "rest",
    [
        ["-n", "9", "--lanes=x", "--help", "-m", "two words", "", "${local_rank}", "$$", "é", "--"],
        ["--", "-n"],
        ["--max", "--master"],
    ],
)
def test_the_scripts_arguments_are_passed_on_untouched(script, tmp_path, rest):
    [outcome] = launch("-n", 2, "--lanes", 6, script(REPORT), *rest).wait()
    assert (outcome.status, outcome.output) == (0, "")
    for rank, found in enumerate(reports(tmp_path, 2)):
        assert found["argv"] == rest
        assert (found["LOCAL_RANK"], found["WORLD_SIZE"]) == (str(rank), "2")
        assert found["SAMESTEP_LANES"] == "6"


@pytest.mark.parametrize("lanes", [1, 512])
def test_n_auto_takes_a_process_a_core_but_no_more_than_the_lanes(script, tmp_path, lanes):
    arguments = "run", "-n", "auto", "--lanes", lanes, script(REPORT)
    [outcome] = Job(1, command, *arguments, environment={"CUDA_VISIBLE_DEVICES": ""}).wait()
    assert outcome.status == 0
    reports(tmp_path, min(lanes, usable_cores()))


def test_with_n_auto_processes_that_get_no_lane_leave():
    def train():
        return samestep.Run(lanes=2).gather(0)

    outcomes = Job(3, train, environment={"SAMESTEP_AUTO": "1"}).wait()
    assert [(each.status, each.value) for each in outcomes] == [(0, [0, 0])] * 2 + [(0, None)]


@pytest.mark.parametrize(("ending", "status"), [("sys.exit(3)", 3), ("os.abort()", 134)])
def test_one_failure_ends_every_process_and_gives_the_status(script, tmp_path, ending, status):
    wait = "while not note.with_name('0.json').exists(): time.sleep(0.01)\n"
    [outcome] = launch(
        "-n", 2, script(f"{REPORT}{wait}{ending} if rank else time.sleep(300)")
    ).wait()
    assert outcome.status == status
    assert "Traceback" not in outcome.output
    assert not any(is_running(each["pid"]) for each in reports(tmp_path, 2))


def test_ctrl_c_ends_every_process(script, tmp_path):
    job = launch("-n", 3, script(REPORT + "time.sleep(300)"))
    found = reports(tmp_path, 3, job)
    job.send(signal.SIGINT)
    assert job.wait()[0].status == 130
    assert not any(is_running(each["pid"]) for each in found)


@pytest.mark.parametrize("transport", ["shared", "network"])
def test_ctrl_c_ends_processes_that_are_training(tmp_path, transport):
    def train():
        run, model = samestep.Run(lanes=3), mlp()
        optimizer = torch.optim.SGD(model.parameters())
        run.track(model=model)
        for batch in run.loader(samples(), 8, num_workers=1).forever():
            run.step(classify(model), batch, optimizer)
            if run.steps == 2:
                (tmp_path / str(run.rank)).touch()

    job = Job(3, train, transport=transport)
    while len(list(tmp_path.iterdir())) < 3:
        assert job.processes[0].is_alive(), job.output(0)
        time.sleep(0.01)
    job.send(signal.SIGINT)
    assert all(each.status for each in job.wait(60))


def test_two_launches_at_once_get_their_own_ports(tmp_path):
    jobs, ports = [], set()
    for name in "ab":
        (tmp_path / name).mkdir()
        wait = f"while not os.path.exists({str(tmp_path / 'go')!r}): time.sleep(0.01)"
        (tmp_path / name / "script.py").write_text(REPORT + wait)
        jobs.append(launch(tmp_path / name / "script.py"))
        ports.add(reports(tmp_path / name, 1, jobs[-1])[0]["MASTER_PORT"])
    (tmp_path / "go").touch()
    assert [job.wait()[0].status for job in jobs] == [0, 0]
    assert len(ports) == 2


@pytest.mark.parametrize(
    ("arguments", "status", "words"),
    [(["nowhere.py"], 1, "no script 'nowhere.py'"), (["-n", "0", "x.py"], 2, "at least 1")],
)
def test_a_bad_command_gets_one_message(arguments, status, words):
    [outcome] = launch(*arguments).wait()
    assert outcome.status == status
    assert words in outcome.output
    assert "Traceback" not in outcome.output
