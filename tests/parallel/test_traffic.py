"""What a step sends, when it sends it, and the formulas of docs/clusters.md."""

import contextlib
import socket
import time
from collections import Counter
from pathlib import Path
from types import SimpleNamespace

import accelerator
import pytest
import test_same_bits
import torch
import torch.distributed as dist
from processes import Job, results, same_everywhere

import samestep
from samestep.base import partition
from samestep.comm.communicator import Communicator, Links
from samestep.comm.membership import Membership
from samestep.comm.transfers import Transfers
from samestep.parallel import layout
from samestep.parallel.reducer import Reducer


def count_sends():
    """From now on: the bytes that this process gives the backend for each rank, and its calls."""
    sent, calls, all_to_all = Counter(), [], Transfers.all_to_all

    def counted(self, members, outputs, sources):
        sent.update({rank: each.nbytes for rank, each in zip(members, sources, strict=True)})
        del sent[dist.get_rank()]
        calls.append(members)
        return all_to_all(self, members, outputs, sources)

    Transfers.all_to_all = counted
    return sent, calls


@pytest.mark.parametrize("count", [2, 3, 5, 16])
def test_bytes_and_calls_follow_the_formulas(count):
    def count_a_step():
        run = samestep.Run(lanes=count, threads=1)
        model = torch.nn.Linear(512, 512, bias=False)
        run.track(model=model)
        (sent, calls), batch = count_sends(), run.split(torch.randn(count, 512))
        run.step(lambda x: model(x).mean(), batch, torch.optim.SGD(model.parameters()))
        return sent.total(), len(calls)

    ring = 2 * 512 * 512 * 4 * (count - 1) / count
    # There is one bucket. A pair swaps a small gradient whole, and all-gathers no weights.
    expected = pytest.approx(ring, rel=0.002), 1 if count == 2 else 2
    assert results(count, count_a_step, transport="network") == [expected] * count


@pytest.mark.parametrize(("hosts", "each"), [(2, 2), (4, 8), (128, 8)])
def test_on_gpus_a_host_sends_what_a_ring_would(hosts, each):
    def gradients_sent(rank):
        """GPT-2's gradient on the fake process group, and on a device that has no memory."""
        from torch.testing._internal.distributed.fake_pg import FakeStore

        size, device = hosts * each, torch.device("meta")
        dist.init_process_group("fake", rank=rank, world_size=size, store=FakeStore())
        ranks = [range(host * each, (host + 1) * each) for host in range(hosts)]
        parties = [one for one in ranks + partition.rails(ranks) if rank in one]
        groups = {tuple(one): dist.new_group(list(one)) for one in parties}

        class Groups(SimpleNamespace):
            def get(self, members, backend):
                return groups[tuple(members)]

        class FakeTransfers(Transfers):
            def _wait(self, work):
                """A call on the meta device returns nothing to wait for."""

            def _meet(self):
                """There is no other host."""

        network = SimpleNamespace(rank=rank, size=size)
        transfers = FakeTransfers(Groups(rank=rank), torch.device("cpu"), "nccl")
        comm = Communicator("network", device, Links(ranks, network, transfers, None))
        weights = torch.empty(124_000_000, device=device)
        reducer, (sent, _) = (
            Reducer([weights], Membership(size, comm.hosts, comm.rank, comm.device), comm),
            count_sends(),
        )
        reducer.begin()
        reducer.add(rank, 0, weights)
        reducer.exchange.join()
        reducer.unused = set()
        reducer.gradients(1.0)
        return (
            sum(count for peer, count in sent.items() if peer // each != rank // each)
            / weights.nbytes
        )

    first = sum(results(1, gradients_sent, rank)[0] for rank in range(each))
    assert first == pytest.approx(2 * (hosts - 1) / hosts, rel=0.1)


@pytest.mark.parametrize(
    ("lanes", "count", "per_host", "kind", "transport"),
    [
        (2, 2, 1, "cpu", "auto"),
        (7, 3, 3, "cpu", "network"),
        (8, 4, 2, "cpu", "auto"),
        pytest.param(4, 4, 2, "sim", "auto", marks=accelerator.needs_simulation),
    ],
)
def test_buckets_leave_while_backward_runs_despite_an_unused_layer(
    lanes, count, per_host, kind, transport
):
    def train():
        layout._GPU_BUCKET_BYTES = 4 << 20  # as the CPU's, so that a small model has several
        run = accelerator.start(kind=kind, per_host=per_host, lanes=lanes)
        model = torch.nn.Sequential(*(torch.nn.Linear(900, 900) for _ in range(8))).to(run.device)
        optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
        run.track(model=model)
        batch, (sent, _), seen = run.split(torch.randn(lanes, 900)), count_sends(), []

        def look(_):
            deadline = time.monotonic() + 20
            is_last = samestep.lane().index == partition.share(lanes, count, run.rank)[-1]
            if run.steps and is_last and run.world_size > 1:
                while not sent.total() and time.monotonic() < deadline:
                    time.sleep(0.01)
                seen.append(sent.total())

        model[0].weight.register_hook(look)
        for _ in range(2):
            sent.clear()
            run.step(lambda x: model[:-1](x).mean(), batch, optimizer)
        return seen, samestep.digest(model)

    [(_, expected)] = results(1, train)
    for [sent], digest in results(count, train, transport=transport):
        assert sent > 1e5
        assert digest == expected


def test_a_backward_that_differentiates_a_parameter_itself_gives_the_same_bits():
    def train():
        run = samestep.Run(lanes=2)
        model = torch.nn.Linear(8, 8)
        run.track(model=model)

        class Adjoint(torch.autograd.Function):
            @staticmethod
            def forward(ctx, x):
                return x.clone()

            @staticmethod
            def backward(ctx, gradient):
                with torch.enable_grad():
                    inner = model(gradient).square().sum()
                return gradient * torch.autograd.grad(inner, list(model.parameters()))[1]

        result = run.backward(
            lambda x: Adjoint.apply(model(x)).mean(), run.split(torch.randn(4, 8))
        )
        return result.grad_norm

    same_everywhere(train, layouts=[(1, "alone"), (2, "network")])


def test_an_error_that_one_process_catches_is_reported_and_doesnt_hang():
    def train():
        run = samestep.Run(lanes=2)
        model = torch.nn.Linear(8, 8)
        run.track(model=model)
        faults = [0] * run.rank

        def loss(x):
            return model(x).mean() * (1 / faults.pop() if faults else 1)

        for _ in range(2):
            with contextlib.suppress(ZeroDivisionError):
                run.backward(loss, run.split(torch.ones(4, 8)))

    assert "after 1 caught error(s)" in Job(2, train, transport="network").wait(30)[0].output


def test_sixteen_processes_give_the_same_digest():
    def train():
        run = samestep.Run(lanes=16)
        model = torch.nn.Sequential(torch.nn.Linear(8, 99), torch.nn.Dropout())
        optimizer = torch.optim.AdamW(model.parameters())
        run.track(model=model, optimizer=optimizer)
        for _ in run.range(100):
            run.step(lambda x: model(x).square().mean(), run.split(torch.randn(40, 8)), optimizer)
        return samestep.digest(model)

    assert results(16, train) == results(1, train) * 16


def test_the_backends_own_sum_is_close_and_says_what_it_gives_up():
    outcomes = Job(3, test_same_bits.train, transport="backend").wait()
    assert "gives up equal bits" in outcomes[0].output
    assert outcomes[0].value == outcomes[1].value == outcomes[2].value
    _, expected = results(1, test_same_bits.train)[0]
    assert outcomes[0].value[1][1] == pytest.approx(expected[1], rel=1e-4)


def test_a_run_on_one_host_listens_on_loopback_only():
    def listening():
        run = samestep.Run(lanes=2)
        run.reduce(1)
        pids = ["self", *Path("/proc/thread-self/children").read_text().split()]
        links = [fd.resolve().name for pid in pids for fd in Path(f"/proc/{pid}/fd").iterdir()]
        rows = [
            row.split()
            for table in Path("/proc/net").glob("tcp*")
            for row in table.read_text().splitlines()[1:]
        ]
        return [row[1] for row in rows if row[3] == "0A" and f"socket:[{row[9]}]" in links]

    addresses = [each.partition(":")[0] for each in results(2, listening)[0]]
    assert set(addresses) == {socket.inet_aton("127.0.0.1")[::-1].hex().upper()}
