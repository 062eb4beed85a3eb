"""Collectives on the run's device, which run beside the computation.

NCCL ignores tags, so every process must issue its calls in one order. All calls therefore pass
through one queue, as *jobs*. Submitting a job never blocks: on NCCL it runs at once on a stream of
its own, where a wait only orders kernels, and on gloo it runs on a thread.

A transfer that is queued on a device holds up any wait for that whole device, as in a kernel's
first launch or the allocator's retry. So none is queued while a peer may still need this host in
order to come to it: a job either follows an all-gather, or waits on the thread for the other hosts.
"""

import queue
import threading
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, nullcontext, suppress
from datetime import timedelta
from functools import partial
from itertools import chain
from typing import Any

import torch
import torch.distributed as dist

from samestep.base import compat
from samestep.base.errors import PeerError
from samestep.comm import wire
from samestep.comm.devices import make_current
from samestep.comm.group import WAIT_LIMIT, Groups, lost

# The backends whose `wait` doesn't block the host.
STREAM_ORDERED = {"nccl"}
_LOOK_EVERY, _AT_ONCE = timedelta(seconds=0.2), timedelta(milliseconds=1)

Tensors = list[torch.Tensor]


class Transfers:
    def __init__(self, groups: Groups, device: torch.device, backend: str) -> None:
        self.backend = backend
        # Jobs that were submitted, and jobs that have run.
        self.issued = self.done = 0
        self._groups, self._device = groups, device
        self._module = None if device.type == "cpu" else torch.get_device_module(device)
        self._stream = self._module and self._module.Stream(device)
        self.error: Exception | None = None
        self._closed = False
        self._swapping: Any = None  # the gloo group in which a job waits
        self._jobs: queue.SimpleQueue[Callable[[], Any] | None] = queue.SimpleQueue()
        self._thread = threading.Thread(target=self._serve, name="samestep transfers", daemon=True)
        self._thread.start()

    def connect(self, parties: Sequence[Sequence[int]]) -> None:
        """Every process calls this with the same lists of ranks, between which jobs will run."""
        for members in parties:
            self._groups.add(members, self.backend)
        if self.backend in STREAM_ORDERED:
            self._groups.add(self._groups.everyone, "gloo")
        for members in parties:
            if self._groups.rank in members and self.backend != "gloo":
                # NCCL connects in its first call, and blocks until all members have made that.
                outputs, sources = torch.zeros(2, len(members), 1, device=self._device)
                self.run(partial(self.all_to_all, members, list(outputs), list(sources)))

    def submit(self, job: Callable[[], None], here_if_idle: bool = False) -> None:
        """`job` sees all that the caller has computed so far.

        All processes submit it between the same two all-gathers.
        """
        self._submit(job, here_if_idle or self.backend in STREAM_ORDERED)

    def submit_early(self, job: Callable[[], None]) -> None:
        """Like `submit`, but another process may come to it only after further all-gathers."""

        def when_all_have_come() -> None:
            if self.backend in STREAM_ORDERED:
                self._meet()
            job()

        self._submit(when_all_have_come, here_if_idle=False)

    def _submit(self, job: Callable[[], None], here_if_idle: bool) -> None:
        ready = self._module and self._module.current_stream(self._device).record_event()

        def guarded() -> None:
            try:
                if self.error is None and not self._closed:
                    with self._module.stream(self._stream) if self._module else nullcontext():
                        if self._stream is not None:
                            self._stream.wait_event(ready)
                        job()
            except Exception as error:
                self.error = error  # for `join`, since the caller may be inside autograd
            finally:
                self.done += 1

        self.issued += 1
        if here_if_idle and self.issued == self.done + 1:
            guarded()
        else:
            self._jobs.put(guarded)

    def join(self) -> None:
        """What the caller computes from now on sees the results of all jobs."""
        if self.done < self.issued:
            finished = threading.Lock()
            finished.acquire()
            self._jobs.put(finished.release)
            finished.acquire()
        if self.error:
            raise self.error
        if self._module:
            self._module.current_stream(self._device).wait_stream(self._stream)

    def run(self, job: Callable[[], None]) -> None:
        self.submit(job, here_if_idle=True)
        self.join()

    def _serve(self) -> None:
        make_current(self._device)
        while job := self._jobs.get():
            job()
            del job

    def _meet(self) -> None:
        """A barrier between the hosts, which queues nothing on the device."""
        group = self._groups.get(self._groups.everyone, "gloo")
        try:
            self._wait_on_host(group.allreduce([torch.zeros(1, device="cpu")]))
        except RuntimeError as error:
            raise lost(None, error) from error

    # The collectives, for use inside a job.

    def all_to_all(self, members: Sequence[int], outputs: Tensors, sources: Tensors) -> None:
        """Both lists have a flat tensor for each member. This process's own entries are ignored."""
        me = members.index(self._groups.rank)
        outputs, sources = (
            [(each[:0] if i == me else each).view(torch.uint8) for i, each in enumerate(tensors)]
            for tensors in (outputs, sources)
        )
        with self._call(members, outputs) as (group, staged):
            if self.backend == "gloo":
                self._swap(group, [[e] for e in staged], [[each.cpu()] for each in sources])
            else:
                self._wait(dist.all_to_all(staged, sources, group, async_op=True))

    def all_to_all_lists(self, outputs: list[Tensors], sources: list[Tensors]) -> None:
        """Between all processes, with any number of flat tensors for each.

        On a GPU a call costs more than a copy, so they travel packed. On a CPU it is the reverse.
        """
        everyone, me = self._groups.everyone, self._groups.rank
        outputs, sources = (
            [[] if i == me else each for i, each in enumerate(lists)]
            for lists in (outputs, sources)
        )
        if self._device.type == "cpu" and self.backend == "gloo":
            with self._call(everyone, []) as (group, _):
                self._swap(group, [*map(_as_bytes, outputs)], [*map(_as_bytes, sources)])
            return
        nothing = torch.empty(0, dtype=torch.uint8, device=self._device)
        distinct = {id(each): each for each in sources}  # in a gather all get the same
        packed = {key: torch.cat([nothing, *_as_bytes(each)]) for key, each in distinct.items()}
        sizes = [[tensor.nbytes for tensor in each] for each in outputs]
        arrived = nothing.new_empty(sum(map(sum, sizes)))
        by_rank = list(arrived.split(list(map(sum, sizes))))
        self.all_to_all(everyone, by_rank, [packed[id(each)] for each in sources])
        if targets := _as_bytes([*chain(*outputs)]):
            compat.foreach_copy_(targets, list(arrived.split([*chain(*sizes)])))

    def broadcast(self, tensor: torch.Tensor, source: int = 0) -> None:
        """The `source`'s values replace the others'."""
        with self._call(self._groups.everyone, [tensor.view(torch.uint8)]) as (group, [staged]):
            self._wait(dist.broadcast(staged, source, group, async_op=True))

    def all_reduce(self, tensor: torch.Tensor) -> None:
        """The backend's own sum, whose order depends on the process count."""
        with self._call(self._groups.everyone, [tensor]) as (group, [staged]):
            self._wait(dist.all_reduce(staged, group=group, async_op=True))

    @contextmanager
    def _call(self, members: Sequence[int], outputs: Tensors) -> Iterator[tuple[Any, Tensors]]:
        # Processes that share a GPU can't use NCCL, so their bytes pass through the host.
        staged = [each.cpu() for each in outputs] if self.backend == "gloo" else outputs
        try:
            yield self._groups.get(members, self.backend), staged
        except RuntimeError as error:
            raise lost(None, error) from error
        for output, copy in zip(outputs, staged, strict=True):
            if copy is not output:
                output.copy_(copy)

    def _swap(self, group: Any, outputs: list[Tensors], sources: list[Tensors]) -> None:
        """gloo's all-to-all, with the receives first.

        Its own sends first. The word that a process is ready to receive then queues behind that
        process's data, and a link carries one direction at a time.
        """
        self._swapping = group
        works = [
            call([each], peer, 0)
            for call, lists in ((group.recv, outputs), (group.send, sources))
            for peer, tensors in enumerate(lists)
            for each in tensors
            if len(each)
        ]
        for work in works:
            work.wait(WAIT_LIMIT)
        self._swapping = None

    def _wait(self, work: Any) -> None:
        if self.backend in STREAM_ORDERED:
            work.wait()
        else:
            self._wait_on_host(work)

    def _wait_on_host(self, work: Any) -> None:
        try:
            while not work.is_completed():
                if self._closed:
                    raise PeerError("The run has ended.")
                # A timeout raises too. Any other error is raised again below.
                with suppress(RuntimeError):
                    work.wait(_LOOK_EVERY)
                    return
        except BaseException:
            self._groups.leave_behind(work)
            raise
        work.wait()

    def cut(self, error: Exception) -> None:
        self.error, self._closed = self.error or error, True
        self._groups.cut()

    def close(self) -> None:
        """It waits for no other process."""
        self._closed = True
        self._jobs.put(None)
        for _ in range(5):
            if group := self._swapping:
                # gloo can't cancel a send or a receive, but a timeout closes its connections.
                with suppress(RuntimeError):
                    peer = (group.rank() + 1) % group.size()
                    group.recv([torch.empty(1, device="cpu")], peer, 1).wait(_AT_ONCE)
            self._thread.join(_LOOK_EVERY.total_seconds())
        self._swapping = None


def _as_bytes(tensors: Tensors) -> Tensors:
    return [each.view(torch.uint8) for each in tensors]


# Brings tensors from the device to the host, and waits only when they are read.


class Fetch:
    def __init__(self, lists: Sequence[Sequence[torch.Tensor]], device: torch.device) -> None:
        self._lists = [list(tensors) for tensors in lists]
        there = [each for tensors in lists for each in tensors if not each.is_cpu]
        self._listing, packed = wire.pack(there, device) if there else ("", None)
        if packed is not None:
            self._copy = packed.to("cpu", non_blocking=True)
            self._arrived = torch.get_device_module(device).current_stream(device).record_event()

    def wait(self) -> list[list[torch.Tensor]]:
        if not self._listing:
            return self._lists
        self._arrived.synchronize()
        copies = iter(wire.unpack(self._listing, self._copy))
        return [[each if each.is_cpu else next(copies) for each in some] for some in self._lists]
