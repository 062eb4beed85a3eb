"""The order of the samples in a pass, addressed by batch so that a resume can jump."""

import itertools
import operator
from collections import Counter
from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray

from samestep.base import seeds
from samestep.base.errors import SamestepError

Indices = NDArray[np.int64]

# Samples whose order is worked out at once. A set of up to this size is shuffled by sorting.
_CHUNK = 1 << 16


class Draw(NamedTuple):
    """One batch: its samples, and how often each was drawn before in this pass (None: never)."""

    number: int
    samples: Indices
    repeats: list[int] | None = None


def shuffled(size: int, key: int, start: int, stop: int) -> Indices:
    """Places `start` to `stop` of a permutation of `size` items.

    It uses no library's generator, whose stream could change between versions. A large set is
    permuted by a Feistel network, in time and memory that don't depend on its size.
    """
    if size <= _CHUNK:
        return np.argsort(_mix(np.arange(size, dtype=np.uint64), key), kind="stable")[start:stop]
    half = np.uint64(((size - 1).bit_length() + 1) // 2)
    mask = (np.uint64(1) << half) - np.uint64(1)
    values = np.arange(start, stop, dtype=np.uint64)
    todo = np.arange(len(values))
    while len(todo):
        left, right = values[todo] >> half, values[todo] & mask
        for turn in range(6):
            left, right = right, left ^ (_mix(right, seeds.derive(key, turn)) & mask)
        values[todo] = (left << half) | right
        # The network permutes a power of four. Values past the end are permuted again.
        todo = todo[values[todo] >= size]
    return values.astype(np.int64)


def _mix(values: NDArray[np.uint64], key: int) -> NDArray[np.uint64]:
    values = values * np.uint64(0x9E3779B97F4A7C15) + np.uint64(key)
    values = (values ^ (values >> np.uint64(30))) * np.uint64(0xBF58476D1CE4E5B9)
    values = (values ^ (values >> np.uint64(27))) * np.uint64(0x94D049BB133111EB)
    return values ^ (values >> np.uint64(31))


def batch_count(size: int, batch_size: int, drop_last: bool) -> int:
    return size // batch_size if drop_last else -(-size // batch_size)


def by_index(size: int, batch_size: int, count: int, key: int | None, first: int) -> Iterator[Draw]:
    """Batches `first` to `count` of a set, shuffled unless `key` is None."""
    per_chunk = max(1, _CHUNK // batch_size)
    for chunk in range(first, count, per_chunk):
        start, stop = chunk * batch_size, min((chunk + per_chunk) * batch_size, size)
        order = np.arange(start, stop) if key is None else shuffled(size, key, start, stop)
        for number in range(chunk, min(chunk + per_chunk, count)):
            offset = (number - chunk) * batch_size
            yield Draw(number, order[offset : offset + batch_size])


def by_sampler(batches: Iterable[Any], key: int, pass_number: int) -> Iterator[Draw]:
    """The batches of a user's batch sampler, which may be endless, under our seeds."""
    for sampler in (batches, getattr(batches, "sampler", None)):
        if callable(set_epoch := getattr(sampler, "set_epoch", None)):
            set_epoch(pass_number)
        if isinstance(generator := getattr(sampler, "generator", None), torch.Generator):
            generator.manual_seed(key)
    iterator = None
    for first in itertools.count(0, 256):
        with seeds.preserved():
            seeds.seed_all(seeds.derive(key, first))
            iterator = iter(batches) if iterator is None else iterator
            chunk = [_indices(batch) for batch in itertools.islice(iterator, 256)]
        if not chunk:
            return
        yield from (Draw(first + offset, samples) for offset, samples in enumerate(chunk))


def _indices(batch: Iterable[Any]) -> Indices:
    items = list(batch)
    if not items:
        raise SamestepError("The batch_sampler gave an empty batch. Make it leave those out.")
    try:
        return np.array([operator.index(item) for item in items], dtype=np.int64)
    except TypeError:
        raise SamestepError(
            f"run.loader needs a sampler of whole numbers, and this one gave {items[:3]}. Keep "
            "other keys in a list in the dataset, and let __getitem__ look them up."
        ) from None


def with_repeats(draws: Iterable[Draw]) -> Iterator[Draw]:
    """Numbers the draws of each sample. `draws` must start at the beginning of the pass."""
    seen: Counter[int] = Counter()
    for draw in draws:
        repeats = []
        for sample in draw.samples.tolist():
            repeats.append(seen[sample])
            seen[sample] += 1
        yield draw._replace(repeats=repeats)
