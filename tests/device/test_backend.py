"""The choice of a device, and failures of a backend that behaves as NCCL does."""

import os
from datetime import timedelta

import accelerator
import pytest
import torch
import torch.distributed as dist
from processes import Job, results
from torch import nn

import samestep
from samestep.check import doctor
from samestep.comm import devices

pytestmark = accelerator.needs_simulation


def chosen(count, before=lambda: None):
    os.environ["SIMULATED_DEVICES"] = str(count)
    accelerator.prepare("sim", shared=True)
    before()
    run = samestep.Run(lanes=4, device="sim")
    assert torch.sim.current_device() == run.device.index
    return [each.index for each in run.devices]


def as_under_srun():
    del os.environ["LOCAL_RANK"], os.environ["LOCAL_WORLD_SIZE"]


def as_under_spawn():
    as_under_srun()
    rank, size = int(os.environ.pop("RANK")), int(os.environ.pop("WORLD_SIZE"))
    address, port = os.environ.pop("MASTER_ADDR"), int(os.environ.pop("MASTER_PORT"))
    store = dist.TCPStore(address, port, timeout=timedelta(seconds=60))
    dist.init_process_group("gloo", store=store, rank=rank, world_size=size)


def set_by_the_script():
    torch.sim.set_device(3 - int(os.environ["RANK"]))


@pytest.mark.parametrize(
    ("count", "before", "expected"),
    [
        (3, as_under_srun, [[0], [1], [2]]),
        (3, as_under_spawn, [[0], [1], [2]]),
        (4, set_by_the_script, [[3], [2], [1]]),
        (4, set_by_the_script, [[3]]),
        (4, lambda: None, [[0, 1], [2, 3]]),
        (2, lambda: None, [[0], [1], [0]]),
    ],
)
def test_each_process_gets_its_own_devices_as_far_as_they_go(count, before, expected):
    assert results(len(expected), chosen, count, before) == expected


def test_processes_that_see_different_devices_each_take_their_first():
    seen = [devices.Visible([name]) for name in "abcd"] + [devices.Visible(["e", "f"])] * 2
    assert [each.start for each in devices.assign(seen)] == [0, 0, 0, 0, 0, 1]
    assert not devices.choose("cuda", seen, 5)[1]


def test_the_sites_nccl_settings_are_left_alone():
    def variables():
        before = {k: v for k, v in os.environ.items() if "NCCL" in k}
        accelerator.start(kind="sim", lanes=2)
        return before == {k: v for k, v in os.environ.items() if "NCCL" in k}

    assert all(results(2, variables))


def train(mishap=None, inline=False):
    import simulation

    if inline:
        accelerator.queue_transfers()
    run = accelerator.start(kind="sim", lanes=3, timeout_s=3 if mishap else 60)
    model = nn.Sequential(nn.Linear(6, 7), nn.BatchNorm1d(7)).to(run.device)
    optimizer = torch.optim.AdamW(model.parameters())
    run.track(model=model)
    for step in range(4):
        if mishap and step == 2 and run.rank == 1:
            mishap(simulation)
        run.step(lambda x: model(x).pow(3).mean(), run.split(torch.randn(9, 6)), optimizer)
    return samestep.digest(model)


def test_transfers_that_are_issued_as_on_nccl_give_the_same_bits():
    assert results(3, train, None, True) == results(1, train) * 3


@pytest.mark.parametrize("inline", [False, True])
def test_the_backends_own_error_is_shown(inline):
    text = "NCCL WARN NET/IB: got completion with error 12"
    outcomes = Job(3, train, lambda simulation: simulation.fail_transfers(text), inline).wait(60)
    assert all(each.status for each in outcomes)
    assert text in outcomes[0].output


def test_a_stuck_transfer_ends_the_run():
    outcomes = Job(2, train, lambda simulation: simulation.stall_transfers()).wait(60)
    assert all(each.status for each in outcomes)
    assert "a transfer is stuck" in outcomes[0].output


def test_doctor_measures_the_backend_that_training_uses():
    def examine():
        import simulation

        accelerator.prepare("sim")
        doctor.examine("sim", "auto")
        return simulation.sent_bytes().total()

    main, _ = Job(2, examine).wait()
    assert "backend: strict" in main.output
    assert main.value > 32 << 20
