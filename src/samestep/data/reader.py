"""Reads a lane's samples from a dataset, under seeds that don't depend on who reads."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from typing import Any, NamedTuple

import numpy as np
import torch
from torch.utils.data import Subset, TensorDataset, default_collate

from samestep.base import seeds
from samestep.base.digests import checksum
from samestep.base.partition import share
from samestep.data.batch import cut_transformed
from samestep.data.order import Draw, Indices
from samestep.data.reachable import Seeder

Function = Callable[[Any], Any]


class ReadOrder(NamedTuple):
    """The lanes of one batch that are to be read. `key` stands for the seed, loader and pass."""

    key: int
    draw: Draw
    lanes: Sequence[int]
    # Rows that every process reads too, to compare them; and whether twice, to see if they repeat.
    probes: Sequence[int] = ()
    probes_twice: bool = False


class Read(NamedTuple):
    parts: list[Any]
    # For each probe, the checksum of each reading.
    checksums: list[list[int]]


def _inherits(dataset: object, base: type) -> bool:
    """Whether `dataset` gets its samples exactly as `base` does."""
    return isinstance(dataset, base) and all(
        getattr(type(dataset), name, None) is getattr(base, name, None)
        for name in ("__getitem__", "__getitems__")
    )


def from_start(indices: Indices, size: int) -> Indices:
    """Negative ones count from the end. One that is out of range stays so, for the read to fail."""
    return np.where((indices < 0) & (indices >= -size), indices + size, indices)


def unwrap(dataset: Any) -> tuple[Any, Indices | None]:
    """The dataset under any `Subset`s, and the indices into it."""
    indices = None
    while _inherits(dataset, Subset):
        inner = from_start(np.asarray(dataset.indices, dtype=np.int64), len(dataset.dataset))
        dataset = dataset.dataset
        indices = inner if indices is None else inner[indices]
    return dataset, indices


def _reads_many(dataset: object) -> bool:
    """Whether `__getitems__` may be used: it would bypass a subclass's `__getitem__`."""
    for cls in type(dataset).__mro__:
        if vars(cls).get("__getitems__"):
            return True
        if "__getitem__" in vars(cls):
            break
    return False


@contextmanager
def as_in_a_worker() -> Iterator[None]:
    """A worker has one thread and isn't under the step's autocast. Both affect a sample's bits."""
    with ExitStack() as stack:
        if (threads := torch.get_num_threads()) > 1:
            stack.callback(torch.set_num_threads, threads)
            torch.set_num_threads(1)
        if torch.is_autocast_enabled("cpu"):
            stack.enter_context(torch.autocast("cpu", enabled=False))
        yield


class Reader:
    def __init__(
        self, dataset: Any, collate_fn: Function | None, transform: Function | None, lanes: int
    ) -> None:
        self.dataset = dataset
        self._collate, self._transform = collate_fn or default_collate, transform
        self._lanes = lanes
        self._many = _reads_many(dataset)
        is_tensors = type(dataset) is torch.Tensor or _inherits(dataset, TensorDataset)
        self._at_once = is_tensors and self._collate is default_collate
        self.seeder = Seeder(dataset, collate_fn, transform)

    def parts(self, job: ReadOrder) -> Read:
        """Each lane's collated part. It leaves the global generators reseeded."""
        samples, parts = job.draw.samples, []
        shares = [(lane, share(len(samples), self._lanes, lane)) for lane in job.lanes]
        if self._transform and shares:
            parts = cut_transformed(self.whole(job), len(samples), self._lanes, job.lanes)
        elif self._at_once:
            parts = [self._index(samples[rows.start : rows.stop]) for _, rows in shares]
        else:
            with as_in_a_worker(), self.seeder.reading(job.key):
                parts = [self._collated(self._samples(job, i, rows), job, i) for i, rows in shares]
        return Read(parts, [self._probe(job, row) for row in job.probes])

    def _probe(self, job: ReadOrder, row: int) -> list[int]:
        if self._at_once:
            return [checksum(self._index(job.draw.samples[row : row + 1]))]
        with as_in_a_worker(), self.seeder.reading(job.key):
            readings = range(1 + job.probes_twice)
            return [checksum(self._samples(job, 0, range(row, row + 1))) for _ in readings]

    def whole(self, job: ReadOrder) -> Any:
        """The samples of all lanes, collated as one batch."""
        with as_in_a_worker(), self.seeder.reading(job.key):
            batch = self._index(job.draw.samples) if self._at_once else self._all_collated(job)
            if self._transform is None:
                return batch
            key = seeds.derive(job.key, -4, job.draw.number)
            return self.seeder.call("transform", key, self._transform, batch)

    def stacks(self, size: int) -> bool:
        """Whether a batch's samples have one shape. Alone in its lane, each may have its own."""
        return self._at_once or (self._collate is default_collate and size > self._lanes)

    def _all_collated(self, job: ReadOrder) -> Any:
        size = len(job.draw.samples)
        lanes = range(min(size, self._lanes))
        lists = [self._samples(job, lane, share(size, self._lanes, lane)) for lane in lanes]
        if not all(isinstance(each, list) for each in lists):
            # This __getitems__ returns a ready batch, so only it can make a larger one.
            return self._collated(self._samples(job, 0, range(size)), job, 0)
        return self._collated([sample for each in lists for sample in each], job, 0)

    def columns(self) -> Sequence[torch.Tensor]:
        """The tensors whose rows are the samples, if the dataset is just that."""
        if not self._at_once:
            return ()
        return [self.dataset] if isinstance(self.dataset, torch.Tensor) else self.dataset.tensors

    def _index(self, samples: Indices) -> Any:
        rows = torch.from_numpy(samples)
        columns = [
            each.index_select(0, rows if each.is_cpu else rows.to(each.device, non_blocking=True))
            for each in self.columns()
        ]
        return columns[0] if isinstance(self.dataset, torch.Tensor) else columns

    def _samples(self, job: ReadOrder, lane: int, rows: range) -> Any:
        samples, call = job.draw.samples[rows.start : rows.stop].tolist(), self.seeder.call
        if self._many:
            key = seeds.derive(job.key, -2, job.draw.number, lane)
            return call("sample", key, self.dataset.__getitems__, samples)
        repeats = job.draw.repeats
        read = []
        for row, sample in zip(rows, samples, strict=True):
            key = seeds.derive(job.key, sample)
            key = seeds.derive(key, repeats[row]) if repeats and repeats[row] else key
            read.append(call("sample", key, self.dataset.__getitem__, sample))
        return read

    def _collated(self, samples: Any, job: ReadOrder, lane: int) -> Any:
        if self._collate is default_collate:
            return self._collate(samples)
        key = seeds.derive(job.key, -3, job.draw.number, lane)
        return self.seeder.call("collate", key, self._collate, samples)
