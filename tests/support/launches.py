"""Starts scripts with the real command, on one host or several, and under torchrun.

`start`, `run`, `on_hosts` and `torchrun` fork their interpreters (interpreters.py), unless they are
given `fresh=True` or variables. `namespace` names the host of namespaces.py to start on.
"""

import contextlib
import os
import re
import signal
import subprocess
import sys
import tempfile
import textwrap
import time
from pathlib import Path
from typing import NamedTuple

import namespaces
import processes
from interpreters import become_python
from processes import free_port

OPENING = """\
import os, signal, sys, time
from pathlib import Path
import torch
import torch.distributed as dist
rank = int(os.environ["RANK"])
"""


class Ended(NamedTuple):
    status: int
    output: str

    @property
    def digest(self):
        assert self.status == 0, self.output
        return re.fullmatch(r"samestep: .* digest (\w{16})", self.output.splitlines()[-1])[1]

    @property
    def reports(self):
        return re.findall(r"^samestep: .*", self.output, re.M)


def _in_a_fork(arguments, environment, cwd, log, namespace):
    if namespace:
        namespaces.join(namespace)
    descriptor = os.open(log, os.O_WRONLY | os.O_APPEND)
    # Both launchers set it before torch is imported.
    environment = {"OMP_NUM_THREADS": "1", **environment}
    become_python(arguments, environment, cwd, {1: descriptor, 2: descriptor})


class Fork:
    """As much of a Popen as the tests use."""

    def __init__(self, *arguments):
        self._process = processes._CONTEXT.Process(target=_in_a_fork, args=arguments)
        self._process.start()
        self.pid = self._process.pid

    def poll(self):
        return self._process.exitcode

    def wait(self, timeout_s):
        self._process.join(timeout_s)
        if self.poll() is None:
            raise subprocess.TimeoutExpired("a fork", timeout_s)
        return self.poll()

    def send_signal(self, number):
        if self.poll() is None:
            with contextlib.suppress(ProcessLookupError):
                os.kill(self.pid, number)

    def kill(self):
        self.send_signal(signal.SIGKILL)


class Launch:
    """`python -m ARGUMENTS`, in the background."""

    def __init__(self, *arguments, cwd=None, namespace=None, fresh=True, **variables):
        self._log = tempfile.NamedTemporaryFile("r")  # noqa: SIM115
        arguments = ["-m", *map(str, arguments)]
        inherited = {k: v for k, v in os.environ.items() if k not in processes.JOB_VARIABLES}
        environment = {**inherited, "HF_HUB_OFFLINE": "1", **variables}
        if not (fresh or variables):
            cwd = cwd or os.getcwd()
            self.process = Fork(arguments, environment, cwd, self._log.name, namespace)
            return
        prefix = ["ip", "netns", "exec", namespace] if namespace else []
        with open(self._log.name, "a") as log:
            self.process = subprocess.Popen(
                [*prefix, sys.executable, *arguments],
                stdout=log,
                stderr=log,
                cwd=cwd,
                env=environment,
                # A shell's background job inherits an ignored SIGINT, which a terminal's doesn't.
                preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL),
            )

    @property
    def output(self):
        return Path(self._log.name).read_text()

    def until(self, text, times=1):
        deadline = time.monotonic() + 120
        while self.output.count(text) < times:
            is_alive = self.process.poll() is None and time.monotonic() < deadline
            assert is_alive or self.output.count(text) >= times, self.output
            time.sleep(0.02)

    def wait(self, timeout_s=200):
        try:
            return Ended(self.process.wait(timeout_s), self.output)
        except subprocess.TimeoutExpired:
            raise AssertionError(f"It hung:\n{self.output}") from None
        finally:
            self.process.kill()
            self._log.close()


def start(ranks, *arguments, fresh=False, **options):
    return Launch("samestep", "run", "--ranks", ranks, *arguments, fresh=fresh, **options)


def run(ranks, *arguments, **options):
    return start(ranks, *arguments, **options).wait()


def host_flags(nodes, index, port, address="127.0.0.1"):
    return "--nnodes", nodes, "--node-rank", index, "--rdzv-endpoint", f"{address}:{port}"


def on_hosts(count, ranks, *arguments, **options):
    """Launchers on one machine are hosts to each other: they share no memory, and speak TCP."""
    port = free_port()
    hosts = [start(ranks, *host_flags(count, i, port), *arguments, **options) for i in range(count)]
    return [each.wait() for each in hosts]


def torchrun(ranks, *arguments, fresh=False, **options):
    flags = "--nproc-per-node", ranks, "--master-addr", "127.0.0.1", "--master-port", free_port()
    ended = Launch("torch.distributed.run", *flags, *arguments, fresh=fresh, **options).wait()
    assert ended.status == 0, ended.output
    return ended


def script(folder, body, name="train.py"):
    """Its lines are numbered from 6."""
    path = folder / name
    path.write_text(OPENING + textwrap.dedent(body).lstrip("\n"))
    return path


def line_of(path, text):
    [number] = (n for n, line in enumerate(path.read_text().splitlines(), 1) if text in line)
    return f"{path}:{number}"
