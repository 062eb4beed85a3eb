"""The pure functions: who gets what, the order of a sum, the layout of a row, the shuffle."""

import itertools
from collections import Counter

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from samestep import partition, seeds
from samestep.data import order
from samestep.parallel import flat, layout
from samestep.parallel.accumulator import Accumulator

quick = settings(derandomize=True, deadline=None, max_examples=60, database=None)
keys = st.integers(0, 2**64 - 1)
# A lane count, and a process count that is no larger.
counts = st.integers(1, 40).flatmap(lambda lanes: st.tuples(st.just(lanes), st.integers(1, lanes)))


def tree(leaves, join):
    while len(leaves) > 1:
        pairs = [leaves[i : i + 2] for i in range(0, len(leaves), 2)]
        leaves = [join(*pair) if len(pair) == 2 else pair[0] for pair in pairs]
    return leaves[0]


def blocks_of(lanes, processes):
    hosted = [partition.share(lanes, processes, rank) for rank in range(processes)]
    return [partition.blocks(each, lanes) for each in hosted]


@quick
@given(st.integers(0, 200), st.integers(1, 40))
def test_shares_are_those_of_tensor_split(total, parts):
    expected = [each.tolist() for each in torch.arange(total).tensor_split(parts)]
    assert [list(partition.share(total, parts, index)) for index in range(parts)] == expected


def test_every_process_count_builds_the_same_tree():
    for lanes, processes in itertools.combinations_with_replacement(range(33, 0, -1), 2):
        cover = list(itertools.chain(*blocks_of(lanes, processes)))
        sums = [tree(list(block), lambda *pair: pair) for block in cover]
        for left, right in partition.merges(cover):
            sums[left] = sums[left], sums[right]
        assert sums[0] == tree(list(range(lanes)), lambda *pair: pair), (lanes, processes)


@pytest.mark.parametrize(("lanes", "processes"), [(8, 1), (8, 2), (8, 8), (64, 4), (7, 1)])
def test_even_shares_need_one_buffer_a_process(lanes, processes):
    assert all(len(each) == 1 for each in blocks_of(lanes, processes))


@quick
@given(counts, st.randoms(use_true_random=True))
def test_accumulators_sum_in_tree_order_however_lanes_arrive(counts, random):
    lanes, processes = counts
    parameters, offsets = [torch.zeros(2, 3), torch.zeros(5)], [0, 64]

    def gradient(like):
        if random.random() < 0.3:
            return None
        values = [random.gauss(0, 1) * 10 ** random.randint(-3, 3) for _ in range(like.numel())]
        return torch.tensor([*values[1:], -0.0]).view(like.shape)

    def join(left, right):
        return right if left is None else left if right is None else left + right

    by_process = blocks_of(lanes, processes)
    rows = [[torch.zeros(128, dtype=torch.uint8) for _ in blocks] for blocks in by_process]
    accumulators = [
        Accumulator(parameters, offsets, *each) for each in zip(by_process, rows, strict=True)
    ]
    # The second round would show anything that the first left in the rows.
    for filled in (lanes, random.randint(1, lanes)):
        given_ = [
            [gradient(p) if lane < filled else None for p in parameters] for lane in range(lanes)
        ]
        for rank, accumulator in enumerate(accumulators):
            hosted = [lane for lane in partition.share(lanes, processes, rank) if lane < filled]
            accumulator.begin()
            for lane in random.sample(hosted, len(hosted)):
                accumulator.add(lane, given_[lane])
            unused = [i for i in (0, 1) if all(given_[lane][i] is None for lane in hosted)]
            assert accumulator.finish() == unused
        sums = [row.view(torch.float32) for row in itertools.chain(*rows)]
        for left, right in partition.merges(list(itertools.chain(*by_process))):
            sums[left] += sums[right]
        found = flat.shaped_views(sums[0].view(torch.uint8), offsets, parameters)
        for index, total in enumerate(found):
            expected = tree([each[index] for each in given_], join)
            expected = torch.full_like(total, -0.0) if expected is None else expected
            assert torch.equal(total.view(torch.int32), expected.view(torch.int32))


items = st.lists(
    st.builds(
        lambda numel, size: layout.Item(numel, size, size),
        st.integers(0, 3000),
        st.sampled_from([2, 4, 8, 16]),
    ),
    max_size=8,
)


@quick
@given(items, counts, st.sampled_from([64, 1024, 1 << 19]))
def test_segments_tile_the_row_and_pieces_tile_the_parameters(items, counts, max_bytes):
    lanes, processes = counts
    offsets, segments = layout.arrange(items, lanes, max_bytes)
    covered, end = [0] * len(items), 0
    for segment in segments:
        assert segment.start == end
        assert 0 < segment.stop - segment.start <= max_bytes
        assert len({items[piece.parameter].kind for piece in segment.pieces}) == 1
        for piece in segment.pieces:
            size = items[piece.parameter].itemsize
            assert piece.start == covered[piece.parameter] < piece.stop
            assert end <= piece.offset == offsets[piece.parameter] + piece.start * size
            assert piece.offset % 64 == 0
            covered[piece.parameter] = piece.stop
            end = piece.offset + (piece.stop - piece.start) * size
        assert end <= segment.stop
        end = segment.stop
    assert covered == [item.numel for item in items]

    owned = layout.deal(segments, processes)
    assert sorted(itertools.chain(*owned)) == segments
    longest = max((each.stop - each.start for each in segments), default=0)
    for mine in owned:
        assert sum(each.stop - each.start for each in mine) <= end / processes + longest
        assert list(itertools.chain(*layout.stages(mine, 1000))) == list(range(len(mine)))


def test_every_part_of_a_large_row_is_spread_over_all_processes():
    _, segments = layout.arrange([layout.Item(1 << 20, 4, "float")], 4, 1 << 16)
    assert layout.deal(segments, 3) == [segments[0::3], segments[1::3], segments[2::3]]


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
