"""The shuffle, the batches of a pass, and the keys."""

import itertools
from collections import Counter

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from samestep.base import seeds
from samestep.data import order

quick = settings(derandomize=True, deadline=None, max_examples=60, database=None)
keys = st.integers(0, 2**64 - 1)


@settings(quick, max_examples=25)
@given(st.integers(0, 300) | st.integers(65_530, 70_000), keys, st.data())
def test_a_shuffle_is_a_permutation_that_can_be_entered_anywhere(size, key, data):
    whole = order.shuffled(size, key, 0, size)
    assert np.array_equal(np.sort(whole), np.arange(size))
    start = data.draw(st.integers(0, size))
    stop = data.draw(st.integers(start, size))
    assert np.array_equal(order.shuffled(size, key, start, stop), whole[start:stop])


@pytest.mark.parametrize("size", [5000, 70_000, 10**12])
def test_a_shuffle_mixes(size):
    first, second = (order.shuffled(size, seeds.derive(0, n), 0, 5000) / size for n in (0, 1))
    for left, right in [(first, np.arange(5000)), (first, second), (first[1:], first[:-1])]:
        assert abs(np.corrcoef(left, right)[0, 1]) < 0.05
    assert abs(first.mean() - 0.5) < 0.02


@quick
@given(
    st.tuples(st.integers(0, 90), st.integers(1, 30))
    | st.tuples(st.integers(65_000, 140_000), st.integers(9000, 70_000)),
    st.booleans(),
    st.none() | keys,
    st.integers(0, 5),
)
def test_batches_hold_each_sample_once_from_any_start(sizes, drop_last, key, first):
    size, batch_size = sizes
    count = order.batch_count(size, batch_size, drop_last)
    whole = np.arange(size) if key is None else order.shuffled(size, key, 0, size)
    expected = list(torch.utils.data.BatchSampler(whole.tolist(), batch_size, drop_last))
    draws = order.by_index(size, batch_size, count, key, first)
    assert [(d.number, d.samples.tolist()) for d in draws] == list(enumerate(expected))[first:]


@quick
@given(st.lists(st.lists(st.integers(0, 5), min_size=1, max_size=6), max_size=6))
def test_each_draw_of_a_sample_has_its_own_number(batches):
    draws = order.with_repeats(order.by_sampler(batches, 0, 0))
    found = [pair for draw in draws for pair in zip(draw.samples, draw.repeats, strict=True)]
    times = Counter(itertools.chain(*batches))
    assert sorted(found) == [(s, n) for s in sorted(times) for n in range(times[s])]


def test_keys_differ_with_every_number_and_its_place():
    grid = list(itertools.product(range(-3, 12), repeat=3))
    assert len({seeds.derive(seeds.named(0, "a"), *each) for each in grid}) == len(grid)
