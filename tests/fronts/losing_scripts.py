"""Scripts for both fronts that never ask to resume, and the deaths that they must outlive."""

import json
import os
import signal
from pathlib import Path

import torch
from torch import nn
from torch.utils.data import DataLoader

LANES = 3


class Drifting(nn.Module):
    """Its attribute is each lane's own, and so is its buffer between the batches of an update."""

    def __init__(self):
        super().__init__()
        self.net = nn.Sequential(nn.Linear(4, 8), nn.Dropout(0.2), nn.Linear(8, 1))
        self.register_buffer("mean", torch.zeros(4))
        self.seen = 0

    def forward(self, x, labels=None, **_):
        if self.training:
            self.seen += int((x > 0).sum())
            self.mean = 0.5 * self.mean + x.mean(0)
        return {"loss": self.net(x - self.mean + 0.01 * (self.seen % 7)).square().mean()}


def rows(count):
    return torch.randn(count, 4, generator=torch.Generator().manual_seed(count))


def with_trainer(folder, arguments=(), after_step=None, stops_at=None, ignored=(), **options):
    """Two epochs of three updates, each of two batches. It evaluates and saves after each epoch."""
    import transformers

    import samestep.hf

    class Callback(transformers.TrainerCallback):
        def on_step_end(self, args, state, control, **_):
            if after_step:
                after_step(state.global_step)
            control.should_training_stop |= state.global_step == stops_at

    torch.manual_seed(0)
    own = {
        "per_device_train_batch_size": 2,
        "per_device_eval_batch_size": 2,
        "gradient_accumulation_steps": 2,
        "num_train_epochs": 2,
        "learning_rate": 0.05,
        "logging_steps": 1,
        "eval_strategy": "epoch",
        "save_strategy": "epoch",
        "metric_for_best_model": "loss",
        "disable_tqdm": True,
        "use_cpu": True,
        "report_to": [],
    }
    args = transformers.TrainingArguments(str(folder), **own | dict(arguments))
    train, test = ([{"x": e, "labels": torch.tensor(0)} for e in rows(n)] for n in (34, 10))
    data = {"train_dataset": train, "eval_dataset": test, "callbacks": [Callback()]}
    trainer = samestep.hf.Trainer(Drifting(), args, **data, lanes=LANES, run_options=options)
    trainer.ignore("rank", "environment", "log", *ignored)
    trainer.train()
    figures = [row.get("loss", row.get("eval_loss")) for row in trainer.state.log_history]
    return outcome(folder, trainer.model, figures)


def with_lightning(folder, stops_at=None, ignored=(), **options):
    """The same, from two loaders. Each start gets the logger's next folder."""
    import lightning

    import samestep.lightning

    class Module(lightning.LightningModule):
        def __init__(self):
            super().__init__()
            self.model, self.figures = Drifting(), []

        def training_step(self, batch):
            self.log("loss", loss := self.model(batch[0] + batch[1])["loss"], on_epoch=True)
            return loss

        def on_train_batch_end(self, *_):
            self.trainer.should_stop = self.global_step == stops_at

        def validation_step(self, x):
            self.log("val", self.model(x)["loss"])

        def on_train_epoch_end(self):
            self.figures += [float(self.trainer.callback_metrics[e]) for e in ("loss", "val")]

        def configure_optimizers(self):
            return torch.optim.Adam(self.parameters(), 0.05)

    lightning.seed_everything(0, verbose=False)
    saver = lightning.pytorch.callbacks.ModelCheckpoint(monitor="val")
    strategy = samestep.lightning.Strategy(lanes=LANES, **options)
    strategy.ignore("rank", "environment", "log", *ignored)
    trainer = lightning.Trainer(
        strategy=strategy,
        devices=1,
        callbacks=[saver],
        max_epochs=2,
        accumulate_grad_batches=2,
        num_sanity_val_steps=0,
        logger=lightning.pytorch.loggers.CSVLogger(folder),
        default_root_dir=folder,
        enable_progress_bar=False,
        enable_model_summary=False,
    )
    train = [DataLoader(rows(36), 2, shuffle=True) for _ in range(2)]
    trainer.fit(module := Module(), train, DataLoader(rows(10), 2))
    best = Path(saver.best_model_path)
    return outcome(best.parent.parent, module, [*module.figures, best.name])


def outcome(folder, model, figures):
    """On the main process: all that no loss may change."""
    if os.environ.get("RANK", "0") == "0":
        lines = map(json.loads, Path(folder, "trace.jsonl").read_text().splitlines())
        weights = {name: each.tolist() for name, each in model.state_dict().items()}
        return {"weights": weights, "figures": figures, "trace": [e for e in lines if "call" in e]}
    return None


def die():
    os.kill(os.getpid(), signal.SIGKILL)


def die_in(name, operation, count, is_after=False):
    """Process `name` dies at the `count`-th all-gather whose operation has these words."""
    from samestep.comm.communicator import Communicator

    plain, seen = Communicator.all_gather, iter(range(1, 10**9))
    is_named = os.environ["RANK"] == str(name)

    def all_gather(comm, given, *arguments):
        is_due = is_named and operation in given and next(seen) == count
        if is_due:
            print(f"dying in {given}", flush=True)
        if is_due and not is_after:
            die()
        found = plain(comm, given, *arguments)
        if is_due:
            die()
        return found

    Communicator.all_gather = all_gather
