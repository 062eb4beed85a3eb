"""A rank's calls, and the thread that carries them out while the script goes on.

The calls on one channel run one after the other, as on an NCCL stream. A group has a channel, and
so has each route for sends. The thread alone touches the letters, so nothing needs a lock, and a
signal handler that raises can't leave a call half made.
"""

import queue
import sys
import threading
import time
from collections import defaultdict, deque
from collections.abc import Callable, Generator, Sequence
from typing import Any, NamedTuple, TypeVar

import numpy as np
import torch

from samestep.base.errors import SamestepError
from samestep.comm.clock import RunningClock
from samestep.comm.post import Bytes, Letter, Post, Receipt

T = TypeVar("T")
# A call's steps yield the position of a member and a step's number, and get that letter's data.
Steps = Generator[tuple[int, int], Bytes, T]

NOTHING = np.empty(0, np.uint8)
# The step of the letter by which a member shows the next one what it has called.
_SHOWN = 2**64 - 1
_TICK_S = 0.5


class Channel(NamedTuple):
    key: int
    # The ranks in the order of the group's, and this rank's position among them.
    members: Sequence[int]
    position: int
    # The runs of positions that are on one host.
    hosts: list[range]


class RankCall:
    def __init__(
        self,
        channel: Channel,
        signature: str,
        site: str,
        program: Callable[["RankCall"], Steps[None]],
    ) -> None:
        """`signature` has all that the members must agree on."""
        self.channel, self.signature, self.program = channel, signature, program
        # The script's own words for it, where they differ from the signature.
        self.name, self.site = signature, site
        self.timeout_s = float("inf")
        # A receive may stay unmatched for as long as nobody waits for it.
        self.is_needed = True
        self.is_done = False
        self.error: Exception | None = None
        self.finished = threading.Lock()
        self.finished.acquire()
        self._callbacks: deque[Callable[[], object]] = deque()
        # The smallest numbers are rounded as on the thread that called.
        self.flushes_denormals = sys.float_info.min / 2 == 0

        # The rest is the thread's.
        self.number, self.note, self.waited_s = 0, b"", 0.0
        self.steps: Steps[None] | None = None
        self.wanted: tuple[int, int] | None = None
        self.post: Post | None = None
        self.receipts: list[Receipt] = []

    def send(self, positions: Sequence[int], step: int, data: Bytes) -> None:
        """Until the call ends, `data` may be written only once its readers have answered."""
        assert self.post
        key, members, _, _ = self.channel
        if ranks := [members[each] for each in positions]:
            self.receipts += self.post.send(ranks, (key, self.number, step), self.note, data)

    def when_done(self, callback: Callable[[], object]) -> None:
        self._callbacks.append(callback)
        if self.is_done:
            self._call_back()

    def finish(self, error: Exception | None) -> None:
        self.error, self.is_done = error, True
        if not error:  # or the call is kept, since letters may still be leaving from its tensors
            del self.program, self.steps
        self._call_back()
        self.finished.release()

    def _call_back(self) -> None:
        while True:
            try:
                callback = self._callbacks.popleft()
            except IndexError:  # the other thread may have taken the last
                return
            callback()

    @property
    def awaited_rank(self) -> int | None:
        return self.channel.members[wanted[0]] if (wanted := self.wanted) else None


class Carrier:
    """The thread. Its public methods are for any other."""

    def __init__(self, post: Post) -> None:
        self._post = post
        self._errands: deque[Callable[[], None]] = deque()
        self._queues: defaultdict[int, deque[RankCall]] = defaultdict(deque)
        self._counts: defaultdict[int, int] = defaultdict(int)
        # By channel and call, then by step.
        self._letters: defaultdict[tuple[int, int], dict[int, Letter]] = defaultdict(dict)
        # The first call of each channel.
        self.running: dict[int, RankCall] = {}
        # Receives from any source, each with the channels that might serve it.
        self.undecided: dict[RankCall, Sequence[Channel]] = {}
        self._failure: Exception | None = None
        # After a failed call a channel's members are out of step, so no later one may succeed.
        self._failures: dict[int, Exception] = {}
        self.failed: list[RankCall] = []
        self._busy_since: float | None = None
        self._is_open, self._flushes_denormals = True, False
        self._thread = threading.Thread(target=self._serve, name="samestep calls", daemon=True)
        self._thread.start()

    def submit(self, call: RankCall, choices: Sequence[Channel] = ()) -> None:
        """With `choices`, it runs on the first of those channels that gets a letter for it."""
        if choices:
            self._ask(lambda: self.undecided.update({call: choices}))
        else:
            self._ask(lambda: self._enqueue(call))

    def fail(self, error: Exception) -> None:
        """Every call raises `error` from now on."""
        self._ask(lambda: self._fail(error))

    @property
    def is_stalled(self) -> bool:
        """It waits for a device to finish a call's input."""
        since = self._busy_since
        return since is not None and time.monotonic() - since > _TICK_S

    def count_on(self, channel: Channel) -> int:
        return self._counts.get(channel.key, 0)

    def any_needed(self) -> RankCall | None:
        """One of those that have been submitted, and that other ranks can't do without."""
        found: queue.SimpleQueue[RankCall | None] = queue.SimpleQueue()
        self._ask(lambda: found.put(next((c for c in self.running.values() if c.is_needed), None)))
        return found.get()

    def close(self) -> None:
        """A thread that is inside torch while Python shuts down would abort the process."""
        self._is_open = False
        self._post.wake()
        self._thread.join(10.0)

    def _ask(self, errand: Callable[[], None]) -> None:
        self._errands.append(errand)
        self._post.wake()

    def _serve(self) -> None:
        clock, ticked_at = RunningClock(), 0.0
        while self._is_open:
            try:
                self._busy_since = None
                letters = self._post.poll(_TICK_S)
                self._busy_since = time.monotonic()
                for letter in letters:
                    self._take(letter)
                while self._errands:
                    self._errands.popleft()()
                for call in list(self.undecided):
                    self._decide(call)
                for call in [each for each in self.running.values() if each.receipts]:
                    self._advance(call)
                if (now := clock.now()) - ticked_at >= _TICK_S:
                    self._tick(now - ticked_at)
                    ticked_at = now
            except Exception as error:  # such as no more descriptors
                self._fail(error)

    def _enqueue(self, call: RankCall) -> None:
        key = call.channel.key
        if error := self._failure or self._failures.get(key):
            call.finish(error)
            return
        call.number = self._counts[key]
        self._counts[key] += 1
        self._queues[key].append(call)
        if key not in self.running:
            self._advance(self._next_on(key))

    def _decide(self, call: RankCall) -> None:
        for channel in self.undecided[call]:
            if self._failure or (channel.key, self._counts[channel.key]) in self._letters:
                del self.undecided[call]
                call.channel = channel
                self._enqueue(call)
                return

    def _next_on(self, key: int) -> RankCall | None:
        if not self._queues[key]:
            del self._queues[key]
            return None
        call = self.running[key] = self._queues[key].popleft()
        return call

    def _take(self, letter: Letter) -> None:
        channel, number, step = letter.key
        self._letters[channel, number][step] = letter
        if (call := self.running.get(channel)) and call.number == number:
            self._advance(call, [letter])

    def _advance(self, call: RankCall | None, fresh: Sequence[Letter] = ()) -> None:
        """Runs `call` as far as its letters allow, and then those behind it."""
        while call:
            try:
                if not self._run(call, fresh):
                    return
            except Exception as error:
                self._fail_channel(call.channel.key, error)
                return
            key = call.channel.key
            for letter in self._letters.pop((key, call.number)).values():
                if letter.release:
                    letter.release()
            del self.running[key]
            call.finish(None)
            call, fresh = self._next_on(key), ()

    def _run(self, call: RankCall, fresh: Sequence[Letter]) -> bool:
        """Returns whether the call is over."""
        letters = self._letters[call.channel.key, call.number]
        if call.flushes_denormals != self._flushes_denormals:
            self._flushes_denormals = call.flushes_denormals
            torch.set_flush_denormal(call.flushes_denormals)
        is_new = call.steps is None
        if call.steps is None:
            rank = call.channel.members[call.channel.position]
            words = call.signature, f"rank {rank}: {call.name}, at {call.site}"
            call.note = "\0".join(words).encode(errors="backslashreplace")
            call.post = self._post
            call.steps, fresh = _shown_to_a_neighbour(call), list(letters.values())
        for letter in fresh:
            _require_same(call, letter)
        while is_new or (call.wanted and call.wanted[1] in letters):
            data: Any = letters[call.wanted[1]].data if call.wanted else None
            try:
                call.wanted, is_new = call.steps.send(data), False
            except StopIteration:
                call.wanted, is_new = None, False
        call.receipts = [each for each in call.receipts if not each.has_left()]
        return not (call.wanted or call.receipts)

    def _tick(self, elapsed_s: float) -> None:
        self._post.trim()
        for call in [*self.running.values(), *self.undecided]:
            call.waited_s += elapsed_s * call.is_needed
            if call.waited_s <= call.timeout_s:
                continue
            if call in self.undecided:
                del self.undecided[call]
                call.finish(timed_out(call, call.timeout_s))
            else:
                self._fail_channel(call.channel.key, timed_out(call, call.timeout_s))

    def _fail(self, error: Exception) -> None:
        self._failure = self._failure or error
        for key in list(self.running):
            self._fail_channel(key, self._failure)

    def _fail_channel(self, key: int, error: Exception) -> None:
        self._failures[key] = error
        for call in (self.running.pop(key), *self._queues.pop(key, ())):
            self.failed.append(call)
            call.finish(error)


def _shown_to_a_neighbour(call: RankCall) -> Steps[None]:
    """No call ends before the member behind has been seen to make the same one.

    So calls that differ are found even where no data passes between them, and a rank that only
    sends can't run far ahead.
    """
    _, members, position, _ = call.channel
    if len(members) > 1:
        call.send([(position + 1) % len(members)], _SHOWN, NOTHING)
    yield from call.program(call)
    if len(members) > 1:
        yield (position - 1) % len(members), _SHOWN


def _require_same(call: RankCall, letter: Letter) -> None:
    if letter.note.partition(b"\0")[0] != call.note.partition(b"\0")[0]:
        both = sorted(each.partition(b"\0")[2].decode() for each in (call.note, letter.note))
        raise SamestepError(
            f"The ranks made different calls:\n  {both[0]}\n  {both[1]}\nThe members of a group "
            "must make the same calls in the same order, on tensors of one shape and dtype. Look "
            "for a call under a condition that differs by rank, or for unequal numbers of batches."
        )


def timed_out(call: RankCall, limit_s: float) -> SamestepError:
    whom = "" if call.awaited_rank is None else f" for rank {call.awaited_rank}"
    return SamestepError(
        f"{call.name}, at {call.site}, has waited {limit_s:g} s{whom}, which is "
        "the script's timeout. If that rank is only slow, pass a longer one."
    )
