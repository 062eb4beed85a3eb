"""What a step costs on the simulated device, beyond the model's own work."""

import copy
import dataclasses
import pickle
from unittest.mock import patch

import accelerator
import pytest
import torch
from processes import Job, results
from torch import nn

import samestep
from samestep.comm.transfers import Transfers

pytestmark = accelerator.needs_simulation


def costs(blocks, lanes, edit=False):
    """The counts of a step, and of one lane's forward and backward pass in plain PyTorch."""
    import simulation

    run = accelerator.start(kind="sim", lanes=lanes)
    layers = [each for _ in range(blocks) for each in (nn.Linear(64, 64), nn.BatchNorm1d(64))]
    model = nn.Sequential(*layers).to(run.device)
    plain, optimizer = copy.deepcopy(model), torch.optim.AdamW(model.parameters())
    with simulation.counting() as in_track:
        run.track(model=model, optimizer=optimizer)
    assert in_track.bytes_to_host == 0
    batch = run.split(torch.randn(2 * lanes, 64))
    for _ in range(3):
        with simulation.counting() as ours:
            if edit:
                model[0].weight.detach().clamp_(-0.1, 0.1)
            run.step(lambda x: model(x).square().mean(), batch, optimizer, clip=1.0)
    x = torch.randn(2, 64).to(run.device)
    with simulation.counting() as theirs:
        plain(x).square().mean().backward()
    return ours, theirs


@pytest.mark.parametrize(("count", "lanes"), [(1, 1), (1, 4), (2, 2), (4, 4)])
@pytest.mark.parametrize("blocks", [2, 53])
def test_a_step_adds_a_fixed_number_of_launches_whatever_the_layers(count, lanes, blocks):
    for ours, theirs in results(count, costs, blocks, lanes):
        hosted = lanes // count
        added = len(ours.launches) - hosted * len(theirs.launches)
        assert added <= 78 + 2 * hosted, ours.launches
        assert ours.waits == ["Event.synchronize"]  # for the step before
        assert ours.bytes_to_host <= 1024


def sharded_transfers(layers, lanes, per_host=None, free_bytes=None):
    """Of a step with four units: its transfers, its bytes to other hosts, and the result."""
    import simulation

    class Block(nn.Sequential):
        pass

    run = accelerator.start(kind="sim", lanes=lanes, per_host=per_host)
    if free_bytes is not None:
        torch.sim.mem_get_info = lambda device: (free_bytes, free_bytes)
    with torch.device("meta"):
        blocks = [Block(*(nn.Linear(64, 64) for _ in range(layers))) for _ in range(4)]
    model = run.shard(nn.Sequential(*blocks), units=Block)
    optimizer = torch.optim.AdamW(model.parameters())
    run.track(model=model, optimizer=optimizer)
    batch, all_to_all = run.split(torch.randn(2 * lanes, 64)), Transfers.all_to_all
    with patch.object(Transfers, "all_to_all", autospec=True, side_effect=all_to_all) as calls:
        for _ in range(4):
            calls.reset_mock()
            before = simulation.sent_bytes()
            run.step(lambda x: model(x).square().mean(), batch, optimizer, clip=1.0)
    sent, host = simulation.sent_bytes() - before, per_host or 1
    across = sum(size for rank, size in sent.items() if rank // host != run.rank // host)
    return calls.call_count, across, samestep.digest(model)


@pytest.mark.parametrize("layers", [1, 6])
def test_a_sharded_step_makes_three_transfers_a_unit_whatever_its_tensors(layers):
    # Forward, backward and the sum; and the step's two all-gathers of figures.
    assert all(4 < each <= 3 * 4 + 2 for each, _, _ in results(2, sharded_transfers, layers, 2))


def test_a_unit_is_gathered_once_for_all_lanes_if_there_is_room():
    size = 4 * 65 * 64 * 4
    roomy, full = (results(2, sharded_transfers, 1, 6, None, free) for free in (1 << 30, size))
    assert roomy[0][2] == full[0][2]
    # In halves of the model: one gather and three lanes' gradients; or two gathers for each lane,
    # less the backward ones of the first and the last unit.
    assert sum(each[1] for each in roomy) == pytest.approx((1 + 3) * size, rel=0.05)
    assert sum(each[1] for each in full) == pytest.approx((3 * 1.5 + 3) * size, rel=0.05)


def test_sharded_weights_and_gradients_cross_to_a_host_once():
    by_host, flat = (results(4, sharded_transfers, 1, 4, per_host) for per_host in (2, None))
    assert by_host[0][2] == flat[0][2]
    # Each of the two hosts gets the other's half for one and a half gathers, and for one sum.
    assert sum(each[1] for each in by_host) == pytest.approx(2.5 * 4 * 65 * 64 * 4, rel=0.07)


def test_an_edit_of_a_weight_is_compared_on_the_device():
    for ours, _ in results(2, costs, 8, 2, True):
        assert ours.waits == ["Event.synchronize"]
        assert ours.bytes_to_host <= 1024


def test_a_result_waits_once_when_it_is_read_and_is_then_a_plain_record():
    def read():
        import simulation

        run = accelerator.start(kind="sim")
        model = nn.Linear(2, 1).to(run.device)
        run.track(model=model)
        optimizer = torch.optim.SGD(model.parameters(), lr=0.1)

        def step():
            batch = run.split(torch.ones(4, 2))
            return run.step(lambda x: {"loss": model(x).mean(), "x": x}, batch, optimizer)

        result = step()
        with simulation.counting() as counts:
            fields = dataclasses.asdict(result)
            assert result == samestep.Result(**fields) and f"{result:.1f}"
        assert counts.waits == ["Event.synchronize"]
        assert [type(each) for each in fields.values()] == [float, dict, float, bool]
        assert pickle.loads(pickle.dumps(step())).metrics == {"x": 1.0}

    results(1, read)


def test_an_evaluation_waits_only_for_earlier_batches():
    def waits():
        import simulation

        run = accelerator.start(kind="sim", lanes=4)
        loader, seen = run.loader(torch.arange(24.0), 8), []
        run.ignore(seen)
        with simulation.counting() as counts:
            scores = run.evaluate(lambda x: seen.append(len(counts.waits)) or {"x": x}, loader)
        return scores, seen[::2], counts.waits

    assert results(2, waits)[0] == ({"x": 11.5}, [0, 0, 1], ["Event.synchronize"] * 3)


def test_a_mixed_device_operation_fails():
    def mix():
        run = accelerator.start(kind="sim")
        model = nn.Linear(2, 2).to(run.device)
        run.track(model=model)
        run.backward(lambda x: (model(x) + torch.ones(2)).mean(), run.split(torch.ones(4, 2)))

    assert "same device" in Job(1, mix).wait()[0].error
