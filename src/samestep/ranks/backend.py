"""What a rank's groups share: the thread for their calls, and the way in which it waits."""

import hashlib
import inspect
import json
import math
import os
import threading
import time
import traceback
from collections.abc import Callable, Sequence
from functools import cached_property
from types import FrameType
from typing import Any

import torch
import torch.distributed as dist

from samestep.base import compat, sites
from samestep.base.errors import SamestepError
from samestep.base.partition import runs
from samestep.comm.clock import RunningClock
from samestep.comm.post import Post
from samestep.ranks.arithmetic import SumHash
from samestep.ranks.calls import Carrier, Channel, RankCall, Steps, timed_out
from samestep.ranks.job import Job
from samestep.ranks.operands import Operands
from samestep.ranks.seat import Seat
from samestep.watchdog import activity

Program = Callable[[RankCall, Operands], Steps[None]]


class Backend:
    def __init__(self, job: Job, seat: Seat) -> None:
        self.rank, self.size, self.pid = seat.rank, job.ranks, os.getpid()
        self._job, self._seat, self._turn = job, seat, seat.turn
        self.tally = SumHash(seat.cells.tally)
        self.post = Post(seat.rank, seat.addresses, seat.listeners, seat.arena)
        self._hosts = [host for host in seat.addresses.hosts for _ in host]
        # Ranks that take turns keep each other waiting so many times as long.
        self.slowdown = math.ceil(max(map(len, self._hosts)) / job.at_once)
        # By thread of the script, the call that it waits for.
        self._awaited: dict[int, RankCall] = {}
        self._has_raised = False

    @cached_property
    def carrier(self) -> Carrier:
        return Carrier(self.post)

    def status(self) -> dict[str, Any]:
        """For the watchdog, on a thread of its own."""
        frames, carrier = activity.stacks(), vars(self).get("carrier")
        # A signal's handler may run above the wait, and take its time.
        awaited = [
            call
            for thread, call in self._awaited.copy().items()
            if thread in frames and frames[thread].f_code is Backend._block.__code__
        ]
        running = carrier.running.copy().values() if carrier else ()
        main = frames.get(threading.main_thread().ident or 0)
        return {
            "site": awaited[0].site if awaited else main and _described(main),
            "waiting": bool(awaited),
            "call": awaited[0].name if awaited else None,
            "stalled": bool(awaited and carrier and carrier.is_stalled),
            "progress": [self._seat.cells.calls[0], self.post.moved_bytes],
            "needs": [[c.awaited_rank, c.name, c.site] for c in running if c.is_needed],
            "queued": bool(self._turn and self._turn.is_queued),
            "threads": sum(not each.name.startswith("samestep") for each in threading.enumerate())
            > 1,
            "broken": self.post.failures(),
        }

    def channel(self, name: object, members: Sequence[int]) -> Channel:
        """Every member gets the same key for the same `name`."""
        text = json.dumps([name, list(members)]).encode()
        key = int.from_bytes(hashlib.blake2b(text, digest_size=8).digest(), "little")
        hosts = runs(self._hosts[each] for each in members)
        return Channel(key, members, members.index(self.rank), hosts)

    def make(
        self, channel: Channel, signature: str, tensors: Sequence[torch.Tensor], program: Program
    ) -> RankCall:
        """The call keeps `tensors` alive."""
        if os.getpid() != self.pid:
            raise SamestepError(
                f"{signature} was called in a child of rank {self.rank}, such as a loader's "
                "worker. Only the rank itself can use its process group."
            )
        calls, gate = self._seat.cells.calls, self._seat.cells.gate
        while 0 < gate[0] <= calls[0] + 1:  # a signal is about to come
            time.sleep(0.005)
        if self._job.pins_kernels:
            # It picks kernels by timing them, and scripts switch it on wherever they like.
            compat.switch_off_cudnn_benchmark()
        operands = Operands(tensors, keeps_checksum=bool(self._job.trace))
        is_pickle = bool(self._job.trace) and _is_for_objects()

        def steps(call: RankCall) -> Steps[None]:
            began = time.monotonic()
            yield from program(call, operands)
            operands.write_back()
            if operands.checksum:
                self._trace(call, began, is_pickle, operands.checksum.hexdigest())

        return RankCall(channel, signature, _site(), steps)

    def submit(self, call: RankCall, choices: Sequence[Channel] = ()) -> None:
        self.carrier.submit(call, choices)
        self._seat.cells.calls[0] += 1

    def _trace(self, call: RankCall, began: float, is_pickle: bool, checksum: str) -> None:
        row = {"channel": call.channel.key, "number": call.number, "began": began}
        more = {"name": call.name, "site": call.site, "is_pickle": is_pickle, "checksum": checksum}
        with open(os.path.join(self._job.trace, f"rank-{self.rank}.jsonl"), "a") as file:
            file.write(json.dumps(row | more) + "\n")

    def wait(self, call: RankCall, limit_s: float | None = None) -> None:
        is_the_script = _is_the_script()
        turn = self._turn if is_the_script else None
        if not call.is_done:
            call.is_needed = True
            if turn:
                turn.give()
            self._block(call, limit_s and limit_s * self.slowdown, is_the_script)
        if call.error:
            self._has_raised = True
            raise call.error
        if turn:
            turn.take()

    def _block(self, call: RankCall, limit_s: float | None, is_the_script: bool) -> None:
        clock = RunningClock()
        # A signal that another thread has received is handled only between two waits.
        while not call.is_done:
            if is_the_script:
                self._awaited[threading.get_ident()] = call
            if call.finished.acquire(timeout=min(limit_s or 0.2, 0.2)):
                call.finished.release()
            elif limit_s and clock.now() > limit_s:
                raise timed_out(call, limit_s)

    def poll(self, call: RankCall) -> bool:
        """To ask again and again is a way of waiting."""
        if not (is_done := call.is_done) and self._turn and _is_the_script():
            self._turn.give()
        return is_done

    def close(self, has_failed: bool) -> Exception | None:
        """Finishes the calls that nobody has waited for. Gives an error that nobody has seen."""
        if not (carrier := vars(self).get("carrier")):
            return None
        while not has_failed and (call := carrier.any_needed()):
            self._block(call, None, is_the_script=True)
        carrier.close()
        is_unseen = carrier.failed and not (has_failed or self._has_raised)
        return carrier.failed[0].error if is_unseen else None


def _is_the_script() -> bool:
    """Autograd's threads for devices stand in for the main one, which waits for them."""
    return threading.current_thread() is threading.main_thread() or compat.in_backward()


def _site() -> str:
    frame = inspect.currentframe()
    if compat.in_backward() and threading.current_thread() is not threading.main_thread():
        frame = activity.stacks().get(threading.main_thread().ident or 0)
    return _described(frame)


def _described(frame: FrameType | None) -> str:
    return sites.describe_stack(traceback.walk_stack(frame))


def _is_for_objects() -> bool:
    """Pickles differ for harmless reasons, such as a time or a tensor's address."""
    frame: Any = inspect.currentframe()
    while frame := frame.f_back:
        if "_object" in frame.f_code.co_name and frame.f_globals is vars(dist.distributed_c10d):
            return True
    return False
