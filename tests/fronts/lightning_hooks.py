"""Hooks that store the rank or the world size, and hooks that save a checkpoint themselves."""

import shutil

import lightning as L
import pytest
import torch
import torch.distributed as dist
from lightning_data import Learner, numbers, plain, trainer_with
from torch import nn
from torch.utils.data import DataLoader
from torchmetrics.functional.classification import binary_auroc

import samestep
from samestep import SamestepError


class Contrastive(nn.Module):
    """As open_clip's loss is."""

    def __init__(self, index, world_size=1, rank=2):
        super().__init__()
        self.index, self.size, self.rank = index, world_size, rank

    def forward(self, y):
        dist.all_reduce(total := y.detach().mean())
        return (y.mean() * (self.index + self.rank) - total / self.size).square()


class Storing(Learner):
    def setup(self, stage):
        rank = self.global_rank
        self.gpus = self.trainer.world_size
        self.contrastive = Contrastive(rank, world_size=self.trainer.world_size, rank=1)
        self.means, self.logged = [], []

    def on_train_epoch_start(self):
        self.place = dist.get_rank() if dist.is_initialized() else 0

    def training_step(self, batch):
        y = self.net(batch[:, None] / 10)
        self.means.append(y.detach().mean())
        self.log(
            "auroc",
            binary_auroc(y[:, 0].sigmoid(), (batch % 2).long()),
            sync_dist=True,
            on_epoch=True,
        )
        return self.contrastive(y) / self.gpus + y.square().mean() * self.place

    def on_train_epoch_end(self):
        mean = self.trainer.strategy.reduce(torch.stack(self.means).mean(), reduce_op="sum")
        self.logged += [mean.item() / self.gpus, self.trainer.callback_metrics["auroc"].item()]


def stored(folder=None, checkpoint=None, **options):
    """The weights, a figure that a hook has combined, and a functional metric."""
    savers = [L.pytorch.callbacks.ModelCheckpoint(folder, "{step}", every_n_train_steps=3)]
    trainer = trainer_with(*savers * bool(folder), **options)
    trainer.fit(module := Storing(lambda _: DataLoader(numbers(24), 4)), ckpt_path=checkpoint)
    return dict(module.named_parameters()), module.logged


def refused_figures():
    class Offset(Learner):
        def setup(self, stage):
            self.rank = self.global_rank
            self.offset = 2 * self.rank

        def training_step(self, batch):
            return super().training_step(batch) + self.offset

    class Divided(Learner):
        def on_fit_start(self):
            self.gpus = max(1, self.trainer.num_devices)

        def on_train_epoch_end(self):
            self.shown = self.all_gather(torch.ones(())).sum() / self.gpus

    class Given(Learner):
        def on_train_epoch_end(self):
            self.shown = self.all_gather(torch.ones(())).sum().item() / self.world_size

    class Own(Learner):
        def training_step(self, batch):
            self.last = batch.mean()
            return super().training_step(batch)

        def on_train_epoch_end(self):
            self.all_gather(self.last)

    trainer, module = trainer_with(max_epochs=1), Given(plain)
    module.world_size = trainer.world_size
    trainer.fit(module)
    assert (module.shown, module.world_size) == (1, 3)
    refused = {
        Offset: r"Offset.offset was made from the rank at \S*lightning_hooks.py",
        Divided: "Divided.gpus was made from the world size",
        Own: "reads `last`, of which each lane has its own",
    }
    for kind, text in refused.items():
        with pytest.raises(SamestepError, match=f"{text}.*--ranks"):
            trainer_with().fit(kind(plain))


HOOKS = "train_epoch_start", "train_batch_start", "train_batch_end", "train_epoch_end"


def saved_by_hooks(folder, checkpoint=None):
    """Each hook works on both sides of its save. So do a callback before it and one after it."""

    def work(owner, trainer, hook):
        owner.total = (2 * owner.total + len(hook)) % 1009
        trainer.optimizers[0].param_groups[0]["lr"] *= 0.9 + owner.total / 10_000

    def with_hooks(kind, saves):
        def hook(self, *given, name):
            trainer = given[0] if kind is L.Callback else self.trainer
            work(self, trainer, name)
            if saves and not checkpoint and trainer.current_epoch == 1:
                path = folder / f"{kind.__name__} {name} {trainer.global_step}.ckpt"
                trainer.save_checkpoint(path)
                if trainer.is_global_zero and name == "train_epoch_start":
                    shutil.copy(path, folder / "copy")
            work(self, trainer, name)

        hooks = {f"on_{e}": lambda *given, e=e: hook(*given, name=e) for e in HOOKS}
        return type(f"Own{kind.__name__}{saves}", (kind,), {"total": 1, **hooks})

    callbacks = [with_hooks(L.Callback, saves)() for saves in (True, False)]
    trainer = trainer_with(*callbacks, max_epochs=3)
    trainer.fit(module := with_hooks(Learner, True)(plain), ckpt_path=checkpoint)
    return samestep.digest(module), [each.total for each in (module, *callbacks)]
