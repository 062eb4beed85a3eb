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


@pytest.mark.parametrize("layers", [1, 6])
def test_a_sharded_step_makes_three_transfers_a_unit_whatever_its_tensors(layers):
    def transfers():
        run = accelerator.start(kind="sim", lanes=2)
        with torch.device("meta"):
            blocks = [Block(*(nn.Linear(8, 8) for _ in range(layers))) for _ in range(4)]
        model = run.shard(nn.Sequential(*blocks), units=Block)
        optimizer = torch.optim.AdamW(model.parameters())
        run.track(model=model, optimizer=optimizer)
        batch = run.split(torch.randn(4, 8))
        with patch.object(Transfers, "all_to_all", autospec=True) as calls:
            calls.side_effect = all_to_all
            for _ in range(3):
                calls.reset_mock()
                run.step(lambda x: model(x).square().mean(), batch, optimizer, clip=1.0)
        return calls.call_count

    class Block(nn.Sequential):
        pass

    all_to_all = Transfers.all_to_all
    # Forward, backward and the sum; and the step's two all-gathers of figures.
    assert all(4 < each <= 3 * 4 + 2 for each in results(2, transfers))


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
