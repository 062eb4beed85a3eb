"""Collectives on the run's device, which run beside the computation.

NCCL ignores tags, so every process must issue its calls in one order. All calls therefore pass
through one queue, as *jobs*. Submitting a job never blocks: on NCCL it runs at once on a stream of
its own, where a wait only orders kernels, and on gloo it runs on a thread.
"""

import queue
import threading
from collections.abc import Callable, Sequence
from contextlib import nullcontext, suppress
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist

from samestep.comm.group import Groups, lost
from samestep.errors import PeerError

# The backends whose `wait` doesn't block the host.
STREAM_ORDERED = {"nccl"}
_LOOK_EVERY = timedelta(seconds=0.2)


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
        self._jobs: queue.SimpleQueue[Callable[[], Any] | None] = queue.SimpleQueue()
        self._thread = threading.Thread(target=self._serve, name="samestep transfers", daemon=True)
        self._thread.start()

    def connect(self, parties: Sequence[Sequence[int]]) -> None:
        """Every process calls this with the same lists of ranks, between which jobs will run."""
        for members in parties:
            self._groups.add(members, self.backend)
        for members in parties:
            if dist.get_rank() in members and self.backend != "gloo":
                # NCCL connects in its first call, and blocks until all members have made that.
                ones = [1] * len(members)
                data = torch.zeros(2, len(ones), dtype=torch.uint8, device=self._device)
                self.run(lambda: self.all_to_all(members, data[0], data[1], ones, ones))  # noqa: B023

    def submit(self, job: Callable[[], None], here_if_idle: bool = False) -> None:
        """`job` sees all that the caller has computed so far."""
        ready = self._module and self._module.current_stream(self._device).record_event()

        def guarded() -> None:
            try:
                if self.error is None:
                    with self._module.stream(self._stream) if self._module else nullcontext():
                        if self._stream is not None:
                            self._stream.wait_event(ready)
                        job()
            except Exception as error:
                self.error = error  # for `join`, since the caller may be inside autograd
            finally:
                self.done += 1

        self.issued += 1
        if self.backend in STREAM_ORDERED or (here_if_idle and self.issued == self.done + 1):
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
        while job := self._jobs.get():
            job()
            del job

    # The collectives, for use inside a job.

    def all_to_all(
        self,
        members: Sequence[int],
        output: torch.Tensor,
        source: torch.Tensor,
        receives: list[int],
        sends: list[int],
    ) -> None:
        """The sizes count elements, and go by member."""
        sizes = [[count * source.itemsize for count in counts] for counts in (receives, sends)]
        arguments = output.view(torch.uint8), source.view(torch.uint8)
        self._call(dist.all_to_all_single, members, arguments, *sizes)

    def broadcast(self, tensor: torch.Tensor) -> None:
        """Process 0's values replace the others'."""
        self._call(dist.broadcast, self._groups.everyone, [tensor.view(torch.uint8)], 0)

    def all_reduce(self, tensor: torch.Tensor) -> None:
        """The backend's own sum, whose order depends on the process count."""
        self._call(dist.all_reduce, self._groups.everyone, [tensor])

    def _call(
        self, collective: Any, members: Sequence[int], tensors: Sequence[torch.Tensor], *more: Any
    ) -> None:
        # Processes that share a GPU can't use NCCL, so their bytes pass through the host.
        staged = [each.cpu() for each in tensors] if self.backend == "gloo" else tensors
        try:
            work = collective(*staged, *more, group=self._groups[members], async_op=True)
            self._wait(work)
        except RuntimeError as error:
            raise lost(None, error) from error
        if staged[0] is not tensors[0]:
            tensors[0].copy_(staged[0])

    def _wait(self, work: Any) -> None:
        try:
            while self.backend not in STREAM_ORDERED and not work.is_completed():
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

    def close(self) -> None:
        """It waits for no other process."""
        self._closed = True
        self._jobs.put(None)
        self._thread.join(5 * _LOOK_EVERY.total_seconds())
