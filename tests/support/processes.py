"""Runs a function in real processes, which are forked from a server that has imported torch."""

import atexit
import contextlib
import gc
import multiprocessing
import os
import pickle
import secrets
import signal
import socket
import sys
import tempfile
import time
import traceback
import weakref
from dataclasses import dataclass
from pathlib import Path

import cloudpickle

from samestep.launching.rendezvous import LOOPBACK, OneHost

_CONTEXT = multiprocessing.get_context("forkserver")


def preload(*modules):
    """Before the first job: the server imports these too."""
    always = "torch", "torch._dynamo", "pytest", "hypothesis", "cloudpickle"
    own = "samestep.run", "samestep.nn", "samestep.launching.rendezvous"
    _CONTEXT.set_forkserver_preload([*always, *own, *modules])


preload()

# The reference first; then each process count over each transport.
LAYOUTS = [(1, "alone")] + [(n, t) for n in (2, 3, 4) for t in ("shared", "network")]
FEW_LAYOUTS = [(1, "alone"), (2, "shared"), (3, "shared"), (3, "network")]
# What tells a job's process its place. A launcher that starts from there must not see them.
JOB_VARIABLES = (
    *("RANK", "LOCAL_RANK", "WORLD_SIZE", "LOCAL_WORLD_SIZE", "MASTER_ADDR", "MASTER_PORT"),
    *("TORCHELASTIC_USE_AGENT_STORE", "SAMESTEP_TRANSPORT"),
)


@dataclass
class Outcome:
    """How one process ended. `status` is negative for a signal."""

    status: int
    value: object
    error: str
    output: str


def _child(folder, environment, payload):
    # A search of torch's objects for garbage would copy every page that the fork shares.
    gc.freeze()
    gc.set_threshold(20_000)
    # The server's own. With them, torch would take its operators apart at the exit, one by one.
    weakref.finalize._registry.clear()
    os.environ.update(environment)
    rank = environment["RANK"]
    log = os.open(f"{folder}/{rank}.txt", os.O_WRONLY | os.O_CREAT | os.O_APPEND)
    os.dup2(log, 1)
    os.dup2(log, 2)
    multiprocessing.set_start_method("fork", force=True)
    # A shell's background job inherits an ignored SIGINT, which a terminal's job doesn't.
    signal.signal(signal.SIGINT, signal.default_int_handler)
    value, error, status = None, "", 0
    try:
        function, arguments = cloudpickle.loads(payload)
        value = function(*arguments)
    except SystemExit as stop:
        status = stop.code or 0
    except BaseException as failure:
        error, status, sys.last_value = traceback.format_exc(), 1, failure
        Path(folder, f"{rank}.pickle").write_bytes(pickle.dumps((None, error)))
        sys.excepthook(type(failure), failure, failure.__traceback__)
    Path(folder, f"{rank}.pickle").write_bytes(cloudpickle.dumps((value, error)))
    atexit._run_exitfuncs()
    sys.stdout.flush()
    sys.stderr.flush()
    os._exit(status)


class Job:
    """`function(*arguments)` in `count` processes. It makes its own `Run`, as a script does."""

    def __init__(self, count, function, *arguments, transport="auto", environment=None):
        self._folder = tempfile.TemporaryDirectory()
        self._rendezvous = OneHost(0)
        shared = {
            "WORLD_SIZE": str(count),
            "LOCAL_WORLD_SIZE": str(count),
            "MASTER_ADDR": LOOPBACK,
            "MASTER_PORT": str(self._rendezvous.port),
            "TORCHELASTIC_USE_AGENT_STORE": "True",
            "SAMESTEP_TRANSPORT": transport,
            **(environment or {}),
        }
        payload = cloudpickle.dumps((function, arguments))
        self.processes = [
            _CONTEXT.Process(
                target=_child,
                args=(self._folder.name, {"RANK": str(r), "LOCAL_RANK": str(r), **shared}, payload),
            )
            for r in range(count)
        ]
        for process in self.processes:
            process.start()

    def output(self, rank):
        path = Path(self._folder.name, f"{rank}.txt")
        return path.read_text() if path.exists() else ""

    def wait_until(self, happened):
        deadline = time.monotonic() + 120
        while not happened():
            is_alive = all(process.is_alive() for process in self.processes)
            assert happened() or (is_alive and time.monotonic() < deadline), self.output(0)
            time.sleep(0.0005)

    def send(self, number=signal.SIGKILL, ranks=None):
        for rank, process in enumerate(self.processes):
            if (ranks is None or rank in ranks) and process.is_alive():
                try:
                    os.kill(process.pid, number)
                except ProcessLookupError:
                    continue

    def wait(self, timeout_s=120):
        deadline = time.monotonic() + timeout_s
        for process in self.processes:
            process.join(max(0, deadline - time.monotonic()))
        hung = [rank for rank, process in enumerate(self.processes) if process.is_alive()]
        self.send()
        outputs = [self.output(rank) for rank in range(len(self.processes))]
        assert not hung, f"processes {hung} hung:\n" + "\n".join(outputs)
        outcomes = []
        for rank, process in enumerate(self.processes):
            path = Path(self._folder.name, f"{rank}.pickle")
            data = path.read_bytes() if path.exists() else b""
            value, error = pickle.loads(data) if data else (None, "")
            outcomes.append(Outcome(process.exitcode, value, error, outputs[rank]))
        self._folder.cleanup()
        return outcomes


def free_port():
    """One below those that Linux hands out, which any job could get before the caller binds it."""
    while True:
        port = 20000 + secrets.randbelow(9000)
        with contextlib.suppress(OSError), socket.create_server((LOOPBACK, port)):
            return port


def results(count, function, *arguments, wait_s=120, **options):
    """Each process's return value. All must succeed."""
    outcomes = Job(count, function, *arguments, **options).wait(wait_s)
    assert all(each.status == 0 for each in outcomes), "\n".join(
        f"process {rank}: status {each.status}\n{each.error or each.output}"
        for rank, each in enumerate(outcomes)
    )
    return [each.value for each in outcomes]


def failure(count, function, *arguments, **options):
    """All that the processes printed. All must fail."""
    outcomes = Job(count, function, *arguments, **options).wait()
    assert all(each.status != 0 for each in outcomes), outcomes
    return "\n".join(each.output for each in outcomes)


def same_everywhere(function, *arguments, layouts=FEW_LAYOUTS):
    """The one value that every process of every layout returns."""
    found = {
        (count, transport, rank): value
        for count, transport in layouts
        for rank, value in enumerate(results(count, function, *arguments, transport=transport))
    }
    first = next(iter(found.values()))
    assert all(value == first for value in found.values()), found
    return first
