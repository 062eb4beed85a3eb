"""Loaders and callbacks whose order, or whose resume, needs more than the plain case."""

import lightning as L
import torch
from lightning.pytorch import callbacks
from lightning.pytorch.utilities import CombinedLoader
from lightning_scripts import LANES
from torch import nn
from torch.utils import _pytree, data

import samestep.lightning

QUIET = {"logger": False, "enable_progress_bar": False, "enable_model_summary": False}


def trainer_with(*own, strategy=None, **options):
    L.seed_everything(5, verbose=False)
    strategy = strategy or samestep.lightning.Strategy(lanes=LANES)
    options = {"devices": 1, "max_epochs": 2, "precision": 64} | options
    options["enable_checkpointing"] = any(isinstance(e, callbacks.Checkpoint) for e in own)
    return L.Trainer(strategy=strategy, callbacks=list(own), **QUIET, **options)


def numbers(count):
    return torch.arange(1.0, count + 1).double()


class Learner(L.LightningModule):
    """Its batch norm makes the weights depend on which lane has which samples."""

    def __init__(self, loaders):
        super().__init__()
        self.net = nn.Sequential(nn.Linear(1, 4), nn.BatchNorm1d(4), nn.Tanh(), nn.Linear(4, 1))
        self.double()
        self.loaders, self.stage, self.shown = loaders, 0, 0.0

    def train_dataloader(self):
        return self.loaders(self)

    def training_step(self, batch):
        x = joined(batch)[:, None] / 10
        return (self.net(x) - x.sin()).square().mean()

    def on_train_batch_end(self, outputs, batch, batch_idx):
        parts = [each[:].sum() for each in _pytree.tree_leaves(batch) if each is not None]
        self.shown = self.shown / 2 + float(sum(parts))

    def on_train_epoch_end(self):
        self.stage += 1

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), 0.1, momentum=0.5)


def joined(batch):
    return torch.cat([each for each in _pytree.tree_leaves(batch) if each is not None])


class Halving(data.DataLoader):
    def __iter__(self):
        for x in super().__iter__():
            yield x / 2


class Backwards(data.BatchSampler):
    def __iter__(self):
        return (batch[::-1] for batch in super().__iter__())


def weighted(count):
    return data.WeightedRandomSampler(
        numbers(count), 18, generator=torch.Generator().manual_seed(1)
    )


def shares(module, **options):
    trainer = module.trainer
    return data.DistributedSampler(range(20), trainer.world_size, trainer.global_rank, **options)


ORDERS = {
    "no shuffle": lambda _: data.DataLoader(numbers(18), 2),
    "a generator": lambda _: data.DataLoader(
        numbers(18), 2, shuffle=True, generator=torch.Generator().manual_seed(9)
    ),
    "a short last batch": lambda _: data.DataLoader(numbers(15), 3, shuffle=True),
    "drop_last": lambda _: data.DataLoader(numbers(15), 2, shuffle=True, drop_last=True),
    "weights": lambda _: data.DataLoader(numbers(9), 2, sampler=weighted(9)),
    "its own shares": lambda module: data.DataLoader(
        numbers(20), 2, sampler=shares(module, seed=3, drop_last=True)
    ),
    "a batch sampler": lambda _: data.DataLoader(
        numbers(18), batch_sampler=Backwards(data.SequentialSampler(range(18)), 2, False)
    ),
    "a subclass": lambda _: Halving(numbers(18), 2),
    "two": lambda _: [data.DataLoader(numbers(18), 2), data.DataLoader(numbers(12), 2)],
}


def weights_by_order(**options):
    found = {}
    for name, loaders in ORDERS.items():
        trainer_with(**options).fit(module := Learner(loaders))
        found[name] = dict(module.named_parameters())
    return found


class Stream(data.IterableDataset):
    def __init__(self, count):
        self.count = count

    def __iter__(self):
        return iter(numbers(self.count) + torch.rand(self.count))


class Mixing(data.DataLoader):
    def __init__(self, *arguments, **options):
        super().__init__(*arguments, **options)
        self.passes = 0

    def __iter__(self):
        self.passes += 1
        for x in super().__iter__():
            yield x + torch.rand(len(x)) * self.passes


def combined(mode, *datasets):
    return lambda _: CombinedLoader([data.DataLoader(each, 2) for each in datasets], mode)


class Curriculum(Learner):
    def val_dataloader(self):
        return data.DataLoader(numbers(6) + torch.rand(()) + self.current_epoch + self.stage, 2)

    def validation_step(self, x):
        self.log("sum", x.sum(), reduce_fx="sum")

    def on_validation_end(self):
        self.shown += self.trainer.callback_metrics["sum"].item()


class Centred(Learner):
    """Between the batches of one update, each lane has its own buffer."""

    def __init__(self, loaders):
        super().__init__(loaders)
        self.register_buffer("centre", torch.zeros(()))

    def training_step(self, batch):
        return super().training_step(batch) * self.centre.lerp_(batch.mean() / 10, 0.5).item()


def growing(module):
    return data.DataLoader(numbers(12) * (torch.rand(()) + module.current_epoch + module.stage), 2)


def plain(_):
    return data.DataLoader(numbers(12), 2)


# Each has what makes its loaders, what makes its callback, and the trainer's options.
RESUMES = {
    "min_size": (combined("min_size", numbers(24), numbers(18)), None, {}),
    "max_size": (combined("max_size", numbers(12), numbers(24)), None, {}),
    "streams that cycle": (combined("max_size_cycle", Stream(18), Stream(30)), None, {}),
    "a sampler's generator": (ORDERS["weights"], None, {}),
    "a subclass": (lambda _: Mixing(numbers(9), 2, sampler=weighted(9)), None, {}),
    "reloads": (growing, None, {"reload_dataloaders_every_n_epochs": 2, "max_epochs": 4}),
    "pruning": (plain, lambda: callbacks.ModelPruning("l1_unstructured", amount=0.2), {}),
    "pruning at random, with masks kept": (
        plain,
        lambda: callbacks.ModelPruning(
            "random_unstructured",
            amount=0.3,
            use_global_unstructured=False,
            make_pruning_permanent=False,
        ),
        {},
    ),
    "SWA": (plain, lambda: callbacks.StochasticWeightAveraging(0.05, 2, 3), {"max_epochs": 3}),
    "own buffers": (plain, None, {"accumulate_grad_batches": 2}),
    "EMA": (plain, lambda: callbacks.EMAWeightAveraging(decay=0.7), {}),
}


class SaveEverywhere(callbacks.Checkpoint):
    def __init__(self, folder):
        for hook in ("train_batch_end", "train_epoch_end", "train_epoch_start"):
            setattr(self, f"on_{hook}", lambda trainer, *_, hook=hook: self.save(trainer, hook))
        self.folder = folder

    def save(self, trainer, hook):
        batch = trainer.fit_loop.epoch_loop.batch_progress.total.processed
        if batch and self.folder:
            trainer.save_checkpoint(self.folder / f"{batch:02} {hook}.ckpt")


def resumed(name, folder=None, checkpoint=None):
    loaders, callback, options = RESUMES[name]
    options = {"max_epochs": 3} | options if "pruning" in name else options
    trainer = trainer_with(SaveEverywhere(folder), *([callback()] if callback else []), **options)
    module = {"reloads": Curriculum, "own buffers": Centred}.get(name, Learner)(loaders)
    trainer.fit(module, ckpt_path=checkpoint)
    return samestep.digest(module), module.shown, module.net[1].momentum
