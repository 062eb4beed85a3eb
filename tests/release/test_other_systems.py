"""Runs with Linux's own calls taken away, as they are on macOS."""

import os
import signal
import socket
import subprocess
import sys
import time

import pytest
import torch
from processes import Job, results

import samestep
from samestep import cli
from samestep.comm import placement
from samestep.watchdog import client as watch

# As text, because the watchers and the launcher's scripts need it too.
TAKE_AWAY = """
import errno, mmap, os, selectors, signal, sys, sysconfig
sysconfig.get_config_vars()  # it finds its file by the real platform
for module, prefixes in (
    (os, ("sched_getaff", "sched_set", "SCHED_", "pidfd_", "memfd_", "waitid", "posix_fa")),
    (mmap, ("MADV_HUGE", "MADV_REMOVE")),
    (signal, ("sigtimedwait", "sigwaitinfo", "pidfd_")),
    (selectors, ("PollSelector",)),
):
    for name in dir(module):
        if name.startswith(prefixes):
            delattr(module, name)

def refuse(event, arguments):
    if event in ("open", "os.listdir", "os.scandir") and str(arguments[0]).startswith("/proc/"):
        raise FileNotFoundError(errno.ENOENT, "no /proc")
    if event == "ctypes.dlsym" and arguments[1] in ("memfd_create", "prctl", "sem_timedwait"):
        raise AttributeError(arguments[1])
    if event == "fcntl.ioctl":
        raise OSError(errno.ENOTTY, "an unknown request")

sys.addaudithook(refuse)
sys.platform = "darwin"
"""


def take_away():
    exec(TAKE_AWAY, {})
    watch._START = TAKE_AWAY + watch._START


def train(folder, *, linux=False, at_step_3=lambda run: None):
    if not linux:
        take_away()
    run = samestep.Run(folder, lanes=4)
    model = torch.nn.Sequential(torch.nn.Linear(4, 9), torch.nn.Dropout(), torch.nn.Linear(9, 1))
    optimizer = torch.optim.Adam(model.parameters())
    batches = run.loader(torch.randn(40, 4), 8, shuffle=True, num_workers=0 if linux else 1)
    run.track(model=model, optimizer=optimizer, train=batches)
    for _ in run.epochs(2):
        for batch in batches:
            run.step(lambda part: model(part).square().mean(), batch, optimizer)
            if run.steps == 3:
                at_step_3(run)
    return run.transport, samestep.digest(model)


def signal_process_1(number):
    return lambda run: run.rank == 1 and os.kill(os.getpid(), number)


def test_a_run_stops_and_resumes_with_the_bits_of_linux(tmp_path):
    [(_, digest)] = results(1, lambda: train(None, linux=True))
    stopped = Job(2, lambda: train(tmp_path, at_step_3=signal_process_1(signal.SIGUSR1))).wait()
    assert [each.status for each in stopped] == [75, 75], stopped
    assert "no memfd_create); using the network" in stopped[0].output
    assert results(3, train, tmp_path) == [("network", digest)] * 3


def test_a_killed_process_is_reported_without_its_signal():
    outcomes = Job(2, lambda: train(None, at_step_3=signal_process_1(signal.SIGKILL))).wait()
    assert all(each.status for each in outcomes)
    assert f"process 1 on {socket.gethostname()} died" in outcomes[0].output


def test_one_host_stays_on_loopback():
    def interface():
        take_away()
        os.environ.pop("GLOO_SOCKET_IFNAME", None)
        samestep.Run(lanes=2)
        return os.environ.get("GLOO_SOCKET_IFNAME")

    assert results(2, interface) == [socket.if_indextoname(1)] * 2


def test_large_collectives_do_without_huge_pages():
    def total():
        take_away()
        run, ones = samestep.Run(lanes=2), torch.ones(9 << 20)
        scores = run.evaluate(lambda _: {"x": samestep.all_reduce(ones)[-1]}, [run.split(ones[:2])])
        return scores["x"]

    assert results(1, total) == [2]


def launch_elsewhere(*arguments):
    take_away()
    del os.environ["RANK"], os.environ["WORLD_SIZE"]
    sys.exit(cli.main(["run", *map(str, arguments)]))


def test_the_launcher_passes_on_a_status(tmp_path):
    (tmp_path / "script.py").write_text("raise SystemExit(3)")
    [outcome] = Job(1, launch_elsewhere, "-n", "auto", "--lanes", 2, tmp_path / "script.py").wait()
    assert (outcome.status, outcome.output) == (3, "")


def test_a_process_ends_with_its_launcher():
    launcher = "import subprocess, sys; subprocess.run([sys.executable, '-c', sys.argv[1]])"
    script = (
        f"import time; from samestep.comm import placement\n{TAKE_AWAY}\n"
        "placement.die_with_launcher(); print('ready', flush=True); time.sleep(20); print('alive')"
    )
    with subprocess.Popen(
        [sys.executable, "-c", launcher, script],
        env={**os.environ, "TORCHELASTIC_RUN_ID": "x"},
        stdout=subprocess.PIPE,
    ) as process:
        assert process.stdout.readline() == b"ready\n"
        time.sleep(0.3)
        process.kill()
        assert process.stdout.read() == b""


@pytest.mark.parametrize("alive", [True, False])
def test_a_launcher_behind_a_wrapper_is_found_without_proc(alive):
    def start():
        take_away()
        placement.die_with_launcher()

    with subprocess.Popen(["true"]) as ended:
        ended.wait()
    launcher = os.getpid() if alive else ended.pid
    environment = {"TORCHELASTIC_RUN_ID": "x", "SAMESTEP_LAUNCHER": str(launcher)}
    [outcome] = Job(1, start, environment=environment).wait()
    assert outcome.status == (0 if alive else -signal.SIGKILL)


@pytest.mark.parametrize(
    ("code", "words"),
    [
        ("import samestep; samestep.Run", "WSL"),
        ("from samestep import launch", "WSL"),
        ("from samestep.cli import main; main(['train', 'relu'])", "WSL"),
        ("from samestep.cli import main; main(['--help'])", "usage: samestep"),
    ],
)
def test_windows_gets_a_message(code, words):
    windows = (
        "import argparse, shutil, signal, subprocess, sys; sys.platform = 'win32'\n"
        "sys.modules.update(fcntl=None, resource=None)\n"
        "del signal.SIGUSR1, signal.SIGKILL, signal.SIGHUP\n"
    )
    done = subprocess.run([sys.executable, "-c", windows + code], capture_output=True, text=True)
    assert words in done.stdout + done.stderr
