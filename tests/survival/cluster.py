"""Real launchers that run outliving.py's programs, on one host or in network namespaces."""

import contextlib
import os
import signal
import time
from pathlib import Path

import launches
import namespaces
from processes import free_port

SCRIPT = """\
import inspect, os, sys, time
from pathlib import Path
sys.path.append({here!r})
import outliving

kind, folder, host = sys.argv[1], Path(sys.argv[2]), sys.argv[3]


def after_step(run):
    # Not with Path.write_text, or these would be files of the script's, and each process's own.
    (folder / "steps" / f"{{host}}-{{os.getpid()}}-{{run.steps}}").mkdir(exist_ok=True)
    time.sleep({pause_s} if (folder / "slow").exists() else 0)


# This interpreter is a fork, under the frames of its launcher.
outer = [name for each in inspect.stack(0)[1:] for name in each.frame.f_locals]
options = {{"epochs": {epochs}, "timeout_s": {timeout_s}, "ignored": ["host", *outer]}}
outliving.train(kind, folder / "run", after_step=after_step, **options)
"""


def _children(pid):
    found = []
    for path in Path(f"/proc/{pid}/task").glob("*/children"):
        with contextlib.suppress(OSError):
            found += map(int, path.read_text().split())
    return found


def _family(pid):
    return [pid, *(each for child in _children(pid) for each in _family(child))]


def _send(pids, number):
    for pid in pids:
        with contextlib.suppress(ProcessLookupError):
            os.kill(pid, number)


class Cluster(contextlib.ExitStack):
    """Host i has `counts[i]` processes. Steps are slow until `finish`."""

    def __init__(self, folder, kind, counts, epochs, least=1, timeout_s=2.0, pause_s=0.02):
        super().__init__()
        self.folder, self._kind, self._counts, self._least = Path(folder), kind, counts, least
        (self.folder / "steps").mkdir(parents=True)
        (self.folder / "slow").touch()
        values = {"epochs": epochs, "timeout_s": timeout_s, "pause_s": pause_s}
        (self.folder / "train.py").write_text(
            SCRIPT.format(here=str(Path(__file__).parent), **values)
        )
        many = len(counts) > 1
        self._names = self.enter_context(namespaces.hosts(len(counts))) if many else [None]
        self._port, self.launchers, self.ended, self._frozen = free_port(), {}, [], {}
        self.callback(self._end_all)
        for host in range(len(counts)):
            self.start(host)

    def start(self, host):
        flags = ["-n", self._counts[host], "--min-processes", self._least, "--max-restarts", 9]
        if len(self._counts) > 1:
            nodes, first = f"1:{len(self._counts)}", namespaces.address(0)
            flags += launches.host_flags(nodes, host, self._port, first)
            flags += ["--rdzv-conf", "last_call_timeout=2,join_timeout=40"]
        arguments = self.folder / "train.py", self._kind, self.folder, host
        self.launchers[host] = launches.Launch(
            "samestep", "run", *flags, *arguments, namespace=self._names[host], fresh=False
        )

    @property
    def output(self):
        outputs = [*self.ended, *((host, each.output) for host, each in self.launchers.items())]
        return "".join(f"--- host {host}\n{text}" for host, text in outputs)

    def _marks(self):
        return [tuple(map(int, name.split("-"))) for name in os.listdir(self.folder / "steps")]

    @property
    def steps(self):
        return max((step for _, _, step in self._marks()), default=0)

    def processes(self):
        """The hosts, by the ids of the processes that have made one of the last two steps."""
        marks, last = self._marks(), self.steps
        ours = {e for each in self.launchers.values() for e in _children(each.process.pid)}
        found = {pid: host for host, pid, step in marks if step >= last - 1 and pid in ours}
        return dict(sorted(found.items(), key=lambda item: item[::-1]))

    def until(self, happened, limit_s=60):
        deadline = time.monotonic() + limit_s
        while not happened():
            is_running = any(each.process.poll() is None for each in self.launchers.values())
            assert happened() or (is_running and time.monotonic() < deadline), self.output
            time.sleep(0.002)

    def until_step(self, step):
        self.until(lambda: self.steps >= step)

    # Mishaps, and their ends.

    def kill_host(self, host):
        launcher = self.launchers.pop(host)
        _send(family := _family(launcher.process.pid), signal.SIGSTOP)
        _send(family, signal.SIGKILL)
        self.ended.append((host, launcher.wait().output))

    def freeze_host(self, host):
        self._frozen[host] = _family(self.launchers[host].process.pid)
        _send(self._frozen[host], signal.SIGSTOP)

    def wake_host(self, host):
        _send(self._frozen.pop(host), signal.SIGCONT)

    def cut_host(self, host):
        namespaces.unplug(self._names[host])

    def plug_host(self, host):
        namespaces.plug(self._names[host])

    def finish(self, of_all=True):
        """The statuses of the launchers: of all, or of the first that end. One may be cut off."""
        (self.folder / "slow").unlink()
        waited, enough = [each.process for each in self.launchers.values()], all if of_all else any
        self.until(lambda: enough(each.poll() is not None for each in waited))
        return [each.poll() for each in waited if each.poll() is not None]

    def _end_all(self):
        for host in list(self.launchers):
            if self.launchers[host].process.poll() is None:
                self.kill_host(host)
