"""Fresh processes without the wait for imports, which work only when it is their turn.

Each list of imports has a fork server of its own. A contestant's processes therefore hold the
modules that its script would import, and none of another contestant's.
"""

import atexit
import contextlib
import functools
import importlib
import multiprocessing
import os
import signal
import sys
import traceback
from multiprocessing.connection import wait

from samestep.launching.rendezvous import LOOPBACK, OneHost

_TURN_LIMIT_S = 300
_EXIT_LIMIT_S = 10


def _work(connection, environment, function, arguments):
    signal.signal(signal.SIGCHLD, signal.SIG_DFL)
    multiprocessing.set_start_method("fork", force=True)
    os.environ.update(environment)

    def pause(value=None):
        connection.send((value, None))
        if not connection.recv():
            raise SystemExit(0)

    try:
        pause(function(pause, *arguments))
    except (SystemExit, EOFError):
        atexit._run_exitfuncs()
    except Exception:
        connection.send((None, traceback.format_exc()))
    finally:
        sys.stdout.flush()
        os._exit(0)


def _serve(requests, imports):
    # The usual check for a GPU starts CUDA, which doesn't survive a fork.
    os.environ["PYTORCH_NVML_BASED_CUDA_CHECK"] = "1"
    # Every optimizer imports torch._dynamo when it is made.
    for name in ("torch._dynamo", *imports):
        importlib.import_module(name)
    signal.signal(signal.SIGCHLD, signal.SIG_IGN)
    with contextlib.suppress(EOFError):
        while True:
            connection, *job = requests.recv()
            if (pid := os.fork()) == 0:
                requests.close()
                _work(connection, *job)
            connection.close()
            requests.send(pid)
    os._exit(0)


@functools.cache
def _server(imports):
    ours, theirs = multiprocessing.Pipe()
    multiprocessing.get_context("spawn").Process(target=_serve, args=(theirs, imports)).start()
    theirs.close()
    # Python waits for the server at exit, and the server ends when this pipe does.
    atexit.register(ours.close)
    return ours


class Team:
    """`function(pause, *arguments)` in `count` processes, with the variables that torchrun sets.

    Each runs until it calls `pause(value)` or returns. `values` then holds what each gave.
    """

    def __init__(self, count, imports, function, *arguments):
        self._rendezvous = OneHost(0)
        self._pids = {}
        common = {
            "WORLD_SIZE": str(count),
            "LOCAL_WORLD_SIZE": str(count),
            "GROUP_RANK": "0",
            "MASTER_ADDR": LOOPBACK,
            "MASTER_PORT": str(self._rendezvous.port),
            "GLOO_SOCKET_IFNAME": self._rendezvous.interface,
            "OMP_NUM_THREADS": "1",
            "TORCHELASTIC_RUN_ID": self._rendezvous.get_run_id(),
            "TORCHELASTIC_USE_AGENT_STORE": "True",
        }
        server = _server(imports)
        for rank in range(count):
            ours, theirs = multiprocessing.Pipe()
            environment = {"RANK": str(rank), "LOCAL_RANK": str(rank), **common}
            server.send((theirs, environment, function, arguments))
            self._pids[ours] = server.recv()
            theirs.close()
        self._collect()

    def turn(self):
        """Lets the processes run to their next pause, and returns their values."""
        for connection in self._pids:
            connection.send(True)
        self._collect()
        return self.values

    def _collect(self):
        found = {}
        while waiting := [each for each in self._pids if each not in found]:
            ready = wait(waiting, _TURN_LIMIT_S)
            try:
                value, error = ready[0].recv() if ready else (None, "it hung")
            except (EOFError, ConnectionError):
                value, error = None, "it ended early"
            if error:
                self._end(0)
                raise SystemExit(f"A benchmark process failed: {error}")
            found[ready[0]] = value
        self.values = [found[each] for each in self._pids]

    def _end(self, limit_s):
        for connection, pid in self._pids.items():
            if not connection.poll(limit_s):
                with contextlib.suppress(ProcessLookupError):
                    os.kill(pid, signal.SIGKILL)
            connection.close()
        self._pids = {}

    def __enter__(self):
        return self

    def __exit__(self, *_):
        for connection in self._pids:
            with contextlib.suppress(ConnectionError):
                connection.send(False)
        self._end(_EXIT_LIMIT_S)
