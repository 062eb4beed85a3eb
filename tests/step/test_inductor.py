"""torch.compile with its default backend, Inductor, which needs a C++ compiler."""

import os
import signal

import torch
import torch.nn.functional as F
from loop_checks import STOPPED, points
from processes import Job
from torch import nn

import samestep


class Net(nn.Sequential):
    def __init__(self, is_compiled, dropout):
        layers = nn.Linear(6, 20), nn.LayerNorm(20), nn.GELU(), nn.Dropout(dropout)
        super().__init__(*layers, nn.Linear(20, 3))
        self.is_compiled = is_compiled

    def forward(self, x):
        assert torch.compiler.is_compiling() == self.is_compiled
        return super().forward(x)


def train(folder=None, stop_at=None, is_compiled=True, dropout=0.2):
    with samestep.Run(folder, lanes=3) as run:
        plain = Net(is_compiled, dropout)
        model = torch.compile(plain) if is_compiled else plain
        optimizer = torch.optim.SGD(model.parameters(), 0.1, momentum=0.9)
        loader = run.loader(points(36), 12, shuffle=True)
        run.track(model=model, optimizer=optimizer, train=loader)
        for _ in run.epochs(2):
            for batch in loader:
                run.step(lambda part: F.cross_entropy(model(part[0]), part[1]), batch, optimizer)
                if run.steps == stop_at:
                    os.kill(os.getpid(), signal.SIGTERM)
    return dict(plain.state_dict())


def alone(folder):
    # Inductor draws its own random numbers, so only a model without dropout can equal eager's.
    torch.testing.assert_close(train(dropout=0.0), train(is_compiled=False, dropout=0.0))
    digest = samestep.digest(train())
    try:
        train(folder, stop_at=4)
    except SystemExit as stop:
        return digest, stop.code


def on_several(folder):
    return [samestep.digest(train(each)) for each in (None, folder)]


def test_inductor_s_kernels_are_close_to_eager_and_keep_their_bits_across_a_resume(tmp_path):
    kernels, folder = tmp_path / "kernels", tmp_path / "run"
    environment = {"TORCHINDUCTOR_CACHE_DIR": str(kernels), "TORCHINDUCTOR_COMPILE_THREADS": "1"}
    [first] = Job(1, alone, folder, environment=environment).wait(200)
    assert first.status == 0, first.error
    digest, status = first.value
    assert status == STOPPED and list(kernels.rglob("*.so"))

    outcomes = Job(3, on_several, folder, environment=environment).wait()
    assert [each.value for each in outcomes] == [[digest, digest]] * 3, outcomes[0].error
    assert "after step 5" in outcomes[0].output
