"""`make gpu` runs these. They skip without a GPU."""

import os
import signal
import warnings

import pytest
import torch
import torch.nn.functional as F
from processes import Job, results
from torch import nn
from torch.utils.data import TensorDataset

import samestep

GPUS = torch.cuda.device_count()
pytestmark = pytest.mark.skipif(not GPUS, reason="there is no GPU")


def train(folder=None, stop_at=None, precision="fp32"):
    run = samestep.Run(folder, lanes=4, precision=precision)
    layers = [nn.Conv2d(3, 8, 3), samestep.nn.SyncBatchNorm(8), nn.Dropout(), nn.Flatten()]
    model = nn.Sequential(*layers, nn.Linear(288, 5)).to(run.device)
    optimizer = torch.optim.AdamW(model.parameters())
    data = TensorDataset(torch.randn(90, 3, 8, 8), torch.randint(5, (90,)))
    loader = run.loader(data, 16, shuffle=True)
    run.track(model=model, optimizer=optimizer, train=loader)
    for _ in run.epochs(2):
        for batch in loader:
            run.step(
                lambda part: F.cross_entropy(model(part[0]), part[1]), batch, optimizer, clip=1
            )
            if run.steps == stop_at:
                os.kill(os.getpid(), signal.SIGTERM)
    return run.device.type, samestep.digest(model)


@pytest.mark.parametrize("precision", ["fp32", "bf16", "fp16"])
def test_one_digest_on_any_number_of_gpus_and_across_a_resume(precision, tmp_path):
    (expected,) = results(1, train, None, None, precision)
    assert expected[0] == "cuda"
    assert Job(1, train, tmp_path, 4, precision).wait()[0].status == 75
    count = min(GPUS, 3)
    assert results(count, train, tmp_path, None, precision) == [expected] * count


def test_a_step_equals_plain_pytorch_also_for_a_model_on_several_gpus():
    def gap():
        run = samestep.Run(lanes=3)
        first, last = run.devices[0], run.devices[-1]
        model = nn.Sequential(nn.Linear(6, 7).to(first), nn.Linear(7, 2).to(last)).double()
        x = torch.randn(10, 6, dtype=torch.float64)

        def loss(part):
            return model[1](model[0](part.to(first)).to(last)).square().mean()

        gradients = torch.autograd.grad(loss(x), list(model.parameters()))
        expected = [
            p.detach() - 0.1 * g for p, g in zip(model.parameters(), gradients, strict=True)
        ]
        run.track(model=model)
        run.step(loss, run.split(x), torch.optim.SGD(model.parameters(), lr=0.1))
        pairs = zip(model.parameters(), expected, strict=True)
        return max(float((p.detach() - e).abs().max()) for p, e in pairs)

    assert results(1, gap)[0] < 1e-10


def test_an_operation_without_a_deterministic_kernel_names_the_way_out():
    def train():
        run = samestep.Run()
        model = nn.Sequential(nn.Conv2d(1, 1, 1), nn.AdaptiveAvgPool2d(2)).to(run.device)
        run.track(model=model)
        run.backward(lambda x: model(x).mean(), run.split(torch.ones(2, 1, 5, 5)))

    assert "deterministic=False" in Job(1, train).wait()[0].error


def test_a_step_waits_for_the_gpu_once():
    def waits():
        run = samestep.Run(lanes=4)
        model = nn.Sequential(nn.Linear(6, 7), nn.BatchNorm1d(7)).to(run.device)
        optimizer = torch.optim.AdamW(model.parameters())
        run.track(model=model, optimizer=optimizer)
        batch = run.split(torch.randn(16, 6))

        def loss(x):
            return {"loss": model(x).square().mean(), "positive": x > 0}

        for _ in range(2):
            run.step(loss, batch, optimizer, clip=1)
        torch.cuda.set_sync_debug_mode("warn")
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always")
            run.step(loss, batch, optimizer, clip=1)
        return sum("synchronizing CUDA operation" in str(each.message) for each in caught)

    assert results(min(GPUS, 2), waits) == [1] * min(GPUS, 2)
