"""The simulation gives the CPU's values, and catches what it claims to."""

import copy
import os
import subprocess
import sys
import threading
from datetime import timedelta
from pathlib import Path

import processes
import pytest
import simulation
import torch
import torch.distributed as dist
from torch import nn
from torch.nn import functional

BRIEFLY = timedelta(milliseconds=100)


def simulated(count, function):
    def child():
        torch.set_num_threads(1)
        simulation.install()
        if count > 1:
            torch.sim.set_device(int(os.environ["RANK"]))
            dist.init_process_group("gloo")
        return function()

    environment = {"SIMULATED_DEVICES": "3", "GLOO_SOCKET_IFNAME": "lo"}
    return processes.results(count, child, environment=environment)


def sim(*values):
    return torch.tensor(values, dtype=torch.float32, device="sim")


def trained(where, optimizer, **options):
    torch.manual_seed(0)
    model = nn.Sequential(
        *(nn.Embedding(9, 6), nn.Conv2d(2, 3, 3), nn.BatchNorm2d(3), nn.GELU(), nn.MaxPool2d(2)),
        *(nn.Flatten(), nn.LayerNorm(12), nn.Linear(12, 4)),
    )
    model = copy.deepcopy(model.to(where))
    optimizer = optimizer(model.parameters(), lr=0.1, **options)
    for _ in range(2):
        inputs, targets = torch.randint(9, (5, 2, 6)), torch.randint(4, (5,))
        optimizer.zero_grad()
        functional.cross_entropy(model(inputs.to(where)), targets.to(where)).backward()
        optimizer.step()
    return [each.tolist() for each in model.state_dict().values()]


def test_training_gives_the_bits_of_the_cpu():
    def check():
        for optimizer in torch.optim.SGD, torch.optim.Adam, torch.optim.AdamW:
            for options in {"foreach": False}, {"foreach": True}, {"fused": True}:
                expected = trained("cpu", optimizer, **options)
                assert trained("sim:1", optimizer, **options) == expected, (optimizer, options)

    simulated(1, check)


def test_the_device_has_the_rules_of_cuda():
    def check():
        ones = torch.ones(64, device="sim")
        assert type(ones) is torch.Tensor
        assert ones[1:].view(torch.uint8).data_ptr() == ones.data_ptr() + 4
        assert (ones * torch.tensor(2.0))[torch.tensor([0])].tolist() == [2]
        for other in "cpu", "sim:1":
            with pytest.raises(RuntimeError, match="same device"):
                ones + torch.ones(64, device=other)
        with pytest.raises(TypeError, match="numpy"):
            ones.numpy()
        with pytest.raises(RuntimeError, match="overflow"):
            torch.full((), 65536.0, dtype=torch.half, device="sim")
        with torch.autocast("sim", torch.bfloat16):
            assert functional.linear(ones, ones).dtype == torch.bfloat16

        on_cpu, on_device = torch.get_rng_state(), torch.sim.get_rng_state()
        first, second = functional.dropout(ones), functional.dropout(ones)
        torch.sim.set_rng_state(on_device)
        assert functional.dropout(ones).tolist() == first.tolist() != second.tolist()
        assert torch.equal(torch.get_rng_state(), on_cpu)

        ones.requires_grad_().register_hook(lambda gradient: 1 / 0)
        with pytest.raises(ZeroDivisionError):
            ones.sum().backward()

    simulated(1, check)


def test_waits_are_counted_and_needed():
    def check():
        with simulation.counting() as counts:
            values = sim(1, 2)
            torch._foreach_mul_([values[:1], values[1:]], values.sum())
            earlier = torch.sim.current_stream().record_event()
            host = values.to("cpu", non_blocking=True)
            assert earlier.query() and host.isnan().all()
            torch.sim.current_stream().record_event().synchronize()
            assert host.tolist() == [3, 6]
            assert values[0]
        assert counts.waits == ["copy_to_device", "Event.synchronize", "item"]
        assert counts.launches[:4] == ["copy_to_device", "sum", "_foreach_mul_", "copy_to_host"]
        assert counts.bytes_to_host == 8

        simulation.stall()
        assert earlier.query() and not torch.sim.current_stream().record_event().query()
        waiter = threading.Thread(target=values.tolist, daemon=True)
        waiter.start()
        waiter.join(0.1)
        assert waiter.is_alive()

    simulated(1, check)


def test_collectives_give_their_values_at_the_wait():
    def check():
        rank, group = dist.get_rank(), dist.new_group(backend="strict")
        sent, received = sim(*[rank] * 3), sim(*[0] * 3 * rank)
        with simulation.counting() as counts:
            work = dist.all_to_all_single(received, sent, [rank] * 3, [0, 1, 2], group, True)
            assert simulation.memory.on_host(received).isnan().all()
            work.wait()
        assert (counts.launches, counts.waits) == (["all_to_all_single"], [])
        assert received.tolist() == sorted([0, 1, 2] * rank)
        assert simulation.sent_bytes() == {peer: 4 * peer for peer in (1, 2) if peer != rank}

        total, parts = sim(rank + 1), [sim(0) for _ in range(3)]
        dist.all_gather(parts, total, group)
        dist.all_reduce(total, group=group)
        dist.broadcast(sent, 2, group)
        dist.barrier(group)
        assert torch.cat([*parts, total, sent]).tolist() == [1, 2, 3, 6, 2, 2, 2]

        pair = dist.new_group([0, 2], backend="strict")
        if rank != 1:
            (dist.recv if rank else dist.send)(parts[rank], 2 - rank, pair, tag=rank)
            assert parts[rank].item() == 1
        dist.destroy_process_group()

    simulated(3, check)


def test_calls_that_nccl_would_get_wrong_raise():
    def check():
        rank = dist.get_rank()
        groups = [dist.new_group(backend="strict") for _ in range(3)]
        group = groups.pop()
        for tensor in torch.ones(2), sim(1, 2, 3)[::2], sim(1).short():
            with pytest.raises((ValueError, TypeError)):
                dist.all_reduce(tensor, group=group)
        with pytest.raises(dist.DistBackendError, match="Mismatch"):
            dist.all_reduce(sim(*range(rank + 1)), group=group)
        sent = sim(1, 2)
        work = dist.all_to_all_single(sim(0, 0), sent, group=group, async_op=True)
        sent.zero_()
        with pytest.raises(dist.DistBackendError, match="changed before wait"):
            work.wait()
        with pytest.raises(dist.DistBackendError, match="Duplicate GPU detected"):
            dist.all_reduce(sent.to("sim:0"), group=group)
        with pytest.raises(dist.DistBackendError, match="different order"):
            dist.all_reduce(sent, group=groups[rank])
        simulation.fail_transfers("cable cut")
        with pytest.raises(dist.DistBackendError, match="cable cut"):
            dist.barrier(group)

    simulated(2, check)


def test_destroying_waits_for_peers_and_aborting_does_not():
    def check():
        group = dist.new_group(backend="strict")
        if dist.get_rank():
            simulation.stall_transfers()
        work = dist.all_reduce(sim(1), group=group, async_op=True)
        for _ in range(2):
            with pytest.raises(RuntimeError, match="timed out"):
                work.wait(BRIEFLY)
        assert not work.is_completed()
        if dist.get_rank():
            destroyer = threading.Thread(target=dist.destroy_process_group, args=[group])
            destroyer.daemon = True
            destroyer.start()
            destroyer.join(0.2)
            assert destroyer.is_alive()
        dist.barrier()
        if not dist.get_rank():
            dist.distributed_c10d._abort_process_group(group)

    simulated(2, check)


def test_distributed_data_parallel_averages_gradients():
    def check():
        model = nn.Linear(1, 1).to("sim")
        group = dist.new_group(backend="strict")
        wrapped = nn.parallel.DistributedDataParallel(model, process_group=group)
        for _ in range(3):
            model.zero_grad()
            wrapped(sim(dist.get_rank() + 1)).backward()
        return model.weight.grad.item()

    assert simulated(2, check) == [1.5, 1.5]


def test_the_interpreter_exits_cleanly():
    """The harness's children leave by `os._exit`, which would hide a crash in finalization."""
    script = (
        "import torch, simulation; simulation.install();"
        "torch.ones(2, device='sim', requires_grad=True).sum().backward()"
    )
    subprocess.run(
        [sys.executable, "-c", script], cwd=Path(__file__).parents[1] / "support", check=True
    )
