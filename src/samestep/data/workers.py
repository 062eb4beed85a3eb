"""Reads batches ahead in DataLoader's worker processes."""

import os
import signal
import threading
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import torch
from torch.utils.data import DataLoader, Dataset

from samestep.data.reader import Job, Reader


class _Jobs(Dataset[Any]):
    """A dataset whose indices are jobs. It also stands in for the user's, in `get_worker_info`."""

    def __init__(self, reader: Reader, worker_init_fn: Callable[[int], None] | None) -> None:
        self._reader = reader
        self._worker_init_fn = worker_init_fn

    def __getitem__(self, job: Any) -> list[Any]:
        return self._reader.parts(job)

    def start_worker(self, worker: int) -> None:
        _follow_parent()
        object.__setattr__(torch.utils.data.get_worker_info(), "dataset", self._reader.dataset)
        if self._worker_init_fn:
            self._worker_init_fn(worker)


def _follow_parent() -> None:
    """Makes a worker end with its parent, and not before.

    Launchers signal whole process groups, and a worker that died of that would crash the run
    while it saves.
    """
    if not hasattr(signal, "sigtimedwait"):
        return
    parent, signals = os.getppid(), {signal.SIGTERM, signal.SIGINT, signal.SIGUSR1}
    signal.pthread_sigmask(signal.SIG_BLOCK, signals)

    def watch() -> None:
        while os.getppid() == parent:
            received = signal.sigtimedwait(signals, 0.25)
            if received and received.si_pid == parent and received.si_signo == signal.SIGTERM:
                break
        os._exit(0)

    threading.Thread(target=watch, daemon=True).start()


class _Feed:
    """A sampler whose content is set for each pass."""

    jobs: Iterable[Job] = ()

    def __iter__(self) -> Iterator[Job]:
        return iter(self.jobs)


def _unchanged(parts: list[Any]) -> list[Any]:
    return parts


class Workers:
    def __init__(self, reader: Reader, options: dict[str, Any]) -> None:
        self._jobs = _Jobs(reader, options.pop("worker_init_fn", None))
        self._options = options
        # Two passes at once (a preview, an evaluation) must not share persistent workers.
        self._idle = [self._new_loader()]

    def _new_loader(self) -> tuple[DataLoader[Any], _Feed]:
        feed = _Feed()
        loader = DataLoader(
            self._jobs,
            batch_size=None,
            sampler=feed,
            collate_fn=_unchanged,
            worker_init_fn=self._jobs.start_worker,
            generator=torch.Generator(),  # or it would draw from the user's
            **self._options,
        )
        return loader, feed

    def read(self, jobs: Iterable[Job]) -> Iterator[tuple[Job, list[Any]]]:
        loader, feed = self._idle.pop() if self._idle else self._new_loader()
        sent: deque[Job] = deque()

        def record() -> Iterator[Job]:
            for job in jobs:
                sent.append(job)
                yield job

        feed.jobs = record()
        try:
            for parts in loader:
                yield sent.popleft(), parts
        finally:
            self._idle.append((loader, feed))
