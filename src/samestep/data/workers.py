"""Reads batches ahead in DataLoader's worker processes."""

import multiprocessing
import os
import signal
import sys
import threading
import weakref
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import torch
from torch.utils.data import DataLoader, Dataset

from samestep.comm.placement import signal_at_parents_death
from samestep.data.reachable import signature
from samestep.data.reader import Read, Reader, ReadOrder


class _Jobs(Dataset[Any]):
    """A dataset whose indices are jobs. It also stands in for the user's, in `get_worker_info`."""

    def __init__(self, reader: Reader, worker_init_fn: Callable[[int], None] | None) -> None:
        self._reader = reader
        self._worker_init_fn = worker_init_fn

    def __getitem__(self, job: Any) -> Read:
        return self._reader.parts(job)

    def start_worker(self, worker: int) -> None:
        follow_parent()
        object.__setattr__(torch.utils.data.get_worker_info(), "dataset", self._reader.dataset)
        if self._worker_init_fn:
            self._worker_init_fn(worker)


def follow_parent() -> None:
    """Makes a worker end with its parent, and not before.

    Launchers signal whole process groups, and a worker that died of that would crash the run
    while it saves.
    """
    if not hasattr(signal, "sigtimedwait"):
        return
    signal_at_parents_death(signal.SIGCONT)  # a job may be killed while it is paused
    # Under a fork server, the process that reads the batches isn't the system's parent.
    parent, reader = os.getppid(), multiprocessing.parent_process()
    assert reader
    signals = {signal.SIGTERM, signal.SIGINT, signal.SIGUSR1}
    signal.pthread_sigmask(signal.SIG_BLOCK, signals)

    def watch() -> None:
        while os.getppid() == parent and reader.is_alive():
            received = signal.sigtimedwait(signals, 0.25)
            if received and received.si_pid == reader.pid and received.si_signo == signal.SIGTERM:
                break
        os._exit(0)

    threading.Thread(target=watch, daemon=True).start()


def with_context(options: dict[str, Any]) -> dict[str, Any]:
    """Workers are forked on Linux, as they were before Python 3.14 made a fork server the default.

    That one runs the script again in each worker, unless it has a `__main__` guard.
    """
    method = multiprocessing.get_start_method(allow_none=True)
    is_default = sys.version_info >= (3, 14) and method in (None, "forkserver")
    if is_default and sys.platform == "linux" and not options.get("multiprocessing_context"):
        return {**options, "multiprocessing_context": "fork"}
    return options


class _Feed:
    """A sampler whose content is set for each pass."""

    jobs: Iterable[ReadOrder] = ()

    def __iter__(self) -> Iterator[ReadOrder]:
        return iter(self.jobs)


def unchanged(read: Any) -> Any:
    return read


_all: "weakref.WeakSet[Workers]" = weakref.WeakSet()


def end_workers() -> None:
    """For the end of a run. A pass that is still under way keeps its workers until it ends."""
    while _all:
        _all.pop().close()


class Workers:
    def __init__(self, reader: Reader, options: dict[str, Any]) -> None:
        self._jobs = _Jobs(reader, options.pop("worker_init_fn", None))
        self._roots, self._options = reader.seeder.roots, options
        # Two passes at once (a preview, an evaluation) must not share persistent workers. Each
        # loader is kept with the signature of the dataset that its workers have a copy of.
        self._idle: list[tuple[DataLoader[Any], list[Any]]] = [(self._new_loader(), [])]
        _all.add(self)

    def close(self) -> None:
        """A DataLoader ends its persistent workers when it is dropped."""
        self._idle.clear()

    def _new_loader(self, **changes: Any) -> DataLoader[Any]:
        return DataLoader(
            self._jobs,
            batch_size=None,
            sampler=_Feed(),
            collate_fn=unchanged,
            worker_init_fn=self._jobs.start_worker,
            generator=torch.Generator(),  # or it would draw from the user's
            **with_context(self._options | changes),
        )

    def read_once(self, job: ReadOrder) -> Read:
        """In a worker of its own, since a dataset may open what mustn't be open before a fork."""
        loader: Any = self._new_loader(num_workers=1, persistent_workers=False, pin_memory=False)
        loader.sampler.jobs = [job]
        [read] = iter(loader)
        return Read(*read)

    def read(self, jobs: Iterable[ReadOrder], key: int) -> Iterator[tuple[ReadOrder, Read]]:
        """`key` gives the seeds that new workers start with."""
        now = signature(self._roots) if self._options.get("persistent_workers") else []
        self._idle = [each for each in self._idle if each[1] == now]
        loader: Any = self._idle.pop()[0] if self._idle else self._new_loader()
        loader.generator.manual_seed(key)
        sent: deque[ReadOrder] = deque()

        def record() -> Iterator[ReadOrder]:
            for job in jobs:
                sent.append(job)
                yield job

        loader.sampler.jobs = record()
        try:
            for read in loader:
                yield sent.popleft(), read
        finally:
            if self in _all:
                self._idle.append((loader, now))
