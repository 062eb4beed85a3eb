"""A framework's DataLoader as global batches. Its batch size is a lane's, as it is a rank's."""

import itertools
from collections.abc import Callable, Iterator, Sized
from contextlib import closing
from functools import partial
from typing import Any, NoReturn

import torch
from torch.utils import data

from samestep import _torch, seeds
from samestep.data.batch import Batch, Keys, LaneAssignment, Source, Uses, describe, samples_of
from samestep.data.indexed import WORKER_OPTIONS, Indexed
from samestep.data.iterable import Streamed
from samestep.data.order import batch_count
from samestep.errors import SamestepError
from samestep.nests import map_leaves


class LazyBatch:
    """What the framework's loop and callbacks hold. It acts as the whole batch, read on first use.

    Its own names begin with `samestep`, since any other may be the batch's.
    """

    def __init__(self, batch: Batch) -> None:
        self.samestep_batch = batch
        self._read: list[Any] = []

    def samestep_whole(self) -> Any:
        if not self._read:
            whole = self.samestep_batch.whole()
            self._read = [whole, _signs(whole)]
        return self._read[0]

    def samestep_require_unchanged(self) -> None:
        if self._read and _signs(self._read[0]) != self._read[1]:
            self._refuse_edit()

    def _refuse_edit(self, *_: object) -> NoReturn:
        raise SamestepError(
            "A hook or a callback has changed the batch, which the lanes wouldn't see: each reads "
            "its own part. Make that change in collate_fn or in the step itself."
        )

    __setitem__ = _refuse_edit

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_"):
            raise AttributeError(name)
        return getattr(self.samestep_whole(), name)

    def __getitem__(self, key: Any) -> Any:
        return self.samestep_whole()[key]

    def __iter__(self) -> Iterator[Any]:
        yield from self.samestep_whole()

    def __len__(self) -> int:
        return len(self.samestep_whole())

    def __bool__(self) -> bool:
        return True

    def __repr__(self) -> str:
        return f"<{describe(self.samestep_batch)}>"

    @classmethod
    def __torch_function__(cls, func: Any, _: Any, args: Any = (), kwargs: Any = None) -> Any:
        args, kwargs = map_leaves(cls.samestep_whole, (args, kwargs or {}), is_lazy)
        return func(*args, **kwargs)


def is_lazy(value: object) -> bool:
    return isinstance(value, LazyBatch)


def lazy_ones(batch: Any) -> list[LazyBatch]:
    """Several loaders' batches come as a nest."""
    found: list[LazyBatch] = []
    map_leaves(found.append, batch, is_lazy)
    return found


def _signs(whole: Any) -> list[tuple[int, int]]:
    found: list[torch.Tensor] = []
    map_leaves(found.append, whole)
    return [(id(each), 0 if each.is_inference() else _torch.version(each)) for each in found]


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


class _Grouped:
    """As many of a batch sampler's batches at once as there are lanes."""

    def __init__(self, batches: Any, lanes: int) -> None:
        self.sampler, self._lanes = batches, lanes

    def __len__(self) -> int:
        return batch_count(len(self.sampler), self._lanes, drop_last=False)

    def __iter__(self) -> Iterator[list[int]]:
        batches = iter(self.sampler)
        while group := list(itertools.islice(batches, self._lanes)):
            yield [index for batch in group for index in batch]


class _Items(data.IterableDataset[Any]):
    def __init__(self, items: Any) -> None:
        self.items = items

    def __iter__(self) -> Iterator[Any]:
        yield from self.items


def _only(collate: Callable[[Any], Any] | None, items: list[Any]) -> Any:
    """Of a loader whose items are ready batches. Several are joined for a callback alone."""
    items = list(map(collate, items)) if collate else items
    return items[0] if len(items) == 1 else _concatenated(items)


def _concatenated(batches: list[Any]) -> Any:
    leaves: list[list[torch.Tensor]] = [[] for _ in batches]
    for batch, found in zip(batches, leaves, strict=True):
        map_leaves(found.append, batch)
    columns = zip(*leaves, strict=True)
    return map_leaves(lambda _: torch.cat([*map(torch.atleast_1d, next(columns))]), batches[0])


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


def _source(loader: Any, assignment: LaneAssignment, lanes: int, seed: int) -> Source:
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
        return Indexed(dataset, assignment, None, batch_sampler=_Grouped(batches, lanes), **options)
    assert size
    if isinstance(dataset, data.IterableDataset):
        return Streamed(dataset, assignment, size * lanes, **options)
    assert isinstance(dataset, Sized)
    sampler = _sampler(sampler, len(dataset), seed)
    return Indexed(dataset, assignment, size * lanes, sampler=sampler, **options)


class Feed:
    """Each `iter` is the pass that `set_epoch` has named. The next one begins at batch `start`."""

    def __init__(
        self,
        loader: Any,
        name: str,
        assignment: LaneAssignment,
        lanes: int,
        order_seed: int,
        key: int,
        most_batches: int | None,
        reseed: Callable[[int], None] | None,
    ) -> None:
        """`reseed` seeds the loop's own generators, so that a resumed callback draws as it did."""
        self.dataset, self.name = getattr(loader, "dataset", loader), name
        self.batch_size = getattr(loader, "batch_size", None)
        self.collate_fn = getattr(loader, "collate_fn", None)
        self._source = _source(loader, assignment, lanes, order_seed)
        self._assignment, self._key, self._most = assignment, key, most_batches
        self._reseed, self._memory = reseed, None
        self.number = self.start = 0
        # The pass, and how many of its batches have been trained on.
        self.trained = 0, 0
        # The samples of this pass's batches, if someone has asked for them by setting a list.
        self.samples: list[list[int]] | None = None

    @property
    def can_jump(self) -> bool:
        return isinstance(self._source, Indexed)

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
        with closing(source.batches(Keys(key, key), number, start)) as batches:
            most = self._most and max(0, self._most - start)
            for index, made in enumerate(itertools.islice(batches, most), start):
                uses = Uses(trained=partial(setattr, self, "trained", (number, index + 1)))
                batch = Batch(made, index, name, self._assignment, uses)
                if self.samples is not None:
                    self.samples.append(samples_of(batch, range(batch.size)))
                if self._reseed:
                    self._reseed(seeds.derive(key, index))
                yield LazyBatch(batch)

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
