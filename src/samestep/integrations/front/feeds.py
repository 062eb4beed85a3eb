"""What stands in for a framework's DataLoader: passes that are addressed by epoch and index."""

import copy
import itertools
from collections.abc import Callable, Generator, Iterator, Sized
from contextlib import closing, suppress
from functools import cached_property, partial
from typing import Any

import torch
from torch.utils import data

from samestep.base import seeds
from samestep.base.digests import checksum
from samestep.base.errors import SamestepError
from samestep.comm.membership import Membership
from samestep.data import order
from samestep.data.batch import (
    Batch,
    Keys,
    Made,
    Source,
    Uses,
    mark_trained,
    samples_of,
)
from samestep.data.indexed import WORKER_OPTIONS, Indexed
from samestep.data.iterable import Cursor, Streamed
from samestep.data.memory import Memory
from samestep.data.order import batch_count
from samestep.data.recognizer import Recognizer
from samestep.data.workers import follow_parent
from samestep.integrations.front.lazy import LazyBatch, rows_of
from samestep.integrations.front.outputs import Joiner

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
        # The script's loader, of which the front may have given a changed copy.
        self.given = loader
        # The pass, and how many of its batches have been trained on.
        self.trained = 0, 0
        # The samples of this pass's batches, if someone has asked for them by setting a list.
        self.samples: list[list[int]] | None = None

    def __getattr__(self, name: str) -> Any:
        if name not in _SHOWN:
            raise AttributeError(f"'Feed' object has no attribute {name!r}")
        return getattr(self._loader, name)

    def set_epoch(self, number: int) -> None:
        self.number = number
        if self._reseed:
            self._reseed(seeds.derive(self._key, number, -1))

    def __len__(self) -> int:
        if (length := self._source.length) is None:
            if type(self._source) is not Streamed:
                raise TypeError("This loader doesn't say how long it is.")
            settings = self._source.settings
            length = batch_count(len(self.dataset), settings["batch size"], settings["drop_last"])
        return min(length, self._most or length)

    def __iter__(self) -> Iterator[LazyBatch]:
        start, self.start = self.start, 0
        return self._pass(start)

    def reopen(self) -> None:
        """In a resume: the saved run had opened this pass, and so drawn its order."""
        saved = self._memory
        if saved and (began := saved["at opening"].get(str(self.number))) is not None:
            self._memory = saved | {"now": began}

    def look_back(self) -> LazyBatch:
        """In a resume, the batch before `start`. It leaves the sampler's memory to the pass."""

        def find() -> Batch:
            saved, reseed, self._reseed = self._memory, self._reseed, None
            self.reopen()
            batch = next(self._pass((self.start or len(self)) - 1))
            self._memory, self._reseed = saved, reseed
            return batch.samestep_batch

        return _Recalled(find, self._is_by_item)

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
                    self.samples.append(self._samples_in(batch, index))
                if self._reseed:
                    self._reseed(seeds.derive(key, index))
                yield LazyBatch(batch, self._is_by_item)

    def _samples_in(self, batch: Batch, index: int) -> list[int]:
        items = samples_of(batch, range(batch.size))
        if isinstance(self._source, ByItem | Iterated):
            first = index * self._membership.lanes * isinstance(self._source, Iterated)
            return self._source.samples([first + each for each in items])
        return items

    def recognizer(self, saved: list[Any] | None) -> Recognizer:
        return Recognizer(self._source, saved)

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


class _Recalled(LazyBatch):
    """A stream may have to be read up to this batch, so that waits until someone uses it."""

    def __init__(self, find: Callable[[], Batch], is_by_item: bool) -> None:
        self._find, self._is_by_item, self._read = find, is_by_item, []

    @cached_property
    def samestep_batch(self) -> Batch:  # type: ignore[override]
        return self._find()


def count_as_trained(batch: LazyBatch) -> None:
    """For a batch that a step takes beside the one that it was given."""
    mark_trained(batch.samestep_batch, 0)


# A framework's DataLoader as a source of global batches. Its batch size is a lane's.


_MOST_BATCHES = 10_000_000
_RANKS = "Or run the stock script with `samestep run --ranks`."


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


class Dealt:
    """An order in which lane r of each batch has the samples of DDP's rank r.

    DistributedSampler gives a rank every `lanes`-th sample, and a lane takes consecutive ones.
    """

    def __init__(
        self, samples: Any, count: int, seed: int | None, lanes: int, batch_size: int
    ) -> None:
        """It takes `count` of the sampler or range `samples`, shuffled unless `seed` is None."""
        self.samples, self._count, self._lanes, self._batch_size = samples, count, lanes, batch_size
        self._shuffled = None if seed is None else _Shuffled(len(samples), seed)

    def set_epoch(self, epoch: int) -> None:
        _set_epoch(epoch, self._shuffled, self.samples)

    def __len__(self) -> int:
        return self._count

    def __iter__(self) -> Iterator[int]:
        samples = self.samples if isinstance(self.samples, range) else list(self.samples)
        places = itertools.islice(self._shuffled or range(len(samples)), self._count)
        while batch := list(itertools.islice(places, self._lanes * self._batch_size)):
            for lane in range(self._lanes):
                yield from (samples[place] for place in batch[lane :: self._lanes])


def _set_epoch(epoch: int, *samplers: Any) -> None:
    for each in samplers:
        if callable(set_epoch := getattr(each, "set_epoch", None)):
            set_epoch(epoch)


def _first_samples(sampler: Any, key: int, number: int) -> int:
    draws = order.by_sampler(data.BatchSampler(sampler, 64, False), key, number)
    return checksum([each.samples for each in itertools.islice(draws, 1)])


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
    """The batches of a loader that has to be iterated."""

    def __init__(self, loader: Any) -> None:
        self.loader = loader

    def set_epoch(self, epoch: int) -> None:
        _set_epoch(epoch, sampler_of(self.loader))

    def __iter__(self) -> Iterator[Any]:
        yield from self.loader


def _only(collate: Callable[[Any], Any] | None, items: list[Any]) -> Any:
    """Of a loader whose items are ready batches. Several are joined for a callback alone."""
    items = list(map(collate, items)) if collate else items
    if len(items) == 1:
        return items[0]
    return Joiner(is_batch=True).join(items, list(map(rows_of, items)), "The batch")


def _sampler(sampler: Any, size: int, seed: int) -> Any:
    if isinstance(sampler, data.DistributedSampler):
        if type(sampler).__iter__ is not data.DistributedSampler.__iter__:
            raise SamestepError(
                f"{type(sampler).__name__} shares the samples among the processes, and samestep "
                "shares them among the lanes itself. Give a sampler over the whole dataset. "
                f"{_RANKS}"
            )
        return _Shuffled(size, sampler.seed) if sampler.shuffle else None
    if type(sampler) is data.RandomSampler and len(sampler) == size and not sampler.replacement:
        return _Shuffled(size, sampler.generator.initial_seed() if sampler.generator else seed)
    return None if type(sampler) is data.SequentialSampler and len(sampler) == size else sampler


def sampler_of(loader: Any) -> Any:
    """The one that it draws samples from, if it shows that."""
    batches = getattr(loader, "batch_sampler", None)
    return getattr(loader if batches is None else batches, "sampler", None)


def with_sampler(loader: Any, sampler: Any) -> Any:
    """A copy of a DataLoader that has torch's own batch sampler, or none."""
    twin = copy.copy(loader)
    vars(twin)["sampler"] = sampler
    if (batches := loader.batch_sampler) is not None:
        batches = data.BatchSampler(sampler, batches.batch_size, batches.drop_last)
        vars(twin)["batch_sampler"] = batches
    return twin


def iterates_itself(loader: Any) -> bool:
    """Whether its batches come from code of its own, and not just from a dataset and a sampler."""
    if not isinstance(loader, data.DataLoader):
        return not isinstance(loader, list | tuple)
    methods = "__iter__", "__len__", "_get_iterator", "_index_sampler"
    return any(getattr(type(loader), e) is not getattr(data.DataLoader, e) for e in methods)


def is_by_item(loader: Any) -> bool:
    """Whether a lane's part is one ready batch."""
    batches = getattr(loader, "batch_sampler", None)
    return type(batches) is not data.BatchSampler or iterates_itself(loader)


def _require_whole(owner: Any, sampler: Any) -> None:
    if getattr(sampler, "num_replicas", 1) > 1:
        raise SamestepError(
            f"{type(owner).__name__} draws from one process's share, and samestep shares the "
            f"samples among the lanes itself. Give it a sampler over the whole dataset. {_RANKS}"
        )


def _start_worker(own: Callable[[int], None] | None, worker: int) -> None:
    follow_parent()
    if own:
        own(worker)


def _repeatable(loader: Any, seed: int) -> Any:
    """A copy of a DataLoader's subclass, each of whose passes follows from the seeds."""
    if any(isinstance(v, Iterator) for k, v in vars(loader).items() if k != "_iterator"):
        raise SamestepError(
            f"{type(loader).__name__} keeps an iterator from epoch to epoch, which a resume can't "
            f"bring back. Use a DataLoader with persistent_workers=True. {_RANKS}"
        )
    twin, dataset = copy.copy(loader), loader.dataset
    has_own_batches = type(loader.batch_sampler) not in (data.BatchSampler, type(None))
    if not (has_own_batches or isinstance(dataset, data.IterableDataset)):
        sampler = _sampler(sampler_of(loader), len(dataset), seed)
        twin = with_sampler(loader, range(len(dataset)) if sampler is None else sampler)
    start = partial(_start_worker, loader.worker_init_fn)
    vars(twin).update(persistent_workers=False, _iterator=None, worker_init_fn=start)
    return twin


class _Memories(Memory):
    """That of a loader, and that of its sampler."""

    def __init__(self, loader: Any, first_batch: Callable[[int, int], int]) -> None:
        super().__init__(loader, first_batch)
        sampler = sampler_of(loader)
        self._sampler = Memory(sampler.samples if isinstance(sampler, Dealt) else sampler, None)

    def _changed(self) -> dict[str, Any]:
        return super()._changed() | {"its sampler": self._sampler._changed()}

    def _set(self, changed: dict[str, Any]) -> None:
        super()._set(changed)
        self._sampler._set(changed.get("its sampler", {}))


class Iterated(Streamed):
    """Every process reads all batches of a loader that iterates itself, and each lane takes one."""

    def __init__(self, loader: Any, membership: Membership, lanes: int, seed: int) -> None:
        loader = _repeatable(loader, seed) if isinstance(loader, data.DataLoader) else loader
        _require_whole(loader, sampler_of(loader))
        items, self._loader, self._listed = _Items(loader), loader, list[Any]()
        super().__init__(items, membership, lanes, collate_fn=partial(_only, data.default_convert))
        self.memory = _Memories(
            loader, lambda key, number: checksum(Cursor(items, key, number, None).read(0, lanes))
        )
        with suppress(TypeError, NotImplementedError):
            self.length = batch_count(len(loader), lanes, False)

    def samples(self, items: list[int]) -> list[int]:
        if isinstance(self._loader.dataset, data.IterableDataset):
            return []
        self._listed = self._listed or list(self._loader.batch_sampler)
        return [sample for each in items for sample in self._listed[each]]


def source_of(loader: Any, membership: Membership, lanes: int, seed: int) -> Source:
    if iterates_itself(loader):
        return Iterated(loader, membership, lanes, seed)
    if not isinstance(loader, data.DataLoader):
        loader = data.DataLoader(loader, None)
    dataset, size, sampler = loader.dataset, loader.batch_size, sampler_of(loader)
    options = {name: getattr(loader, name) for name in WORKER_OPTIONS}
    options |= {"collate_fn": loader.collate_fn, "drop_last": loader.drop_last}
    if type(batches := loader.batch_sampler) is data.BatchSampler:
        size, options["drop_last"] = batches.batch_size, batches.drop_last
    elif batches is None:
        size, options["collate_fn"] = 1, partial(_only, loader.collate_fn)
    else:
        _require_whole(batches, sampler)
        return ByItem(loader, membership, lanes)
    assert size
    if isinstance(dataset, data.IterableDataset):
        return Streamed(dataset, membership, size * lanes, **options)
    assert isinstance(dataset, Sized)
    sampler = _sampler(sampler, len(dataset), seed)
    source = Indexed(dataset, membership, size * lanes, sampler=sampler, **options)
    if isinstance(sampler, Dealt):
        source.memory = Memory(sampler.samples, partial(_first_samples, sampler))
    return source
