"""The checks of docs/lightning.md. 8 lanes of 2 samples should train as one device with 16 does."""

import os
import signal

import pytest
import torch
import torch.nn.functional as F
from example_jobs import on, starts_jobs
from loop_checks import points
from processes import Job
from torch.utils.data import DataLoader, DistributedSampler

import samestep

SLOW_IMPORTS = ["samestep.lightning", "torchmetrics"]


def classifier(dropout=0.0, stop_at=None, **methods):
    import lightning as L

    class Classifier(L.LightningModule):
        def __init__(self):
            super().__init__()
            self.net = torch.nn.Sequential(torch.nn.Dropout(dropout), torch.nn.Linear(6, 3))

        def forward(self, x):
            return self.net(x)

        def training_step(self, batch):
            if self.global_step == stop_at:
                os.kill(os.getpid(), signal.SIGTERM)
            return F.cross_entropy(self(batch[0]), batch[1])

        def configure_optimizers(self):
            return torch.optim.SGD(self.parameters(), lr=0.3, momentum=0.5)

    L.seed_everything(0, verbose=False)
    return type("Module", (Classifier,), methods)()


@starts_jobs
def the_swap(example):
    import lightning as L

    def script():
        return example(L=L, module=classifier(), data=DataLoader(points(), 2))[
            "module"
        ].state_dict()

    def stock():
        loader = DataLoader(points(), 16, sampler=DistributedSampler(points(), 1, 0))
        L.Trainer(max_epochs=3).fit(module := classifier(), loader)
        return module.state_dict()

    torch.testing.assert_close(on(3, script), on(1, stock))


@starts_jobs
def resuming(example):
    import lightning as L
    from lightning.pytorch.callbacks import ModelCheckpoint

    def script(stop_at=None):
        module = classifier(0.3, stop_at, on_train_batch_start=lambda m, *_: note(m))

        def note(module):
            os.environ.setdefault("FIRST_STEP", str(module.global_step))  # a resume restores a list

        names = {"L": L, "ModelCheckpoint": ModelCheckpoint, "samestep": samestep}
        example(**names, module=module, data=DataLoader(points(), 2, shuffle=True))
        return int(os.environ["FIRST_STEP"]), samestep.digest(module)

    stopped = Job(2, script, 3).wait()
    assert [each.status for each in stopped] == [75, 75], stopped[0].output
    assert on(1, script) == (4, on(1, script, folder="unbroken")[1])


def validating(example):
    import lightning as L
    from torchmetrics.classification import MulticlassAccuracy

    module = classifier(validation_step=example(F=F)["validation_step"])
    module.accuracy, module.guesses = MulticlassAccuracy(3, average="micro"), []
    trainer = L.Trainer(strategy=samestep.lightning.Strategy(lanes=8))
    [scores] = trainer.validate(module, DataLoader(points(37), 2), verbose=False)
    x, y = points(37).tensors
    guesses = module(x).argmax(1)
    assert torch.equal(torch.cat(module.guesses), guesses)
    assert scores == pytest.approx(
        {"loss": F.cross_entropy(module(x), y).item(), "accuracy": (guesses == y).sum().item() / 37}
    )
