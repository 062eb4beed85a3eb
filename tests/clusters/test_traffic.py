"""What a step sends, when it sends it, and the formulas of docs/clusters.md."""

import contextlib
import math
import os
import socket
from pathlib import Path

import pytest
import test_same_bits
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from processes import Job, results, same_everywhere

import samestep
from samestep import partition
from samestep.parallel import early
from samestep.parallel import topology as tree


def count_a_step():
    run = samestep.Run(lanes=int(os.environ["WORLD_SIZE"]), threads=1)
    model = torch.nn.Linear(512, 512, bias=False)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    run.track(model=model)
    batch = run.split(torch.randn(run.lanes, 512))
    transport = run._session.transport
    counts = []
    for _ in range(2):
        run.step(lambda x: model(x).mean(), batch, optimizer)
        counts.append((transport.peers.sent_bytes, transport.peers.sent_messages))
    return [after - before for before, after in zip(*counts, strict=True)]


@pytest.mark.parametrize("count", [2, 3, 5, 16])
def test_bytes_and_messages_follow_the_formulas(count):
    size = 512 * 512 * 4
    ring = 2 * size * (count - 1) / count
    buckets = math.ceil(size / count / 2**19)
    expected = (count - 1) * 2 * buckets + 2 * math.ceil(math.log2(count))
    if count == 2:  # a pair swaps a small gradient whole, and meets once
        expected = size // 2**19 + 1
    for sent, messages in results(count, count_a_step, transport="network"):
        assert sent == pytest.approx(ring + 1024 * (count - 1), rel=0.002)
        assert sent <= 1.1 * ring
        assert messages == expected


@pytest.mark.parametrize("lanes", [2, 7, 8])
def test_gradients_leave_while_backward_still_runs(lanes):
    def train():
        run = samestep.Run(lanes=lanes)
        model = torch.nn.Sequential(*(torch.nn.Linear(600, 600) for _ in range(4)))
        optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
        run.track(model=model)
        peers, seen = getattr(run._session.transport, "peers", None), []
        if peers:
            before = peers.sent_bytes
            model[0].weight.register_hook(lambda _: seen.append(peers.sent_bytes - before))
        run.step(lambda x: model(x).mean(), run.split(torch.randn(lanes, 600)), optimizer)
        return seen[-1:], samestep.digest(model)

    [(_, expected)] = results(1, train)
    for [sent], digest in results(2, train, transport="network"):
        assert sent > 1e6
        assert digest == expected


@pytest.mark.parametrize(
    ("lanes_s", "transfer_s", "pays"), [(0.2, 0.1, True), (0.2, 0.01, False), (0.002, 0.001, False)]
)
def test_early_sends_go_on_only_where_a_transfer_takes_long(lanes_s, transfer_s, pays):
    trial, said = early.Trial(), []
    for step in range(4):
        said.append(trial.says_early)
        trial.observe(lanes_s, transfer_s if step == 1 else 0.0)
    assert said == [True, False, pays, pays]


def test_a_backward_that_differentiates_a_parameter_itself_is_not_sent_early():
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


@settings(derandomize=True, max_examples=200, deadline=None)
@given(st.lists(st.integers(1, 5), min_size=1, max_size=5), st.integers(0, 20), st.data())
def test_summing_by_host_follows_the_one_tree(counts, spare_lanes, data):
    lanes = sum(counts) + spare_lanes
    hosts = [range(sum(counts[:i]), sum(counts[: i + 1])) for i in range(len(counts))]

    def merged(sums, merges):
        sums = list(sums)
        for left, right in merges:
            sums[left] = (sums[left], sums[right])
        return sums

    def subtree(block):
        leaves = [range(i, i + 1) for i in range(len(block))]
        return merged(block, partition.merges(leaves))[0]

    rank = data.draw(st.integers(0, sum(counts) - 1))
    inbox = []
    for index, host in enumerate(hosts):
        plan = tree.plan(lanes, hosts, host.start)
        table = [subtree(block) for each in host for block in plan.blocks[each]]
        sums = merged(table, plan.host_merges)
        inbox += table if rank in host else [sums[head] for head in plan.heads[index]]
    assert merged(inbox, tree.plan(lanes, hosts, rank).merges)[0] == subtree(range(lanes))
