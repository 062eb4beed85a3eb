"""The source for an `IterableDataset`.

Every process reads the whole stream and keeps its lanes' samples. That is the only way to get one
order on any number of processes from a source that can't be indexed.
"""

import copy
import inspect
import itertools
import weakref
from collections.abc import Callable, Generator, Iterator, Sequence
from contextlib import suppress
from functools import partial
from typing import Any

from torch.utils.data import default_collate

from samestep.base import seeds
from samestep.base.digests import checksum
from samestep.base.errors import SamestepError, notice, require_count
from samestep.base.partition import share
from samestep.comm.membership import Membership
from samestep.data.batch import Keys, Made, Parts, Source, cut_transformed
from samestep.data.indexed import check_options
from samestep.data.memory import Memory
from samestep.data.reachable import Seeder

# How many batches a wrapper may read ahead of training before a save falls back to replaying.
_STATES_KEPT = 16
_CONTENT = "What the IterableDataset yields"


class Cursor:
    """One pass's place in a dataset."""

    def __init__(
        self, dataset: Any, key: int, number: int, state: Any, opening_key: int | None = None
    ) -> None:
        """Up to its first sample the dataset draws from `opening_key`, as to shuffle its shards."""
        self._opening_key = opening_key
        self._dataset, self._key, self._number = dataset, key, number
        self._samples: Iterator[Any] | None = None
        self.state, self.has_drawn = state, False

    def read(self, index: int, count: int, note_draws: bool = False) -> list[Any]:
        with seeds.preserved():
            displaced = self.state is not None and _OWNERS.get(id(self._dataset)) is not self
            if self._samples is None or displaced:
                self._samples = self._open()
            batch = []
            if not index and self._opening_key is not None:
                batch = list(itertools.islice(self._samples, 1))
            seeds.seed_all(seeds.derive(self._key, index))
            before = seeds.checksums(seeds.CPU) if note_draws else None
            batch += itertools.islice(self._samples, count - len(batch))
            self.has_drawn |= note_draws and seeds.checksums(seeds.CPU) != before
        if self.state is not None:
            self.state = copy.deepcopy(self._dataset.state_dict())
        return batch

    def _open(self) -> Iterator[Any]:
        seeds.seed_all(self._key if self._opening_key is None else self._opening_key)
        if self.state is not None:
            _OWNERS[id(self._dataset)] = self
            self._dataset.load_state_dict(copy.deepcopy(self.state))
        if callable(set_epoch := getattr(self._dataset, "set_epoch", None)):
            set_epoch(self._number)
        return _drained(iter(self._dataset))


def _drained(samples: Iterator[Any]) -> Iterator[Any]:
    """`islice` calls `iter` again, which starts a dataset anew if it is its own iterator."""
    with suppress(StopIteration):
        while True:
            yield next(samples)


# A dataset with a state has one position, which belongs to whoever opened it last. By its id:
_OWNERS: weakref.WeakValueDictionary[int, Cursor] = weakref.WeakValueDictionary()


class Streamed(Source):
    def __init__(
        self,
        dataset: Any,
        membership: Membership,
        batch_size: int | None,
        *,
        drop_last: bool = False,
        collate_fn: Callable[[Any], Any] | None = None,
        transform: Callable[[Any], Any] | None = None,
        **options: Any,
    ) -> None:
        batch_size = check_stream(dataset, batch_size, options)
        if options.get("num_workers") and membership.hosted.start == 0:
            notice(
                "an IterableDataset is read without workers, which would change its order. With "
                "split='lanes', each lane reads its own shards, in a worker."
            )
        self._membership = membership
        self._batch_size, self._drop_last = batch_size, drop_last
        self._collate, self._transform = collate_fn or default_collate, transform
        self._seeder = Seeder(collate_fn, transform)
        self._dataset, steps = with_own_steps(dataset)
        self._maps_batches, self._is_hugging_face = maps_batches(steps), bool(steps)
        seeks = can_seek(dataset, steps)
        self._first_state = copy.deepcopy(dataset.state_dict()) if seeks else None
        # By pass and number of batches read: the dataset's state, and whether it had ended.
        self.states: dict[tuple[int, int], dict[str, Any]] = {}
        self.length = None
        if not steps:
            first = None if seeks else partial(_first_samples, dataset, self._batch_size)
            self.memory = Memory(dataset, first)
        self.settings = {"batch size": self._batch_size, "drop_last": bool(drop_last)}

    def batches(self, keys: Keys, number: int, start: int) -> Generator[Made, None, None]:
        key = keys.draws
        saved = self.states.get((number, start))
        if saved and saved["ended"]:
            return  # a dataset that has run out may have gone back to its beginning
        opened = partial(self._cursor, key, number)
        if saved and not self._is_hugging_face and seeks_wrongly(opened, self._batch_size):
            saved = None
        if start and not saved and self._membership.hosted.start == 0:
            mention_reading_again(start)
        cursor = opened(saved["state"] if saved else None)
        for index in itertools.count(start if saved else 0):
            batch = cursor.read(index, self._batch_size, self._maps_batches)
            ended = len(batch) < self._batch_size
            if not batch or (ended and self._drop_last):
                return
            if index >= start:
                # From a state, a batched map would draw again under the seed of another place.
                if cursor.state is not None and not cursor.has_drawn:
                    self.states[number, index + 1] = {"state": cursor.state, "ended": ended}
                    forget_old(self.states, number, index + 1)
                # Now, since collating may edit the samples.
                content = {_CONTENT: checksum(batch)} if self._membership.is_shared else {}
                parts = partial(self._parts, batch, key, index, content)
                whole = partial(self._whole, batch, key, index)
                stacks = self._collate is default_collate and len(batch) > self._membership.lanes
                yield Made(len(batch), parts, whole, is_stacked=stacks)
            if ended:
                return

    def _cursor(self, key: int, number: int, state: Any) -> Cursor:
        return Cursor(self._dataset, key, number, self._first_state if state is None else state)

    def _parts(self, batch: list[Any], key: int, index: int, content: dict[str, int]) -> Parts:
        size, lanes, parts = len(batch), self._membership.lanes, []
        hosted = self._membership.filled(size)
        if self._membership.is_mirrored and (
            self._transform or self._collate is not default_collate
        ):
            batch = copy.deepcopy(batch)  # it may edit the samples, which may be needed again
        if self._transform:
            return Parts(
                cut_transformed(self._whole(batch, key, index), size, lanes, hosted), content
            )
        with self._seeder.reading(key):
            for lane in hosted:
                rows, seed = share(size, lanes, lane), seeds.derive(key, -1, index, lane)
                samples = batch[rows.start : rows.stop]
                parts.append(self._seeder.call("collate", seed, self._collate, samples))
        return Parts(parts, content)

    def _whole(self, batch: list[Any], key: int, index: int) -> Any:
        call = self._seeder.call
        with self._seeder.reading(key):
            whole = call("collate", seeds.derive(key, -1, index), self._collate, batch)
            if self._transform:
                whole = call("transform", seeds.derive(key, -4, index), self._transform, whole)
        return whole


def seeks_wrongly(opened: Callable[[Any], Cursor], count: int) -> bool:
    """Whether the second batch differs if it is read from the state after the first.

    A state may lag by the sample just yielded, or leave out a shuffle buffer or the pass's order.
    """
    (unbroken := opened(None)).read(0, count)
    state = unbroken.state
    return checksum(unbroken.read(1, count)) != checksum(opened(state).read(1, count))


def forget_old(states: dict[tuple[int, int], Any], number: int, index: int) -> None:
    """Of states by pass and batches read, it keeps the last few of this pass and the one before."""
    states.pop((number, index - _STATES_KEPT), None)
    for old in [each for each in states if each[0] < number - 1]:
        del states[old]


def unseeded(dataset: Any) -> str:
    return (
        f"{type(dataset).__name__} gave other samples when it was read twice under one seed, so no "
        "run of it could be repeated. In __iter__, give each shuffle a seed from the global "
        "generators, as in `.shuffle(1000, seed=random.getrandbits(32))`; and keep no count or "
        "open file outside the dataset. Or give up equal bits with deterministic=False."
    )


def mention_reading_again(batches: int) -> None:
    notice(f"reading {batches} batches of an IterableDataset again, to get to its place.")


def check_stream(dataset: Any, batch_size: int | None, options: dict[str, Any]) -> int:
    if batch_size is None:
        raise SamestepError(
            "run.loader needs a batch_size. If the dataset yields whole batches, iterate over "
            "it yourself and give each to run.split."
        )
    require_count("batch_size", batch_size)
    if getattr(dataset, "_distributed", None):
        raise SamestepError(
            "run.loader shares each batch among the lanes itself, so split_dataset_by_node "
            "would drop samples. Remove it, and give the global batch size."
        )
    for name in ("shuffle", "sampler", "batch_sampler"):
        if options.pop(name, None):
            raise SamestepError(
                f"An IterableDataset has its own order, so it takes no {name}. Shuffle inside "
                "it: the global generators are seeded for each pass."
            )
    check_options(options)
    return int(batch_size)


def can_seek(dataset: Any, steps: Sequence[Any]) -> bool:
    # Hugging Face's state leaves out the samples in a shuffle buffer, so it isn't exact.
    is_exact = not any("BufferShuffled" in type(step).__name__ for step in steps)
    return is_exact and _takes(dataset, "state_dict") and _takes(dataset, "load_state_dict", {})


def _takes(dataset: Any, method: str, *arguments: Any) -> bool:
    """litdata's `state_dict` wants counts from its own loader, so it is of no use here."""
    try:
        inspect.signature(getattr(dataset, method)).bind(*arguments)
    except (AttributeError, TypeError):
        return False
    return True


def maps_batches(steps: Sequence[Any]) -> bool:
    """Whether a Hugging Face pipeline has a `map(batched=True)`."""
    return any(getattr(step, "batched", False) for step in steps)


def _first_samples(dataset: Any, count: int, key: int, number: int) -> int:
    return checksum(Cursor(dataset, key, number, None).read(0, count))


def with_own_steps(dataset: Any) -> tuple[Any, list[Any]]:
    """A Hugging Face dataset with copies of the steps of its pipeline, and those steps.

    The steps hold the position, and `skip` and `take` of one dataset share them, so evaluating on
    one would spoil the state of the other.
    """
    steps = []

    def copied(step: Any) -> Any:
        steps.append(step := copy.copy(step))
        if hasattr(step, "ex_iterable"):
            step.ex_iterable = copied(step.ex_iterable)
        if hasattr(step, "ex_iterables"):
            step.ex_iterables = [copied(each) for each in step.ex_iterables]
        return step

    if not hasattr(dataset, "_ex_iterable"):
        return dataset, []
    # Not copy.copy, which Hugging Face's __setstate__ turns into one shared __dict__.
    twin = object.__new__(type(dataset))
    vars(twin).update(vars(dataset), _ex_iterable=copied(dataset._ex_iterable))
    return twin, steps
