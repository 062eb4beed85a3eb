"""One suite for every transport, and how one is chosen.

"strict" is the simulated device with its backend, which behaves as NCCL does. With "staged" the
processes share that device.
"""

import os
import signal
import stat
import time
from pathlib import Path

import accelerator
import pytest
import torch
from processes import Job, failure, results

import samestep
from samestep.base import partition
from samestep.base.errors import PeerError
from samestep.comm import shared
from samestep.comm.membership import Membership
from samestep.parallel import state
from samestep.parallel.reducer import GradientReport, Reducer

ON_A_DEVICE = [pytest.param(n, marks=accelerator.needs_simulation) for n in ("strict", "staged")]
SEVERAL = pytest.mark.parametrize("name", ["shared", "network", *ON_A_DEVICE])
EVERY = pytest.mark.parametrize("name", ["alone", "shared", "network", *ON_A_DEVICE])


def on_processes(script, name):
    results(1 if name == "alone" else 3, script)


def connect(name, per_host=None):
    if name in ("strict", "staged"):
        run = accelerator.start(kind="sim", per_host=per_host, shared=name == "staged", lanes=5)
        assert run.engine.comm.links.transfers.backend == {"staged": "gloo"}.get(name, name)
    else:
        accelerator.prepare("cpu", per_host)
        run = samestep.Run(lanes=5, transport="auto" if per_host and name == "shared" else name)
        assert run.transport.startswith(name)
    return run.engine.comm


def noise(size, *key):
    generator = torch.Generator().manual_seed(hash(key) % 2**31)
    return torch.randint(256, (size,), dtype=torch.uint8, generator=generator)


def assert_equal(found, expected):
    torch.testing.assert_close(found, expected, rtol=0, atol=0)


@EVERY
def test_an_all_gather_gives_everyone_every_payload_and_tensor(name):
    def brought(rank):
        tensors = [
            torch.arange(6.0).view(2, 3).T.requires_grad_() + rank,
            torch.tensor(rank == 1),
            torch.zeros(0, rank),
            torch.full((rank + 1,), 0.3, dtype=torch.bfloat16),
            torch.tensor([rank + 1j], dtype=torch.complex128).conj(),
        ]
        return {"text": "é\n" * 400 * rank, "numbers": [0.1 + rank, 2**70, float("inf")]}, tensors

    def script():
        comm = connect(name)
        payload, tensors = brought(comm.rank)
        tensors[1:] = [each.to(comm.device) for each in tensors[1:]]
        messages = comm.all_gather("hello", payload, tensors)
        assert len(messages) == comm.size
        for rank, message in enumerate(messages):
            assert message.payload == brought(rank)[0]
            assert [each.device for each in message.tensors] == [each.device for each in tensors]
            assert_equal([each.cpu() for each in message.tensors], brought(rank)[1])

    on_processes(script, name)


@EVERY
def test_messages_of_any_size_survive_a_slow_reader(name):
    sizes = [0, 1, 900, 960, 1024, 65_400, 1 << 16, 9_000_001, 3, 70_000]

    def script():
        comm = connect(name)
        count = comm.size
        for turn in range(2 * len(sizes)):
            size = [sizes[(turn + rank * turn) % len(sizes)] for rank in range(count)]
            mine = noise(size[comm.rank], turn, comm.rank)
            messages = comm.all_gather("bytes", turn, [mine.to(comm.device)])
            if turn % count == comm.rank:
                time.sleep(0.005)
            for rank, message in enumerate(messages):
                assert message.payload == turn
                assert torch.equal(message.tensors[0].cpu(), noise(size[rank], turn, rank))

    on_processes(script, name)


@pytest.mark.parametrize("spin", [False, True])
def test_the_barrier_keeps_many_quick_all_gathers_apart(spin):
    def script():
        comm = connect("shared")
        comm.links.shared.barrier.spin = spin
        for turn in range(200):
            payloads = [each.payload for each in comm.all_gather("turn", [turn, comm.rank])]
            assert payloads == [[turn, rank] for rank in range(5)]

    results(5, script)


@SEVERAL
@pytest.mark.parametrize(("count", "per_host"), [(2, 2), (3, 3), (3, 2), (4, 2)])
def test_buckets_are_summed_in_the_trees_order_and_reach_everyone(name, count, per_host):
    sizes = [3, 700_000, 0, 1_900_000, 65]

    def script():
        drawn = torch.randn(max(sizes) + 200_000, generator=torch.Generator().manual_seed(0))

        def gradient(turn, lane, index):
            start = 1001 * (100 * turn + 10 * lane + index)
            return drawn[start : start + sizes[index]] * 3**lane

        comm = connect(name, per_host)
        reducer = Reducer(
            [torch.zeros(size, device=comm.device) for size in sizes],
            Membership(5, comm.hosts, comm.rank, comm.device),
            comm,
        )
        for turn in range(2):
            reducer.begin()
            for lane in partition.share(5, count, comm.rank):
                # Each process has its own order, in which the buckets must not leave.
                for index in torch.arange(5).roll(comm.rank + turn).tolist():
                    reducer.add(lane, index, gradient(turn, lane, index).to(comm.device))
            reports = comm.payloads("step", reducer.flush())
            time.sleep(0.01 * (turn == comm.rank))
            reducer.finish([GradientReport(*each) for each in reports])
            for index, total in enumerate(reducer.gradients(1.0)):
                a, b, c, d, e = (gradient(turn, lane, index) for lane in range(5))
                assert torch.equal(total.cpu(), (a + b) + (c + d) + e)

    results(count, script)


@EVERY
def test_relay_and_broadcast_copy_more_than_fits_in_a_round(name):
    def held(rank):
        large = noise(5_000_000, rank).view(torch.int32)
        return [large, noise(12, rank).view(3, 4).T, torch.tensor(rank), torch.zeros(0, 2)]

    def script():
        comm = connect(name)
        me, count = comm.rank, comm.size
        targets = [torch.zeros(900_000, dtype=torch.uint8) for _ in range(7)]
        moves = [
            state.Move(
                i % count,
                900_000,
                noise(900_000, i) if i % count == me else None,
                target if me != 1 else None,
            )
            for i, target in enumerate(targets)
        ]
        state.relay(comm, "moves", moves)
        for i, target in enumerate(targets):
            assert torch.equal(target, noise(900_000, i) * (me != 1))
        tensors = [each.to(comm.device) for each in held(me)]
        comm.broadcast(tensors)
        assert_equal([each.cpu() for each in tensors], held(0))

    on_processes(script, name)


@SEVERAL
def test_different_calls_are_listed_by_process(name):
    def script():
        comm = connect(name)
        with pytest.raises(samestep.SamestepError, match=r"process 0: step.*\n  process 1: save"):
            comm.all_gather("save" if comm.rank == 1 else "step")

    results(2, script)


@SEVERAL
def test_a_dead_peer_is_named_by_those_who_wait(name):
    def script():
        comm = connect(name)
        comm.all_gather("ready")
        if comm.rank == 1:
            os.kill(os.getpid(), signal.SIGKILL)
        with pytest.raises(PeerError, match=r"(?i)process 1"):
            comm.all_gather("step")
        os._exit(7)

    statuses = [each.status for each in Job(2, script).wait(30)]
    assert statuses == [7, -signal.SIGKILL]


def chosen(**options):
    run = samestep.Run(lanes=2, threads=1, **options)
    return run.transport, run.gather(run.rank)


def test_the_choice_is_automatic_and_can_be_forced():
    assert results(1, chosen)[0] == ("alone", [0])
    assert results(2, chosen)[0] == ("shared", [0, 1])
    assert results(2, lambda: chosen(transport="network"))[0] == ("network", [0, 1])
    assert "needs one process" in failure(2, chosen, transport="alone")


def without_shared_memory(method):
    def refuse(*_):
        raise PermissionError("not in this sandbox")

    setattr(shared.Arena, method, refuse)
    return chosen()


@pytest.mark.parametrize("method", ["create", "attach"])
def test_without_shared_memory_the_network_is_used_with_one_notice(method):
    main, other = Job(2, without_shared_memory, method).wait()
    assert main.value == other.value == ("network", [0, 1])
    assert main.output.count("not in this sandbox") == 1
    assert not other.output


def test_forced_shared_memory_does_not_fall_back():
    assert "Use transport='auto'" in failure(2, without_shared_memory, "attach", transport="shared")


def test_shared_memory_is_private_and_has_no_name_that_could_outlive_a_kill(tmp_path):
    def script():
        comm = connect("shared")
        reducer = Reducer(
            [torch.zeros(32)], Membership(2, comm.hosts, comm.rank, comm.device), comm
        )
        comm.all_gather("ready", None, [reducer.exchange.result, torch.zeros(100_000)])
        (tmp_path / str(comm.rank)).touch()
        time.sleep(60)

    job = Job(2, script)
    try:
        while len(list(tmp_path.iterdir())) < 2:
            assert all(each.is_alive() for each in job.processes), job.output(0)
            time.sleep(0.01)
        for process in job.processes:
            home = Path(f"/proc/{process.pid}")
            mapped = [line for line in (home / "maps").read_text().splitlines() if " rw-s " in line]
            assert any("/memfd:samestep-" in line for line in mapped)
            assert all(line.endswith("(deleted)") for line in mapped)
            files = [fd.stat() for fd in (home / "fd").iterdir() if "memfd:" in os.readlink(fd)]
            assert {(stat.S_IMODE(each.st_mode), each.st_nlink) for each in files} == {(0o600, 0)}
    finally:
        job.send(signal.SIGKILL)
    assert [each.status for each in job.wait()] == [-signal.SIGKILL] * 2
