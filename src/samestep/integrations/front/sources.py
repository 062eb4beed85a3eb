"""A framework's DataLoader as a source of global batches. Its batch size is a lane's."""

import itertools
from collections.abc import Callable, Generator, Iterator, Sized
from functools import partial
from typing import Any

import torch
from torch.utils import data

from samestep.base.errors import SamestepError
from samestep.comm.membership import Membership
from samestep.data import order
from samestep.data.batch import (
    Keys,
    Made,
    Source,
)
from samestep.data.indexed import WORKER_OPTIONS, Indexed
from samestep.data.iterable import Streamed
from samestep.data.memory import Memory
from samestep.data.order import batch_count
from samestep.integrations.front.outputs import joined, rows_of

_MOST_BATCHES = 10_000_000


class _Shuffled:
    """The order of DistributedSampler, and of Accelerate's, so a ported run keeps its batches."""

    def __init__(self, size: int, seed: int) -> None:
        self._size, self._seed, self._epoch = size, seed, 0

    def set_epoch(self, epoch: int) -> None:
        self._epoch = epoch

    def __len__(self) -> int:
        return self._size

    def __iter__(self) -> Iterator[int]:
        generator = torch.Generator().manual_seed(self._seed + self._epoch)
        return iter(torch.randperm(self._size, generator=generator, device="cpu").tolist())


class _Picked:
    """A dataset whose items are a batch sampler's batches."""

    def __init__(self, dataset: Any, collate: Callable[[Any], Any], batches: list[Any]) -> None:
        self.dataset, self.collate, self.batches = dataset, collate, batches

    def __len__(self) -> int:
        return len(self.batches)

    def __getitem__(self, index: int) -> Any:
        return self.collate([self.dataset[each] for each in self.batches[index].tolist()])


class ByItem(Source):
    """Each lane takes one of a batch sampler's batches, as a rank does, whatever their sizes."""

    def __init__(self, loader: Any, membership: Membership, lanes: int) -> None:
        self._loader, self._membership, self._lanes = loader, membership, lanes
        sampler = loader.batch_sampler
        self.settings = {"dataset length": len(loader.dataset), "lanes": lanes}
        self.length = (
            batch_count(len(sampler), lanes, False) if isinstance(sampler, Sized) else None
        )
        self.memory, self._picked = Memory(sampler, None), list[Any]()

    def batches(self, keys: Keys, number: int, start: int) -> Generator[Made, None, None]:
        loader = self._loader
        draws = order.by_sampler(loader.batch_sampler, keys.order, number)
        self._picked = [each.samples for each in itertools.islice(draws, _MOST_BATCHES)]
        if len(self._picked) == _MOST_BATCHES:
            raise SamestepError(
                f"{type(loader.batch_sampler).__name__} gives {_MOST_BATCHES:,} batches or more in "
                "an epoch, and samestep lists them first. Let it end sooner."
            )
        options = {name: getattr(loader, name) for name in WORKER_OPTIONS - {"persistent_workers"}}
        dataset = _Picked(loader.dataset, loader.collate_fn, self._picked)
        source = Indexed(
            dataset, self._membership, self._lanes, collate_fn=partial(_only, None), **options
        )
        yield from source.batches(keys, number, start)

    def samples(self, items: list[int]) -> list[int]:
        return [sample for each in items for sample in self._picked[each].tolist()]


class _Items(data.IterableDataset[Any]):
    def __init__(self, items: Any) -> None:
        self.items = items

    def __iter__(self) -> Iterator[Any]:
        yield from self.items


def _only(collate: Callable[[Any], Any] | None, items: list[Any]) -> Any:
    """Of a loader whose items are ready batches. Several are joined for a callback alone."""
    items = list(map(collate, items)) if collate else items
    return joined(items, list(map(rows_of, items)))


def _sampler(sampler: Any, size: int, seed: int) -> Any:
    if isinstance(sampler, data.DistributedSampler):
        if type(sampler).__iter__ is not data.DistributedSampler.__iter__:
            raise SamestepError(
                f"{type(sampler).__name__} shares the samples among the processes, and samestep "
                "shares them among the lanes itself. Give a sampler over the whole dataset."
            )
        return _Shuffled(size, sampler.seed) if sampler.shuffle else None
    if type(sampler) is data.RandomSampler and len(sampler) == size and not sampler.replacement:
        return _Shuffled(size, sampler.generator.initial_seed() if sampler.generator else seed)
    return None if type(sampler) is data.SequentialSampler and len(sampler) == size else sampler


def is_by_item(loader: Any) -> bool:
    """Whether a lane's part is one ready batch."""
    return type(getattr(loader, "batch_sampler", None)) is not data.BatchSampler


def source_of(loader: Any, membership: Membership, lanes: int, seed: int) -> Source:
    if not isinstance(loader, data.DataLoader):
        is_list = isinstance(loader, list | tuple)
        loader = data.DataLoader(loader if is_list else _Items(loader), None)
    dataset, size, sampler = loader.dataset, loader.batch_size, loader.sampler
    options = {name: getattr(loader, name) for name in WORKER_OPTIONS}
    options |= {"collate_fn": loader.collate_fn, "drop_last": loader.drop_last}
    if type(batches := loader.batch_sampler) is data.BatchSampler:
        size, sampler, options["drop_last"] = batches.batch_size, batches.sampler, batches.drop_last
    elif batches is None:
        size, options["collate_fn"] = 1, partial(_only, loader.collate_fn)
    else:
        if getattr(getattr(batches, "sampler", None), "num_replicas", 1) > 1:
            raise SamestepError(
                f"{type(batches).__name__} draws from one process's share, and samestep shares "
                "the samples among the lanes itself. Give it a sampler over the whole dataset."
            )
        return ByItem(loader, membership, lanes)
    assert size
    if isinstance(dataset, data.IterableDataset):
        return Streamed(dataset, membership, size * lanes, **options)
    assert isinstance(dataset, Sized)
    sampler = _sampler(sampler, len(dataset), seed)
    return Indexed(dataset, membership, size * lanes, sampler=sampler, **options)
