"""The pure functions: who gets what, the order of a sum, the layout of a flat buffer."""

import itertools

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from processes import results

import samestep
from samestep.base import partition
from samestep.comm.membership import Membership
from samestep.parallel import flat, layout
from samestep.parallel.accumulator import Accumulator
from samestep.parallel.exchange import levels_of

quick = settings(derandomize=True, deadline=None, max_examples=60, database=None)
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
        for left, right in partition.merges(cover, lanes)[0]:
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

    def views(buffer):
        items = [layout.Item(each.numel(), each.dtype, each.dtype) for each in parameters]
        return flat.shaped_views(buffer, offsets, parameters, items)

    by_process = blocks_of(lanes, processes)
    rows = [[torch.zeros(128, dtype=torch.uint8) for _ in blocks] for blocks in by_process]
    accumulators = [Accumulator(*each, views) for each in zip(by_process, rows, strict=True)]
    # The second round would show anything that the first left in the rows.
    for filled in (lanes, random.randint(1, lanes)):
        given_ = [
            [gradient(p) if lane < filled else None for p in parameters] for lane in range(lanes)
        ]
        for accumulator in accumulators:
            accumulator.begin()
            turns = [
                (lane, {index: given_[lane][index] for index in together})
                for lane in accumulator.hosted
                for together in random.choice([[(0,), (1,)], [(0, 1)]])
            ]
            random.shuffle(turns)
            complete = [index for turn in turns for index in accumulator.add(*turn)]
            assert sorted(complete) == [0, 1]
        sums = [row.view(torch.float32) for row in itertools.chain(*rows)]
        for left, right in partition.merges(list(itertools.chain(*by_process)), lanes)[0]:
            sums[left] += sums[right]
        found = views(sums[0].view(torch.uint8))
        for index, total in enumerate(found):
            expected = tree([each[index] for each in given_], join)
            expected = torch.full_like(total, -0.0) if expected is None else expected
            assert torch.equal(total.view(torch.int32), expected.view(torch.int32))


items = st.lists(
    st.builds(
        lambda numel, dtype: layout.Item(numel, dtype, torch.promote_types(dtype, torch.float)),
        st.integers(0, 3000),
        st.sampled_from([torch.half, torch.float, torch.double, torch.cdouble]),
    ),
    max_size=8,
)


@quick
@given(items, st.integers(1, 40), st.sampled_from([64, 1024, 1 << 19]))
def test_slices_tile_the_buffer_and_pieces_tile_the_parameters(items, lanes, max_bytes):
    offsets, slices = layout.arrange(items, lanes, max_bytes)
    covered, end = [0] * len(items), 0
    for slice_ in slices:
        assert slice_.start == end
        assert 0 < slice_.stop - slice_.start <= max_bytes
        assert len({items[piece.parameter].dtype for piece in slice_.pieces}) == 1
        for piece in slice_.pieces:
            size = items[piece.parameter].sum_dtype.itemsize
            assert piece.start == covered[piece.parameter] < piece.stop
            assert end <= piece.offset == offsets[piece.parameter] + piece.start * size
            assert piece.offset % 64 == 0
            covered[piece.parameter] = piece.stop
            end = piece.offset + (piece.stop - piece.start) * size
        assert end <= slice_.stop
        end = slice_.stop
    assert covered == [item.numel for item in items]


hosts = st.lists(st.integers(1, 5), min_size=1, max_size=5) | st.builds(
    lambda each, count: [each] * count, st.integers(1, 5), st.integers(1, 5)
)


def ranks_of(counts):
    return [range(sum(counts[:i]), sum(counts[: i + 1])) for i in range(len(counts))]


@quick
@given(hosts, st.integers(1, 100))
def test_each_slice_has_one_owner_and_the_shares_are_even(counts, slices):
    membership = Membership(sum(counts), ranks_of(counts), 0, torch.device("cpu"))
    owned = [membership.owned(rank, slices) for rank in range(sum(counts))]
    assert sorted(itertools.chain(*owned)) == list(range(slices))
    assert max(map(len, owned)) - min(map(len, owned)) <= 1


@settings(quick, max_examples=200)
@given(hosts, st.integers(0, 20))
def test_summing_within_hosts_and_then_between_them_follows_the_one_tree(counts, spare_lanes):
    lanes, ranks = sum(counts) + spare_lanes, ranks_of(counts)

    def summed(terms, level):
        for left, right in level.merges:
            terms[left] = terms[left], terms[right]
        return [terms[head] for head in level.heads]

    def subtree(block):
        return tree(list(block), lambda *pair: pair)

    between = []
    for host in ranks:
        levels = levels_of(Membership(lanes, ranks, host.start, torch.device("cpu")))
        terms = [subtree(block) for rank in host for block in blocks_of(lanes, sum(counts))[rank]]
        between += summed(terms, levels[0]) if len(host) > 1 else terms
    total = summed(between, levels[-1]) if len(ranks) > 1 else between
    assert total == [subtree(range(lanes))]


@pytest.mark.parametrize("compress", [None, "bf16"])
def test_large_gradients_that_wait_for_their_neighbour_have_the_tree_s_bits(compress):
    """One process pairs them up, and eleven would have a lane each. Some lanes have none."""

    class Reused(torch.autograd.Function):
        @staticmethod
        def forward(ctx, weight, row):
            ctx.row = row
            return (weight * row).sum()

        @staticmethod
        def backward(ctx, _):
            return workspace.copy_(ctx.row)[:], None

    def program():
        run = samestep.Run(lanes=11, compress=compress)
        weights = torch.nn.ParameterList([torch.zeros(size) for _ in range(3)])
        run.track(weights=weights)
        run.ignore(workspace)

        def loss(part):
            sometimes = (weights[1] * part[0]).sum() if samestep.lane().index in users else 0
            return samestep.Sum(
                (weights[0] * part[0]).sum() + sometimes + Reused.apply(weights[2], part[0])
            )

        run.backward(loss, run.split(rows))
        return [each.grad for each in weights]

    def tree(terms):
        if len(terms) == 1:
            return terms[0]
        half = 1 << (len(terms) - 1).bit_length() - 1
        return tree(terms[:half]) + tree(terms[half:])

    size, users = 1_100_001, (0, 3, 4, 5, 6, 9)
    rows, workspace = torch.randn(11, size), torch.empty(size)
    terms = rows.bfloat16() if compress else rows
    every, some = tree(list(terms)), tree([row * (i in users) for i, row in enumerate(terms)])
    [found] = results(1, program)
    assert all(map(torch.equal, found, [every.float(), some.float(), every.float()]))
