"""Runs N copies of a Python command under torchelastic's agent."""

import contextlib
import json
import logging
import os
import signal
import sys
import tempfile
import time
from collections.abc import Sequence
from functools import partial
from pathlib import Path
from typing import Any, cast

import torch
from torch.distributed.elastic.agent.server.api import RunResult, WorkerSpec, WorkerState
from torch.distributed.elastic.agent.server.local_elastic_agent import LocalElasticAgent
from torch.distributed.elastic.multiprocessing import DefaultLogsSpecs, SignalException

from samestep.base import statuses
from samestep.base.errors import SamestepError, notice
from samestep.comm.clock import RunningClock
from samestep.comm.devices import usable_cores
from samestep.comm.placement import TAKEN, signal_at_parents_death
from samestep.launching.rendezvous import FinishedElsewhere, Rendezvous, SilenceError
from samestep.watchdog.daemon import EXIT_S
from samestep.watchdog.detector import signal_name

_FORWARDED = (signal.SIGINT, signal.SIGTERM, signal.SIGUSR1)
# How long the others get to end by themselves after one process has.
_GRACE_S = 2.0
_GRACE_AFTER_STOP_S = 30.0
# After the watchdog's report, exit handlers get this much more, which outlasts the daemon's limit.
_GRACE_WHILE_ENDING_S = EXIT_S + 5.0
# How long the watchdog gets to report a killed process, if it had come as far as having one.
_REPORT_S = 0.6
_ASK_EVERY_S = 0.5
# The first host counts as lost after so long a silence, if the run is ending anyway.
_LOST_AFTER_S = 3.0
# How long the launchers wait for each other, to deal out the ranks and to leave together.
_RANKS_S, _EXIT_BARRIER_S = 60.0, 30.0


class _Agent(LocalElasticAgent):
    """Passes signals on and waits, where torchelastic would kill a run in the middle of a save."""

    signals_seen = 0
    under_nohup = False
    # How long the processes get to save and stop, for another host's sake.
    regroup_s = _GRACE_AFTER_STOP_S
    _clock = RunningClock()
    exits: dict[int, int]
    # A folder with a file for each process that has ended or that the watchdog is ending, and one
    # once a report was given.
    marks: Path

    def _assign_worker_ranks(self, store: Any, rank: int, size: int, spec: WorkerSpec) -> Any:
        assign = partial(super()._assign_worker_ranks, store, rank, size, spec)
        try:
            if rank == 0:  # no host starts a process before this one has dealt out the ranks
                self._hosts.asker.ask(partial(_forget_groups, store.underlying_store), _RANKS_S)
            return self._hosts.asker.ask(assign, _RANKS_S)
        except SilenceError:
            raise SamestepError("A host fell silent while the run was starting.") from None

    def _exit_barrier(self) -> None:
        with contextlib.suppress(SilenceError):
            if not self._hosts.outlives:  # or it would wait for hosts that were lost
                self._hosts.asker.ask(super()._exit_barrier, _EXIT_BARRIER_S + _LOST_AFTER_S)

    @property
    def _hosts(self) -> Rendezvous:
        return cast(Rendezvous, self._worker_group.spec.rdzv_handler)

    @property
    def _first_host_is_lost(self) -> bool:
        return self._hosts.asker.silent_s > _LOST_AFTER_S and not self._hosts.first_host_has_left

    def _start_workers(self, worker_group: Any) -> dict[int, Any]:
        for path in self.marks.glob("[!.]*"):  # those with a dot outlast a restart
            path.unlink()
        os.environ["SAMESTEP_ROUND"] = str(self._hosts.round)
        # A Ctrl-Z that comes while the processes start waits until all are known.
        early: list[int] = []
        signal.signal(signal.SIGTSTP, lambda number, _: early.append(number))
        pids: dict[int, Any] = super()._start_workers(worker_group)
        self.exits, self._deadline, self._is_urgent = {}, float("inf"), False
        # The local ranks that the run has gone on without, and the list that has said so.
        self._lost, self._members = set[int](), ""
        self._regrouping, self._asked_at = False, self._clock.now()
        self._handle_signals(self._forward)
        signal.signal(signal.SIGTSTP, self._pause)
        if early:
            self._pause()
        return pids

    def _handle_signals(self, handler: Any) -> None:
        for number in _FORWARDED:
            signal.signal(number, handler)
        signal.signal(signal.SIGHUP, signal.SIG_IGN if self.under_nohup else handler)

    def _processes(self) -> dict[int, Any]:
        handlers = self._pcontext.subprocess_handlers  # type: ignore[union-attr]
        return {rank: handler.proc for rank, handler in handlers.items()}

    def _pause(self, *_: object) -> None:
        """Ctrl-Z. The processes have sessions of their own, where SIGTSTP would be ignored."""
        running = [each for each in self._processes().values() if each.returncode is None]
        for process in running:
            _signal_group(process, signal.SIGSTOP)
        signal.raise_signal(signal.SIGSTOP)  # it returns at SIGCONT
        for process in running:
            _signal_group(process, signal.SIGCONT)

    def _forward(self, number: int, _: object) -> None:
        self.signals_seen += 1
        self._remaining_restarts = 0
        if number == signal.SIGINT and self.signals_seen > 1:
            self._is_urgent = True
            self._deadline = min(self._deadline, self._clock.now() + _GRACE_S)
        for process in self._processes().values():
            process.send_signal(signal.SIGTERM if number == signal.SIGHUP else number)

    def _monitor_workers(self, worker_group: Any) -> RunResult:
        while len(self.exits) < len(self._processes()) and not self._time_is_up():
            time.sleep(0.01)
            self._note_losses(worker_group)
            self._regroup_if_asked(self._hosts)
            for rank, process in self._processes().items():
                if rank not in self.exits and (status := _peek(process)) is not None:
                    killed = status < 0 and status != -signal.SIGINT
                    self.exits[rank] = (killed and self._verdict_on(process)) or status
                    (self.marks / str(rank)).touch()
                    if self.exits[rank] < 0 and killed and (self.marks / "outlives").exists():
                        continue  # the others go on, or end by themselves
                    if status and status != statuses.GIVEN_UP:
                        grace = _GRACE_AFTER_STOP_S if status == statuses.STOPPED else _GRACE_S
                        self._deadline = min(self._deadline, self._clock.now() + grace)
        self._note_losses(worker_group)
        if self._regrouping and not self.exits and not self.signals_seen:
            notice(
                f"the script hasn't stopped {self.regroup_s:.0f} s after SIGTERM, and is killed."
            )
        for process in self._processes().values():
            if self.status or _peek(process) is None:
                _signal_group(process, signal.SIGKILL)
            process.wait()
        self._handle_signals(signal.default_int_handler)  # until there are processes again
        hosts = self._hosts
        # In an elastic run, a stop that this host didn't ask for means that another is leaving.
        other_left = hosts.is_elastic and self.status == statuses.STOPPED
        none_is_left = all(each < 0 or each == statuses.GIVEN_UP for each in self.exits.values())
        if is_given_up := none_is_left and (self.marks / "given up").exists():
            hosts.note_given_up()
        asked = self._regrouping or other_left or is_given_up or hosts.num_nodes_waiting()
        if self.status == statuses.STOPPED and (self.marks / "regrouping").exists():
            asked = True  # too few processes were left
        if not self.status and self._lost:
            ranks = (each.global_rank for each in worker_group.workers)
            return RunResult(WorkerState.SUCCEEDED, return_values=dict.fromkeys(ranks))
        if self.status and self._first_host_is_lost and not hosts.outlives:
            self._remaining_restarts = 0
            notice("the first host doesn't answer, so the run ends here too.")
        elif self.status and asked and not self.signals_seen:
            self._remaining_restarts += 1  # for another host's sake, so it doesn't count
        elif self.status == statuses.STOPPED:
            self._remaining_restarts = 0
        elif self.status and not self.signals_seen:
            self._explain()
        result: RunResult = super()._monitor_workers(worker_group)
        return result

    def _note_losses(self, worker_group: Any) -> None:
        """After each roll call, the processes leave a list of those that are left."""
        with contextlib.suppress(OSError):
            if (
                self._hosts.outlives
                and (text := (self.marks / "members").read_text()) != self._members
            ):
                self._members, (names, hosts) = text, zip(*json.loads(text), strict=True)
                self._lost = {
                    e.local_rank for e in worker_group.workers if e.global_rank not in names
                }
                for rank in self._lost:  # one may have frozen while no watchdog ran
                    _signal_group(self._processes()[rank], signal.SIGKILL)
                self._hosts.note_survivors(sorted(set(hosts)))

    def _verdict_on(self, process: Any) -> int | None:
        """The status with which the watchdog has told `process` to end, if it has."""
        with contextlib.suppress(OSError, ValueError):
            return int((self.marks / f"ending {process.pid}").read_text())
        return None

    def _time_is_up(self) -> bool:
        if self.signals_seen and self._first_host_is_lost:
            return True  # without process 0 there can be no save to wait for
        if (late_s := self._clock.now() - self._deadline) < 0:
            return False
        is_ending = (self.marks / "reported").exists() or any(self.marks.glob("ending *"))
        return self._is_urgent or not is_ending or late_s > _GRACE_WHILE_ENDING_S

    def _regroup_if_asked(self, hosts: Rendezvous) -> None:
        """When a host joins or restarts, the processes here save and stop, to start again."""
        if self._regrouping or self._clock.now() - self._asked_at < _ASK_EVERY_S:
            return
        self._asked_at = self._clock.now()
        if hosts.num_nodes_waiting() and not (self.marks / "finished").exists():
            self._regrouping = True
            (self.marks / "regrouping").touch()
            self._deadline = min(self._deadline, self._clock.now() + self.regroup_s)
            for process in self._processes().values():
                process.send_signal(signal.SIGTERM)

    def _explain(self) -> None:
        reported, deadline = self.marks / "reported", self._clock.now() + _REPORT_S
        killed = {k: v for k, v in self.exits.items() if v < 0 and k not in self._lost}
        watched = killed and len(self._processes()) > 1
        while watched and not reported.exists() and self._clock.now() < deadline:
            time.sleep(0.02)
        for rank, status in killed.items():
            if not reported.exists():
                name = signal_name(-status)
                hint = ", as happens when memory runs out" if name == "SIGKILL" else ""
                notice(f"process {rank} was killed by {name}{hint}.")
        if self._remaining_restarts > 0:
            notice(
                f"restarting the run; {self._remaining_restarts - 1} restart(s) left after this."
            )

    @property
    def status(self) -> int:
        """The first failure's, as a shell would give it."""
        counted = (status for rank, status in self.exits.items() if rank not in self._lost)
        failures = sorted(filter(None, counted), key=lambda status: status > 0)
        if not failures:
            return 0 if len(self.exits) == len(self._processes()) else statuses.INTERRUPTED
        return failures[0] if failures[0] > 0 else 128 - failures[0]


def _forget_groups(store: Any) -> None:
    """A script that makes its own group, as Accelerate does, would find the last start's ports."""
    for key in store.list_keys() if hasattr(store, "list_keys") else ():
        if key.startswith("default_pg/"):
            store.delete_key(key)


def _signal_group(process: Any, number: int) -> None:
    """Each process leads a group, with its loader workers in it."""
    with contextlib.suppress(ProcessLookupError, PermissionError):
        os.killpg(process.pid, number)


def _peek(process: Any) -> int | None:
    """Like `poll`, but it leaves the status for the watchdog to read."""
    if process.returncode is not None or not hasattr(os, "waitid"):
        return process.poll()  # type: ignore[no-any-return]
    ended = os.waitid(os.P_PID, process.pid, os.WEXITED | os.WNOHANG | os.WNOWAIT)
    if ended is None:
        return None
    return ended.si_status if ended.si_code == os.CLD_EXITED else -ended.si_status


def automatic_count(lanes: int | None) -> int:
    """One process for each GPU, or else for each core, and no more than there are lanes."""
    count = torch.cuda.device_count() or usable_cores()
    return min(count, lanes or count)


def launch(
    arguments: Sequence[str],
    processes: int,
    hosts: Rendezvous,
    max_restarts: int,
    regroup_s: float | None = None,
) -> int:
    """Runs `python ARGUMENTS` in `processes` processes, and returns the run's exit status."""
    logging.getLogger("torch.distributed.elastic").setLevel(logging.CRITICAL)
    for name in logging.root.manager.loggerDict:
        if name.startswith("torch.distributed.elastic"):
            logging.getLogger(name).setLevel(logging.CRITICAL)
    signal_at_parents_death(signal.SIGCONT)  # or a paused job would stay so for ever
    os.environ["SAMESTEP_LAUNCHER"] = str(os.getpid())
    os.environ.pop(TAKEN, None)  # all that its processes are told is theirs
    # Or each process would go through a set of strings in an order of its own.
    if os.environ.get("PYTHONHASHSEED", "") in ("", "random"):
        os.environ["PYTHONHASHSEED"] = "0"
    # For scripts that make their own process group.
    if hosts.interface:
        os.environ.setdefault("GLOO_SOCKET_IFNAME", hosts.interface)
    spec = WorkerSpec(
        role="samestep",
        local_world_size=processes,
        rdzv_handler=hosts,
        entrypoint=sys.executable,
        # torchelastic fills in ${local_rank}, and reads $$ as $.
        args=("-u", *(argument.replace("$", "$$") for argument in arguments)),
        max_restarts=max_restarts,
        monitor_interval=0.001,
    )
    with tempfile.TemporaryDirectory(prefix="samestep-") as folder:
        agent = _Agent(
            spec, logs_specs=DefaultLogsSpecs(log_dir=folder), exit_barrier_timeout=_EXIT_BARRIER_S
        )
        agent.under_nohup = signal.getsignal(signal.SIGHUP) == signal.SIG_IGN
        agent.regroup_s = regroup_s or agent.regroup_s
        agent.marks = Path(tempfile.mkdtemp(dir=folder))
        os.environ["SAMESTEP_ENDED"] = str(agent.marks)
        os.environ["SAMESTEP_REPORTED"] = str(agent.marks / "reported")
        try:
            agent.run()
        except SignalException as error:  # while the processes were being started
            return 128 + int(error.sigval)
        except FinishedElsewhere:
            notice("the other hosts have finished the run.")
            return 0
        if agent.status:
            hosts.give_up()
        else:
            hosts.finish()
        return agent.status
