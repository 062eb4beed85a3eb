"""What the collectives accept and return, inside and outside a run."""

import pytest
import torch
import torch.nn.functional as F
from processes import results, same_everywhere
from torch import nn

import samestep
from samestep.lanes import operations
from samestep.nn import AllReduceReLU

COLLECTIVES = [
    samestep.all_reduce,
    lambda x: samestep.all_reduce(x, "mean", group=[0, 1]),
    lambda x: samestep.all_reduce(x, "max"),
    samestep.all_gather,
    samestep.reduce_scatter,
    lambda x: samestep.broadcast(x, 3),
    lambda x: samestep.all_to_all(x, [1, 2]),
]


@pytest.mark.parametrize("collective", COLLECTIVES)
def test_outside_a_run_they_act_as_one_lane(collective):
    x, seed = torch.randn(3, 2, requires_grad=True), torch.randn(3, 2)
    y = collective(x)
    assert torch.equal(y, x)
    assert y.data_ptr() != x.data_ptr()
    assert torch.equal(torch.autograd.grad(y, x, seed)[0], seed)
    assert samestep.lane()[:2] == (0, 1)


def in_each_lane(fn, size=3, lanes=3):
    """The `repr` of what `fn(lane index)` gives in each lane."""
    run = samestep.Run(lanes=lanes)

    def score(_):
        return {"seen": samestep.Cat([repr(fn(samestep.lane().index))])}

    return run.evaluate(score, [run.split(torch.zeros(size))])["seen"]


def test_lane_says_where_its_part_lies():
    seen = same_everywhere(in_each_lane, lambda _: tuple(samestep.lane()), 6, 4)
    assert seen == ["(0, 4, 0, 2)", "(1, 4, 2, 2)", "(2, 4, 4, 1)", "(3, 4, 5, 1)"]


def test_scalars_integers_booleans_and_complex_numbers():
    def fn(lane):
        number = torch.tensor(lane + 1)
        return [
            samestep.all_reduce(number + 2**60).item(),
            samestep.all_reduce(number, "mean").item(),
            samestep.all_reduce(number, "min").tolist(),
            samestep.all_gather(number).tolist(),
            samestep.all_reduce(number > 1).item(),
            samestep.all_reduce(number > 2, "max").item(),
            samestep.all_reduce((number * (1 + 1j)).conj()).item(),
            samestep.broadcast(number.bfloat16(), 2),
        ]

    last = torch.tensor(3, dtype=torch.bfloat16)
    expected = [3 * 2**60 + 6, 2.0, 1, [1, 2, 3], 2, True, 6 - 6j, last]
    assert same_everywhere(in_each_lane, fn) == [repr(expected)] * 3


def test_each_lane_may_edit_its_result():
    def fn(lane):
        total = samestep.all_reduce(torch.ones(())).add_(lane)
        copy = samestep.broadcast(torch.ones(())).add_(lane)
        samestep.all_reduce(torch.zeros(()))
        return total.item(), copy.item()

    assert same_everywhere(in_each_lane, fn) == ["(3.0, 1.0)", "(4.0, 2.0)", "(5.0, 3.0)"]


def test_a_sum_that_takes_huge_pages():
    def fn(lane):
        ramp = torch.arange(operations.LARGE_BYTES // 4 + 3, dtype=torch.int32)
        return torch.equal(samestep.all_reduce(ramp + lane), 3 * ramp + 3)

    assert results(2, in_each_lane, fn) == [["True"] * 3] * 2


def test_lanes_that_reach_a_gather_out_of_order_are_joined_in_order():
    def fn(lane):
        samestep.all_reduce(torch.ones(1), group={0, 2})
        return samestep.all_gather(torch.tensor(lane)).tolist()

    assert same_everywhere(in_each_lane, fn) == ["[0, 1, 2]"] * 3


def test_disjoint_groups_work_side_by_side():
    def fn(lane):
        return samestep.all_gather(torch.tensor(lane), group=range(lane % 2, 4, 2)).tolist()

    assert same_everywhere(in_each_lane, fn, 4, 4) == ["[0, 2]", "[1, 3]"] * 2


def test_all_to_all_takes_sizes_of_0_for_empty_lanes():
    def fn(lane):
        return samestep.all_to_all(torch.arange(3) + 10 * lane, [1, 2, 0]).tolist()

    assert same_everywhere(in_each_lane, fn, 2) == ["[0, 10]", "[1, 2, 11, 12]"]


def test_strides_do_not_depend_on_who_hosts_the_source():
    def fn(_):
        pooled = torch.ones(2, 1, 1, 3).permute(0, 3, 1, 2)
        return samestep.broadcast(pooled).stride()

    assert same_everywhere(in_each_lane, fn) == ["(3, 1, 1, 1)"] * 3


def gradient_of(fn, values):
    run = samestep.Run(lanes=3)
    weight = nn.Parameter(torch.tensor(values))
    run.track(weight=weight)
    run.backward(lambda _: fn(weight[samestep.lane().index]), run.split(torch.zeros(3)))
    return weight.grad.flatten().tolist()


def test_lanes_that_tie_for_the_maximum_share_its_gradient():
    found = same_everywhere(gradient_of, lambda x: samestep.all_reduce(x, "max"), [5.0, 1.0, 5.0])
    assert found == pytest.approx([0.5, 0, 0.5])


def test_a_lane_under_no_grad_is_a_constant_for_the_others():
    def fn(x):
        with torch.set_grad_enabled(samestep.lane().index != 1):
            total = samestep.all_reduce(x)
        assert total.requires_grad == (samestep.lane().index != 1)
        return total

    assert same_everywhere(gradient_of, fn, [1.0, 2.0, 3.0]) == pytest.approx([2 / 3, 0, 2 / 3])


def test_a_gathered_table_takes_sparse_gradients():
    def fn(x):
        return F.embedding(torch.tensor([2]), samestep.all_gather(x[None]), sparse=True).square()

    assert same_everywhere(gradient_of, fn, [[1.0], [2.0], [3.0]]) == pytest.approx([0, 0, 6])


def test_a_compiled_function_may_call_them():
    def fn(x):
        return torch.compile(lambda x: samestep.all_reduce(x * 2).square(), backend="eager")(x)

    assert results(2, gradient_of, fn, [1.0, 2.0, 3.0]) == [pytest.approx([48] * 3)] * 2


@pytest.mark.parametrize("inplace", [False, True])
def test_all_reduce_relu_sums_over_its_group(inplace):
    def fn(x):
        given = x * 1
        total = AllReduceReLU([0, 1], inplace)(given)
        assert torch.equal(given, F.relu(x) if inplace else x)
        assert total.tolist() == ([5, 0] if samestep.lane().index == 2 else [4, 4])
        return total.sum()

    found = same_everywhere(gradient_of, fn, [[1.0, -2.0], [3.0, 4.0], [5.0, -6.0]])
    assert found == pytest.approx([2 / 3, 0, 2 / 3, 2 / 3, 1 / 3, 0])
