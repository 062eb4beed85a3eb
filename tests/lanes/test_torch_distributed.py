"""torch.distributed inside `fn` gives what it gives on as many ranks as there are lanes."""

import os
import threading

import pytest
import torch
import torch.distributed as dist
import torch.nn.functional as F
from processes import Job, failure, results, same_everywhere
from torch import nn
from torch.distributed import ReduceOp

import samestep


def every_call():
    """What this rank gets from each call. Whole numbers make every order of a sum exact."""
    import torch.distributed._functional_collectives as functional

    rank, size, got = dist.get_rank(), dist.get_world_size(), {}

    def mine(*shape):
        return (torch.arange(torch.Size(shape).numel()).view(shape) * (rank + 2) % 7 + 1).double()

    def blanks(*shape):
        return [torch.zeros(shape).double() for _ in range(size)]

    got["place"] = rank, size, dist.is_initialized(), dist.get_backend()
    for op in ["SUM", "PRODUCT", "MIN", "MAX", "BAND", "BOR", "BXOR"]:
        got[op] = mine(3).long() if op[0] == "B" else mine(2, 3)
        dist.all_reduce(got[op], getattr(ReduceOp, op))
    got["scalar"], got["complex"] = torch.tensor(rank), mine(2) * 1j
    dist.all_reduce(got["scalar"], async_op=True).wait()
    dist.all_reduce(got["complex"], async_op=True).get_future().wait()
    dist.broadcast(got.setdefault("broadcast", mine(3)), src=2)
    dist.reduce(total := mine(3), dst=1)
    got["reduce"] = total if rank == 1 else None
    dist.all_gather(got.setdefault("all_gather", blanks(2, 2)), mine(2, 2))
    dist.all_gather_into_tensor(got.setdefault("into", torch.zeros(2 * size).double()), mine(2))
    dist.gather(mine(2), got.setdefault("gather", blanks(2) if rank == 3 else None), dst=3)
    parts = list(mine(size, 2)) if rank == 1 else None
    dist.scatter(got.setdefault("scatter", torch.zeros(2).double()), parts, src=1)
    dist.reduce_scatter_tensor(got.setdefault("rs", torch.zeros(2).double()), mine(2 * size))
    dist.reduce_scatter(got.setdefault("rs list", torch.zeros(2).double()), list(mine(size, 2)))
    dist.all_to_all_single(got.setdefault("even", torch.zeros(size).double()), mine(size))
    got["uneven"] = torch.zeros(size * (rank + 1)).double()
    dist.all_to_all_single(got["uneven"], mine(10), [rank + 1] * size, [1, 2, 3, 4])
    dist.all_gather_object(got.setdefault("objects", [None] * size), "lane" * rank)
    dist.broadcast_object_list(got.setdefault("object", [rank]), src=3)
    dist.barrier()
    dist.monitored_barrier()

    got["ring"] = torch.zeros(3).double()
    receive = dist.P2POp(dist.irecv, got["ring"], (rank - 1) % size)
    for work in dist.batch_isend_irecv(
        [receive, dist.P2POp(dist.isend, mine(3), (rank + 1) % size)]
    ):
        work.wait()
    got["pair"] = mine(2)
    dist.recv(got["pair"], rank - 1) if rank % 2 else dist.send(got["pair"], rank + 1)

    groups = dist.new_group([0, 2]), dist.new_group([3, 1])
    own, other = groups[rank % 2], groups[1 - rank % 2]
    got["group"] = dist.get_rank(own), dist.get_world_size(own), dist.get_process_group_ranks(own)
    got["outside"] = dist.get_rank(other), other == dist.GroupMember.NON_GROUP_MEMBER
    dist.all_reduce(got.setdefault("group sum", mine(3)), group=own)
    dist.all_reduce(got.setdefault("untouched", mine(3)), group=other)
    dist.broadcast(got.setdefault("group src", mine(3)), src=2 + rank % 2, group=own)
    got["functional, in a group"] = functional.all_reduce(mine(3), "max", own) + 0
    dist.destroy_process_group(own)
    dist.all_reduce(got.setdefault("pairs", mine(3)), group=dist.new_subgroups(2)[0])
    got["functional"] = [
        functional.all_reduce(mine(3), "sum", dist.group.WORLD) + 0,
        functional.all_gather_tensor(mine(3), 0, dist.group.WORLD) + 0,
        functional.reduce_scatter_tensor(mine(size), "sum", 0, dist.group.WORLD) + 0,
        functional.all_to_all_single(mine(size), None, None, dist.group.WORLD) + 0,
    ]
    return [f"{name}: {value}" for name, value in got.items()]


def in_lanes(function, lanes=4, rows=None):
    with samestep.Run(lanes=lanes) as run:
        batch = run.split(torch.zeros(rows or lanes))
        return run.evaluate(lambda _: {"got": samestep.Cat(function())}, batch)["got"]


def test_every_call_gives_what_it_gives_on_real_ranks():
    def on_ranks():
        dist.init_process_group("gloo")
        got = every_call()
        dist.destroy_process_group()
        return got

    expected = [line for lines in results(4, on_ranks) for line in lines]
    assert same_everywhere(in_lanes, every_call) == expected


def count():
    total = torch.ones(())
    dist.all_reduce(total, ReduceOp.SUM, dist.new_group(range(4)))
    return [dist.get_world_size(), int(total)]


def test_the_world_of_a_short_batch_is_the_lanes_that_have_samples():
    assert same_everywhere(in_lanes, count, 4, 3) == [3, 3] * 3


def test_one_lane_is_a_world_of_one():
    assert results(1, in_lanes, lambda: [dist.get_rank(), dist.get_world_size()], 1) == [[0, 1]]


def test_the_loop_and_other_threads_see_the_processes():
    def job():
        def size():
            return dist.get_world_size() if dist.is_initialized() else 0

        def fn(_):
            thread = threading.Thread(target=lambda: seen.append(size()))
            thread.start()
            thread.join()
            captured.append(dist.group.WORLD)

        seen, captured, method = [], [], vars(dist.ProcessGroup)["allreduce"]
        with samestep.Run(lanes=4) as run:
            run.ignore(captured)
            run.evaluate(fn, run.split(torch.zeros(4)))
            dist.all_reduce(total := torch.ones(()), group=captured[0])
            seen.append(size())
        return set(seen), int(total), vars(dist.ProcessGroup)["allreduce"] is method

    assert results(1, job) == [({0}, 1, True)]
    assert results(2, job) == [({2}, 2, True)] * 2


def test_a_default_group_that_was_captured_outside_fn_means_all_lanes():
    def job():
        run = samestep.Run(lanes=4)
        world = dist.group.WORLD  # as torch.distributed.nn does when it is imported

        def fn(_):
            dist.all_reduce(total := torch.ones(()), group=world)
            return {
                "got": samestep.Cat([dist.get_rank(world), dist.get_world_size(world), int(total)])
            }

        return run.evaluate(fn, run.split(torch.zeros(4)))["got"]

    assert same_everywhere(job) == [each for lane in range(4) for each in (lane, 4, 4)]


def with_a_group_of_processes(lanes):
    run = samestep.Run(lanes=lanes)
    group = dist.new_group([0, 1])

    def fn(_):
        dist.all_reduce(total := torch.ones(()), group=group)
        return {"total": total}

    return run.evaluate(fn, run.split(torch.zeros(lanes)))["total"]


def test_a_group_of_processes_works_only_where_each_has_one_lane():
    assert results(2, with_a_group_of_processes, 2) == [2, 2]
    assert "run.lanes_as_ranks()" in failure(2, with_a_group_of_processes, 4)


def test_a_module_can_be_built_for_the_lanes():
    def job():
        run = samestep.Run(lanes=4)
        with run.lanes_as_ranks():
            size, group = dist.get_world_size(), dist.new_group([1, 2])
            dist.barrier()
            with pytest.raises(samestep.SamestepError, match="no lane runs"):
                dist.all_reduce(torch.ones(1))

        def fn(_):
            dist.all_reduce(total := torch.ones(1), group=group)
            return {"totals": samestep.Cat(total)}

        return size, run.evaluate(fn, run.split(torch.zeros(4)))["totals"].tolist()

    assert same_everywhere(job) == (4, [1, 2, 2, 1])


def test_gradients_between_lanes_of_unequal_counts_are_the_whole_batch_s():
    def job():
        from torch.distributed.nn.functional import all_reduce

        run = samestep.Run(lanes=3)
        model, x, mask = nn.Linear(2, 1).double(), torch.randn(3, 4, 2).double(), torch.ones(3, 4)
        mask[0, 1:] = mask[1, 3:] = 0
        run.track(model=model)

        def fn(part):
            h, kept = model(part[0])[..., 0], part[1].bool()
            return samestep.Mean((h * all_reduce(h))[kept].mean(), kept.sum())

        run.backward(fn, run.split((x, mask)))
        h = model(x)[..., 0]
        (expected,) = torch.autograd.grad((h * h.sum(0))[mask.bool()].mean(), model.weight)
        torch.testing.assert_close(model.weight.grad, expected, rtol=0, atol=1e-12)
        return model.weight.grad.tolist()

    same_everywhere(job)


def stepping(forward, model=lambda: nn.Linear(2, 2), lanes=2):
    run, model = samestep.Run(lanes=lanes), model()
    run.track(model=model)
    for _ in range(2):
        run.backward(lambda x: forward(model(x)).mean(), run.split(torch.randn(4, 2)))


def test_only_check_names_the_call_that_keeps_a_dropped_gradient():
    def summed(h):
        dist.all_reduce(h := F.relu(h))
        return h

    def gathered_without_gradient(h):
        dist.all_gather([torch.empty_like(h) for _ in range(2)], h.detach())
        return h

    def checked(forward):
        def noting(h):
            os.environ["SAMESTEP_CHECK"] = ""
            return forward(h)

        stepping(noting)

    output = "".join(each.output for each in Job(2, checked, summed).wait())
    assert output.count("samestep.all_reduce(x)") == 1 and f"{__file__}:" in output
    assert "gradient" not in Job(1, checked, gathered_without_gradient).wait()[0].output
    assert "gradient" not in Job(1, stepping, summed).wait()[0].output


def test_a_rank_that_is_kept_while_building_is_refused():
    def is_main():
        return dist.get_rank() == 0

    def script():
        layer = nn.Identity()
        with samestep.Run(lanes=2) as run, run.lanes_as_ranks():
            if is_main():
                print(f"rank {dist.get_rank()}")
            dist.broadcast_object_list([1])
            for read in (lambda: dist.get_rank(), is_main):
                with pytest.raises(samestep.SamestepError, match=r"rank is used .*--ranks"):
                    layer.rank = read()

    assert [each.error for each in Job(1, script).wait()] == [""]


MISTAKES = {
    "give any of 0 to 1": lambda h: dist.new_group([0, 2]),
    "lane 1: has returned": lambda h: h if dist.get_rank() else dist.barrier(),
    "lanes_as_ranks": lambda h: dist.all_gather([torch.empty_like(h)] * 4, h.detach()),
    "lane 0: recv": lambda h: dist.recv(h.detach(), 1 - dist.get_rank()),
    "compiler.disable": lambda h: torch.compile(lambda h: h * dist.get_rank(), backend="eager")(h),
}


@pytest.mark.parametrize("text", MISTAKES)
def test_a_mistake_is_explained(text):
    assert text in failure(1, stepping, MISTAKES[text])


def test_torch_s_sync_batch_norm_on_a_cpu_names_ours_unless_there_is_one_lane():
    arguments = torch.sin, lambda: nn.SyncBatchNorm(2)
    assert "samestep.nn.convert_sync_batchnorm" in failure(1, stepping, *arguments)
    results(1, stepping, *arguments, 1)
