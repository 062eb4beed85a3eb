"""A LightningModule that uses much of what Lightning offers, and knows nothing of samestep."""

import copy
import logging
from itertools import pairwise

import lightning as L
import torch
import torch.nn.functional as F
import torchmetrics
from lightning.pytorch.loggers import Logger
from torch import nn
from torch.utils.data import DataLoader, DistributedSampler, IterableDataset, TensorDataset

import samestep.lightning

LANES = 3
logging.getLogger("lightning.pytorch").setLevel(logging.ERROR)


def samples(count):
    generator = torch.Generator().manual_seed(count)
    x = torch.randn(count, 4, generator=generator)
    return TensorDataset(x, x[:, :3].argmax(1))


class Stream(IterableDataset):
    def __iter__(self):
        return iter(samples(26))


class Data(L.LightningDataModule):
    """In batches of 6, the last one of 26 samples leaves a lane empty."""

    def __init__(self, size, kind):
        super().__init__()
        self.size, self.kind = size, kind

    def train_dataloader(self):
        if self.kind == "stream":
            return DataLoader(Stream(), batch_size=self.size)
        if self.kind == "ragged":
            ends = [0, 2, 9, 12, 13, 18, 20, 22, 27, 28, 30, 33, 34, 40][:: self.size // 2]
            ends += [40] * (ends[-1] < 40)
            return DataLoader(samples(40), batch_sampler=[[*range(*e)] for e in pairwise(ends)])
        if self.kind == "two":
            return [self.shuffled(30), self.shuffled(12)]
        return self.shuffled(26)

    def shuffled(self, count):
        if self.trainer.strategy.world_size > 1:
            return DataLoader(samples(count), batch_size=self.size, shuffle=True)
        # This is what Lightning puts in on several devices.
        sampler = DistributedSampler(samples(count), 1, 0)
        return DataLoader(samples(count), batch_size=self.size, sampler=sampler)

    def val_dataloader(self):
        return DataLoader(samples(13), batch_size=self.size)

    def test_dataloader(self):
        return [DataLoader(samples(n), batch_size=self.size) for n in (7, 8)]

    predict_dataloader = val_dataloader

    def on_after_batch_transfer(self, batch, dataloader_idx):
        if isinstance(batch[0], list):
            batch = [torch.cat(each) for each in zip(*batch, strict=True)]
        return batch[0] * 2, batch[1]


class Classifier(L.LightningModule):
    def __init__(self, dropout):
        super().__init__()
        self.save_hyperparameters()
        self.net = nn.Sequential(nn.Linear(4, 8), nn.Dropout(dropout), nn.Tanh(), nn.Linear(8, 3))
        self.teacher = copy.deepcopy(self.net).requires_grad_(False).eval()
        self.f1 = torchmetrics.F1Score("multiclass", num_classes=3, average="macro")
        self.auroc = torchmetrics.AUROC("multiclass", num_classes=3)
        self.kept, self.gain = {"val": {}}, 1.0

    def training_step(self, batch, batch_idx):
        x, y = batch
        logits = self.net(x) * self.gain + self.teacher(x)
        loss = F.cross_entropy(logits, y, torch.tensor([1.0, 2.0, 3.0]))
        self.log("batch f1", self.f1(logits, y))
        self.log("loss", loss, on_epoch=True)
        self.log("f1", self.f1, on_epoch=True)
        self.log("seen", float(len(y)), reduce_fx="sum", on_epoch=True)
        return {"loss": loss, "logits": logits.detach(), "samples": (y >= 0).sum()}

    def on_train_batch_end(self, outputs, batch, batch_idx):
        for old, new in zip(self.teacher.parameters(), self.net.parameters(), strict=True):
            old.lerp_(new.detach(), 1 / (len(outputs["logits"]) + outputs["samples"]))

    def on_train_epoch_end(self):
        self.gain *= 0.9

    def validation_step(self, batch, batch_idx, dataloader_idx=0):
        x, y = batch
        self.auroc.update(logits := self.net(x), y)
        self.kept["val"].setdefault("guesses", []).append(logits.argmax(1))
        self.log_dict(
            {"val": F.cross_entropy(logits, y, torch.tensor([3.0, 1.0, 2.0])), "auroc": self.auroc}
        )

    def test_step(self, batch, batch_idx, dataloader_idx):
        self.log("test", F.cross_entropy(self.net(batch[0]), batch[1]))

    def on_validation_epoch_end(self):
        guesses = self.all_gather(torch.cat(self.kept["val"].pop("guesses"))).flatten().float()
        self.log("order", (guesses * torch.arange(len(guesses))).sum())

    def predict_step(self, batch):
        return {"logits": self.net(batch[0]), "names": [f"class {y}" for y in batch[1]]}

    def configure_optimizers(self):
        assert self.trainer.estimated_stepping_batches
        optimizer = torch.optim.SGD(self.net.parameters(), 0.2, momentum=0.9)
        plateau = torch.optim.lr_scheduler.ReduceLROnPlateau(optimizer, "max", 0.5, 0)
        return {
            "optimizer": optimizer,
            "lr_scheduler": {"scheduler": plateau, "monitor": "loss_epoch"},
        }


class Rows(Logger):
    name, version = "rows", 0

    def __init__(self):
        self.rows = []

    def log_hyperparams(self, *_, **__):
        pass

    def log_metrics(self, metrics, step=None):
        self.rows.append({"step": step, **metrics})


OPTIONS = {
    "plain": {},
    "accumulating": {
        "accumulate_grad_batches": 2,
        "gradient_clip_val": 0.3,
        "val_check_interval": 3,
    },
    "stream": {},
    "two": {},
    "ragged": {},
}


def set_up(kind, folder, dropout, is_stock=False, **changes):
    L.seed_everything(0, verbose=False)
    options = {
        "max_epochs": 3,
        "log_every_n_steps": 1,
        "logger": Rows(),
        "default_root_dir": folder,
    }
    options |= {"enable_progress_bar": False, "enable_model_summary": False, "devices": 1}
    options |= {"enable_checkpointing": "callbacks" in changes, **OPTIONS[kind], **changes}
    if not is_stock:
        options["strategy"] = samestep.lightning.Strategy(lanes=LANES)
    return L.Trainer(**options), Classifier(dropout), Data(2 * LANES if is_stock else 2, kind)


class SaveEverywhere(L.pytorch.callbacks.Checkpoint):
    """At each place where ModelCheckpoint can write one, and a few where a script might."""

    def __init__(self, folder):
        for hook in ("train_batch_end", "validation_end", "train_epoch_end", "train_epoch_start"):
            setattr(self, f"on_{hook}", lambda trainer, *_, hook=hook: self.save(trainer, hook))
        self.folder = folder

    def save(self, trainer, hook):
        if not trainer.sanity_checking and trainer.current_epoch == 1:
            batch = trainer.fit_loop.epoch_loop.batch_progress.total.processed
            trainer.save_checkpoint(self.folder / f"{hook} {batch}.ckpt")
