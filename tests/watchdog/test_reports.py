"""Each failure ends in one short report that blames the right process."""

import math
import os
import signal
import subprocess
import sys
import time
from pathlib import Path

import mishaps
import pytest
import torch
from mishaps import line
from processes import Job, free_port, results, same_everywhere

import samestep
from samestep import cli
from samestep.checkpoint.reading import inspect
from samestep.watchdog import client as watch

SCRIPT = mishaps.__file__
TRANSPORTS = ["shared", "network"]
EXPECTED = {
    "exception": [
        "process 1 (lane 2) failed in step 4",
        f'mishaps.py", line {line("exception")[0]}',
        "ValueError: bad sample",
    ],
    "kill": [
        "process 1 on",
        "killed by SIGKILL",
        "had done 3 step",
        "mishaps.py:",
        "out of memory",
    ],
    "crash": ["process 1 on", "killed by SIGSEGV"],
    "call": [f"process 1: save, at {SCRIPT}:{line('call')[0]}", "0 and 2: step", line("step")[1]],
    "collective": ["lane 2: all_reduce(sum)", line("collective")[1], "0, 1 and 3: has returned"],
    "shape": ["[3, 8] float32", "lane 2: all_reduce(sum) of [3, 7]", line("shape")[1]],
    "break": ["Process 1 left early", "processes 0 and 2: step", line("step")[1]],
    "exit": ["Process 1 left early", line("step")[1]],
    "nan": ["The loss is NaN or infinite in step 4, in lane 2", "[42, 43, 44]", "skip_nonfinite"],
    "gradient": ["The gradient of model.0.weight is NaN", "in lane 2", "[42, 43, 44]"],
    "drift": ["model.0.weight differs between processes 0 and 1", "after step 3"],
    "data": ["model.0.bias differs between processes 0 and 1"],
    "model": ["model.0.weight is [8, 4] float32 on process 0 and [9, 4] float32 on process 1"],
    "length": ["'dataset length': 96", "'dataset length': 97"],
    "seed": ["seed: 0 on process 0 and 7 on process 1"],
    "lanes": ["lanes: 4 on process 0 and 5 on process 1"],
    "backward": ["loss.backward()", "run.step(fn, batch, optimizer)"],
    "untracked": ["no tracked model", "run.track(model=model, optimizer=optimizer)"],
}


def only_report(text):
    assert text.count("samestep: ") == 1, text
    assert text.startswith("samestep: "), text
    assert len(text.splitlines()) <= 40, text
    return text


def report_of(outcomes):
    assert all(each.status != 0 for each in outcomes), outcomes
    return only_report("".join(each.output for each in outcomes))


def leftovers(folder):
    """The processes that carry this test's mark. Shared memory lives only as long as they do."""
    deadline = time.monotonic() + 10
    while True:
        found = []
        for path in Path("/proc").glob("[0-9]*/environ"):
            try:
                if f"MISHAP={folder}".encode() in path.read_bytes():
                    found.append(path.parent.name)
            except OSError:
                continue
        if not found or time.monotonic() > deadline:
            return found
        time.sleep(0.1)


@pytest.mark.parametrize("transport", TRANSPORTS)
@pytest.mark.parametrize("name", EXPECTED)
def test_one_report(name, transport, tmp_path):
    mark = {"MISHAP": str(tmp_path)}
    job = Job(3, mishaps.main, name, tmp_path, transport=transport, environment=mark)
    report = report_of(job.wait(30))
    for text in EXPECTED[name]:
        assert text in report
    assert leftovers(tmp_path) == []
    if name not in ("model", "length", "seed", "lanes", "backward", "untracked"):
        assert all(row["ok"] for row in inspect(tmp_path))


@pytest.mark.parametrize("name", ["exception", "exit", "kill"])
def test_a_with_block_gives_the_same_report(name, tmp_path):
    report = report_of(Job(3, mishaps.main, name, tmp_path, 60, True).wait(30))
    assert all(text in report for text in EXPECTED[name])


def test_a_process_that_dies_before_its_watcher_is_up_has_its_signal_named():
    def main():
        if os.environ["RANK"] == "1":
            watch._START = f"import time; time.sleep(1); {watch._START}"
        run = samestep.Run(lanes=2)
        if run.rank == 1:
            os.kill(os.getpid(), signal.SIGKILL)
        run.reduce(1)

    assert "killed by SIGKILL" in report_of(Job(2, main).wait(30))


def test_each_process_keeps_its_full_log(tmp_path):
    report = report_of(Job(3, mishaps.main, "exception", tmp_path).wait(30))
    log = (tmp_path / "logs/process-1.log").read_text()
    assert "engine/passes.py" in log and "passes.py" not in report
    assert "ValueError: bad sample" in (tmp_path / "logs/failure.txt").read_text()


@pytest.mark.parametrize("name", ["nan", "gradient"])
def test_a_skipped_step_is_counted_and_leaves_no_nan(name):
    def train():
        run = samestep.Run(lanes=4, skip_nonfinite=True)
        digest, skipped = mishaps.train(run, name, False)
        model = run.engine.tracked.objects["model"]
        assert all(torch.isfinite(each).all() for each in model.state_dict().values())
        return digest, skipped, run.steps

    assert same_everywhere(train)[1:] == (1, 8)


def test_slow_frozen_and_absent_processes(tmp_path):
    """They mostly sleep, so they run side by side."""
    jobs = {
        (name, transport): Job(
            2, mishaps.main, name, tmp_path / name / transport, 12, transport=transport
        )
        for name in ("slow", "gil", "freeze", "absent")
        for transport in TRANSPORTS
    }
    for (name, _), job in jobs.items():
        outcomes = job.wait(60)
        text = "".join(each.output for each in outcomes)
        if name in ("slow", "gil"):
            assert [each.status for each in outcomes] == [0, 0], text
            text, _ = text.split("samestep: 8 steps in ")  # a run that ends well says so
            assert "waiting for process 1, alive" in only_report(text)
            assert line("step")[1] in text
            assert (line("slow")[1] if name == "slow" else "in a long call") in text
        elif name == "freeze":
            assert all(each.status != 0 for each in outcomes)
            _, warning, report = text.split("samestep: ")
            assert "process 1" in warning and "frozen" in warning and "ends after 12 s" in warning
            assert "frozen" in report and "timeout_s" in report
        else:
            assert outcomes[0].status != 0
            assert "waiting for process 1 to reach" in text
            assert "Process 1 never joined" in text


def launch(*arguments, folder):
    command = [sys.executable, "-m", *arguments, str(folder)]
    environment = {**os.environ, "MISHAP": str(folder), "GLOO_SOCKET_IFNAME": "lo"}
    return subprocess.Popen(
        command, env=environment, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True
    )


@pytest.mark.parametrize(
    ("name", "status", "text"),
    [("kill", 137, "killed by SIGKILL"), ("absent", 1, "ended before samestep.Run()")],
)
def test_the_launcher_adds_nothing_to_the_report(name, status, text, tmp_path):
    def command():
        del os.environ["RANK"], os.environ["WORLD_SIZE"]
        sys.exit(cli.main(["run", "-n", "2", SCRIPT, name, str(tmp_path)]))

    [outcome] = Job(1, command, environment={"MISHAP": str(tmp_path)}).wait(90)
    assert text in only_report(outcome.output)
    assert outcome.status == status
    assert leftovers(tmp_path) == []


def test_under_torchrun_the_processes_report_by_themselves(tmp_path):
    port = str(free_port())
    flags = ["--nproc-per-node", "2", "--master-addr", "127.0.0.1", "--master-port", port]
    launcher = launch("torch.distributed.run", *flags, SCRIPT, "exception", folder=tmp_path)
    output = launcher.communicate(timeout=90)[0]
    assert output.count("ValueError: bad sample") == 1
    assert "samestep: process 1 (lane 2) failed in step 4" in output


@pytest.mark.parametrize("context", [None, "forkserver"])
def test_a_killed_launcher_takes_workers_and_loader_workers_along(context, tmp_path):
    script = tmp_path / "endless.py"
    script.write_text(
        "import samestep, time, torch\n"
        f"if {context is None} or __name__ == '__main__':\n"
        "    run = samestep.Run(lanes=2)\n"
        "    options = dict(num_workers=1, persistent_workers=True)\n"
        f"    options['multiprocessing_context'] = {context!r}\n"
        "    for batch in run.loader(torch.ones(8, 2), 4, **options).forever():\n"
        "        run.reduce(1)\n"
        "        run.print('running')\n"
        "        time.sleep(0.1)\n"
    )
    launcher = launch("samestep", "run", "-n", "2", str(script), folder=tmp_path)
    assert launcher.stdout.readline() == "running\n"
    launcher.send_signal(signal.SIGKILL)
    launcher.wait()
    assert leftovers(tmp_path) == []
    launcher.stdout.close()


def test_a_result_has_no_backward():
    def train():
        run = samestep.Run()
        model = torch.nn.Linear(2, 1)
        run.track(model=model)
        result = run.backward(lambda x: model(x).mean(), run.split(torch.ones(2, 2)))
        assert math.isfinite(result.loss)
        with pytest.raises(samestep.SamestepError, match=r"Remove \.backward"):
            result.backward()

    results(1, train)
