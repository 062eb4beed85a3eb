"""A process that outlives others. All that it does with them is an *attempt*.

An attempt changes nothing that lasts until its commit, which is one more all-gather. If a process
is lost before anyone has ended the commit, all drop the attempt and make it again. If anyone has
ended it, all had come to it, and all take it as made.
"""

import os
import threading
import time
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from functools import partial
from typing import Any, NoReturn, Protocol, TypeVar

import torch

from samestep.base import statuses
from samestep.base.errors import NeedsRestart, PeerError, Regrouped, exit_at_once, notice
from samestep.checkpoint.register import Register
from samestep.comm import placement
from samestep.comm.communicator import Attempts
from samestep.comm.connect import Connection, reconnect
from samestep.comm.store import hang_up, own_address
from samestep.lanes.world import as_processes
from samestep.survival.roll_call import STRANDED
from samestep.survival.roster import Decision, Member, Roster
from samestep.watchdog.alone import LoneWatchdog
from samestep.watchdog.client import Watchdog

T = TypeVar("T")

# A peer's sockets close a moment before its watchdog has told of its death.
_WORD_S = 5.0
# Processes that all answer the roll call may yet be unable to reach each other.
_MOST_TRIES = 3
# This process's last rank, once a run has gone on with fewer processes than were started.
_shrunk: list[int] = []


def restart_if_shrunk() -> None:
    """Before a script's next `Run`, which would wait for the processes that are gone."""
    if _shrunk:
        if _shrunk == [0]:
            notice("the script restarts, since its next Run needs the processes that were lost.")
        exit_at_once(statuses.RESTART)


class Loss:
    """What is known of the processes that were lost since the last takeover."""

    def __init__(self, before: list[Member]) -> None:
        self.before, self.left = before, before
        # When it was noticed, and how long the processes had been silent by then.
        self.noticed_at, self.silent_s = time.monotonic(), 0.0
        self.reports: list[str] = []


class Successor(Protocol):
    def take_over(self, loss: Loss) -> str:
        """Every process calls this. It gives a reason if the run has to restart."""

    def report_restart(self, loss: Loss, reason: str) -> None: ...


class Survivor(Attempts):
    """Every process makes one, and its communicator's attempts are then these."""

    def __init__(
        self,
        connection: Connection,
        watchdog: Watchdog,
        register_for: Callable[[str], Register],
        successor: Successor,
        timeout_s: float,
    ) -> None:
        self._first, self._comm, self._successor = connection, connection.comm, successor
        self._timeout_s, self.watchdog, self._size = timeout_s, watchdog, connection.comm.size
        # The newest connection. The run's own communicator gets its links at the takeover.
        self._newest, self._is_pending = connection, False
        self.commits, self._is_open = 0, False
        # The loss that is being dealt with, and the last one that has been.
        self._loss: Loss | None = None
        self._store: tuple[str, int] | None = None
        self._past_loss: Loss | None = None
        self._is_taking_over, self._thread = False, threading.get_ident()
        address = connection.address or own_address(placement.detect().address) or "127.0.0.1"
        self._roster = Roster(self._comm, address, register_for, timeout_s, self._cut, self._leave)
        self._lone = ExitStack()
        self._listen()
        self._comm.attempts = self
        placement.mark("outlives")

    # Attempts.

    @contextmanager
    def attempt(self) -> Iterator[None]:
        if self._is_open:
            yield
            self.agree()
            return
        self._take_over_if_due()
        self._is_open = True
        try:
            yield
            self.commit()
        except NeedsRestart:
            self._loss = self._loss or self._past_loss
            self._regroup(is_stranded=True)
        except Exception as error:
            if not self.is_loss(error):
                raise
        else:
            return
        finally:
            self._is_open = False
        raise Regrouped

    def repeat(self, work: Callable[[], T], undo: Callable[[], None] | None = None) -> T:
        while True:
            try:
                with self.attempt():
                    return work()
            except (Regrouped, Exception) as error:
                if undo and (isinstance(error, Regrouped) or self.is_loss(error)):
                    undo()
                if not isinstance(error, Regrouped):
                    raise

    def agree(self) -> None:
        comm = self._comm
        try:
            if comm.device.type != "cpu":  # until then a transfer may still fail
                torch.get_device_module(comm.device).current_stream(comm.device).synchronize()
            comm.all_gather("a commit")
        except Exception as error:
            if self._is_pending or not self.is_loss(error) or not self._regroup():
                raise
        else:
            self.commits += 1

    def commit(self) -> None:
        if self._is_open:
            self.agree()
            self._is_open = False

    def is_loss(self, error: BaseException) -> bool:
        return self._is_open and self._knows_of_a_loss(isinstance(error, PeerError))

    def note_failure(self, error: Exception) -> None:
        is_script = threading.get_ident() == self._thread
        if is_script and not (self._is_open or self._is_taking_over):
            self.restart_if_lost(error)

    def _knows_of_a_loss(self, waits: bool) -> bool:
        """A peer may also have left for an error of its own, which ends the run."""
        deadline = time.monotonic() + _WORD_S * waits
        while not (self._is_pending or self._roster.alarm.wait(0.01 * waits)):
            if self.watchdog.has_ended or time.monotonic() >= deadline:
                return False
        return True

    # A loss.

    def _listen(self) -> None:
        self.watchdog.on_loss = partial(self._hear, self._roster.generation)
        self.watchdog.on_error = self.restart_if_lost

    def _hear(self, generation: int, news: dict[str, Any]) -> None:
        """On the watchdog's thread."""
        if generation == self._roster.generation:
            loss = self._note_loss()
            loss.reports.append(news["report"])
            loss.silent_s = max(loss.silent_s, news["silent_s"])
        self._roster.suspect(generation, news["dead"], news["silent"])

    def _note_loss(self) -> Loss:
        self._loss = self._loss or Loss(self._roster.members)
        return self._loss

    def _cut(self) -> None:
        self._note_loss()
        if self._store:
            hang_up(*self._store)
        if links := self._newest.comm.links:
            links.cut()

    def _leave(self, why: str) -> NoReturn:
        notice(f"process {self._roster.me.name} ends, since {why}.")
        placement.mark("given up")
        exit_at_once(statuses.GIVEN_UP)

    @as_processes()
    def _regroup(self, is_stranded: bool = False) -> bool:
        """Connects those who are left. It says whether another has ended the open commit."""
        commits, loss, tries = self.commits, self._note_loss(), Counter[int]()
        while True:
            self._cut()
            decision = self._roster.answer(STRANDED if is_stranded else self.commits)
            loss.left = members = decision.members
            placement.mark("members", [(each.name, each.node) for each in members])
            self.watchdog.leave()
            if decision.commits == STRANDED:
                self._restart("the loss fell in a call that can't be made again")
            self.commits, self._is_pending = decision.commits, True
            self._newest.close(PeerError())
            tries[len(members)] += 1
            if tries[len(members)] > _MOST_TRIES:
                self._restart("those who are left can't connect to each other")
            with suppress(RuntimeError, OSError, ValueError):  # one more has been lost
                self._connect(decision)
                return self.commits > commits

    def _connect(self, decision: Decision) -> None:
        """No watchdog runs meanwhile, so a roll call follows if it takes too long."""
        roster, members = self._roster, decision.members
        self._store = members[0].address, decision.port
        limit = threading.Timer(self._timeout_s, roster.suspect, (roster.generation, (), ()))
        limit.daemon = True
        limit.start()
        try:
            place = members.index(roster.me), len(members), self._store, decision.listener
            self._newest = reconnect(self._first, *place, self._timeout_s)
            self._watch(self._newest)
        finally:
            limit.cancel()

    def _watch(self, new: Connection) -> None:
        if new.comm.size > 1:
            names = [each.name for each in self._roster.members]
            self.watchdog = self.watchdog.successor(new.comm, self._roster.me.address, names)
            self._listen()
        else:
            self._lone.callback(LoneWatchdog(self._comm, self._timeout_s).close)
        assert new.groups
        new.groups.wait_without_limit()

    def _take_over_if_due(self) -> None:
        while self._is_pending or self._roster.alarm.is_set():
            if self._roster.alarm.is_set():
                self._regroup()
            self._comm.adopt(self._newest.comm.transport, self._newest.comm.links)
            self._newest = self._newest._replace(comm=self._comm)
            self.watchdog.follow(self._comm)
            # Or after the main process's loss, none would pass a script's test for rank 0.
            os.environ.update(RANK=str(self._comm.rank), WORLD_SIZE=str(self._comm.size))
            self._is_pending, loss = False, self._note_loss()
            self._is_taking_over = True
            try:
                reason = self._successor.take_over(loss)
            except Exception as error:
                if not self._knows_of_a_loss(isinstance(error, PeerError)):
                    raise
                continue
            finally:
                self._is_taking_over = False
            if reason:
                self._restart(reason)
            self._loss, self._past_loss = None, loss
            _shrunk[:] = [self._comm.rank] if self._comm.size < self._size else []

    def restart_if_lost(self, error: BaseException | None) -> None:
        """The script is about to end with `error`, which may only be the sign of a loss."""
        if isinstance(error, Exception) and self._knows_of_a_loss(_is_from_a_peer(error)):
            self._regroup(is_stranded=True)

    def _restart(self, reason: str) -> NoReturn:
        """As after a kill, since no clean-up of the script's may write beside the next start."""
        loss = self._note_loss()
        if loss.left[0] == self._roster.me:
            self._successor.report_restart(loss, reason)
        self.watchdog.leave()
        exit_at_once(statuses.RESTART)

    def close(self, error: BaseException | None) -> None:
        self._comm.attempts = Attempts()
        placement.unmark("outlives")  # from now on the launcher mustn't wait for a takeover
        self.watchdog.on_loss = self.watchdog.on_error = None
        self._roster.close()
        self._lone.close()
        self.watchdog.close(error)
        self._newest.close(error)


def _is_from_a_peer(error: Exception) -> bool:
    """Of samestep's collectives, or of the script's own."""
    return isinstance(error, PeerError | torch.distributed.DistError) or "gloo" in str(error)
