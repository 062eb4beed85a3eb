"""What stands in for a framework's DataLoader: passes that are addressed by epoch and index."""

import itertools
from collections.abc import Callable, Generator, Iterator, Sized
from contextlib import closing
from functools import partial
from typing import Any

import torch
from torch.utils import data

from samestep.base import seeds
from samestep.base.errors import SamestepError
from samestep.comm.membership import Membership
from samestep.data import order
from samestep.data.batch import (
    Batch,
    Keys,
    Made,
    Source,
    Uses,
    samples_of,
)
from samestep.data.indexed import WORKER_OPTIONS, Indexed
from samestep.data.iterable import Streamed
from samestep.data.memory import Memory
from samestep.data.order import batch_count
from samestep.integrations.front.lazy import LazyBatch, joined, rows_of

# What scripts read of a DataLoader.
_SHOWN = frozenset(
    {"batch_size", "collate_fn", "drop_last", "sampler", "batch_sampler", *WORKER_OPTIONS}
)


class Feed:
    """Each `iter` is the pass that `set_epoch` has named. The next one begins at batch `start`."""

    def __init__(
        self,
        loader: Any,
        name: str,
        membership: Membership,
        lanes: int,
        order_seed: int,
        key: int,
        most_batches: int | None,
        reseed: Callable[[int], None] | None,
        draws: Callable[[], int] | None,
    ) -> None:
        """`reseed` seeds the loop's own generators, so that a resumed callback draws as it did.

        `draws` gives an evaluation's key, so that each has new augmentation.
        """
        self.dataset, self.name = getattr(loader, "dataset", loader), name
        self._loader, self._is_by_item, self._draws = loader, is_by_item(loader), draws
        self._source = source_of(loader, membership, lanes, order_seed)
        self._membership, self._key, self._most = membership, key, most_batches
        self._reseed, self._memory = reseed, None
        self.number = self.start = 0
        # The pass, and how many of its batches have been trained on.
        self.trained = 0, 0
        # The samples of this pass's batches, if someone has asked for them by setting a list.
        self.samples: list[list[int]] | None = None

    def __getattr__(self, name: str) -> Any:
        if name not in _SHOWN:
            raise AttributeError(f"'Feed' object has no attribute {name!r}")
        return getattr(self._loader, name)

    @property
    def can_jump(self) -> bool:
        return not isinstance(self._source, Streamed)

    def set_epoch(self, number: int) -> None:
        self.number = number
        if self._reseed:
            self._reseed(seeds.derive(self._key, number, -1))

    def __len__(self) -> int:
        if (length := self._source.length) is None:
            if not isinstance(self._source, Streamed):
                raise TypeError("This loader's sampler doesn't say how long it is.")
            settings = self._source.settings
            length = batch_count(len(self.dataset), settings["batch size"], settings["drop_last"])
        return min(length, self._most or length)

    def __iter__(self) -> Iterator[LazyBatch]:
        start, self.start = self.start, 0
        return self._pass(start)

    def _pass(self, start: int) -> Iterator[LazyBatch]:
        """Lightning makes the iterator before it names the epoch."""
        source, number = self._source, self.number
        key = seeds.derive(self._key, number)
        if source.memory:
            source.memory.open(number, start, self._memory)
        name, self._memory = f"pass {number} of the {self.name} loader", None
        if self.samples:
            self.samples.clear()
        with closing(
            source.batches(Keys(key, self._draws() if self._draws else key), number, start)
        ) as batches:
            most = self._most and max(0, self._most - start)
            for index, made in enumerate(itertools.islice(batches, most), start):
                uses = Uses(trained=partial(setattr, self, "trained", (number, index + 1)))
                batch = Batch(made, index, name, self._membership, uses)
                if self.samples is not None:
                    items = samples_of(batch, range(batch.size))
                    self.samples.append(
                        source.samples(items) if isinstance(source, ByItem) else items
                    )
                if self._reseed:
                    self._reseed(seeds.derive(key, index))
                yield LazyBatch(batch, self._is_by_item)

    def saved(self) -> dict[str, Any]:
        """Not `state_dict`, which Lightning would take for a loader that resumes by itself."""
        source = self._source
        return {
            "settings": source.settings,
            "trained": self.trained,
            "memory": source.memory.saved() if source.memory else None,
            "dataset": source.states.get(self.trained) if isinstance(source, Streamed) else None,
        }

    def restore(self, state: dict[str, Any], in_mid_pass: bool) -> None:
        """The caller says where to go on, with `set_epoch` and `start`."""
        source, self.trained, self._memory = self._source, state["trained"], state["memory"]
        changes = [
            f"{name} was {old!r} and is now {source.settings.get(name)!r}"
            for name, old in state["settings"].items()
            if old != source.settings.get(name)
        ]
        if changes and in_mid_pass:
            raise SamestepError(
                f"The {self.name} loader doesn't match the checkpoint's, which was saved in "
                f"mid-epoch: {'; '.join(changes)}. The batch size here is a lane's times `lanes`. "
                "Set it back, or resume from the end of an epoch."
            )
        if source.memory and in_mid_pass:
            number = self.trained[0]
            source.memory.require_no_other(seeds.derive(self._key, number), number)
        if isinstance(source, Streamed) and state["dataset"] is not None:
            source.states[self.trained] = state["dataset"]


# A framework's DataLoader as a source of global batches. Its batch size is a lane's.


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
