"""The scripts of the runs in stored/. An edit here may part a script from its stored run.

Each gives what it held just after step `STOP`, what it held at its end, and the first step that it
trained. They draw with `rand` and `randint` alone, whose numbers are the same on any CPU.
"""

import dataclasses
import json
import os
import signal
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

import samestep

# An epoch has 4 steps.
STOP, LANES = 6, 3


@dataclasses.dataclass
class Patience:
    lowest: float
    waited: int


class Sample(NamedTuple):
    step: int
    bias: torch.Tensor


def plain(value):
    """As JSON data that keeps every bit, and the names of the types."""
    kind = type(value).__name__
    if isinstance(value, torch.Tensor):
        return {str(value.dtype): value.tolist()}
    if isinstance(value, samestep.Result):
        names = "loss", "metrics", "grad_norm", "skipped"
        return {kind: {name: plain(getattr(value, name)) for name in names}}
    if isinstance(value, dict):
        return {str(key): plain(each) for key, each in value.items()}
    if isinstance(value, Patience):
        return {kind: plain(vars(value))}
    if isinstance(value, tuple):
        return {kind: plain(list(value))}
    if isinstance(value, list):
        return [plain(each) for each in value]
    assert value is None or isinstance(value, int | float | str), value
    return value


def samples(count):
    x = torch.randint(-8, 9, (count, 3), generator=torch.Generator().manual_seed(count)) / 4
    return TensorDataset(x, (x[:, 0] > x[:, 1]).long())


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.first, self.last = nn.Linear(3, 4), nn.Linear(4, 2, bias=False)
        self.register_buffer("gain", torch.rand(4) + 1)

    def forward(self, x):
        hidden = self.first(x).tanh() * self.gain
        return self.last(hidden * (torch.rand_like(hidden) > 0.2) if self.training else hidden)


def schedule(optimizer):
    return torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.9)


def optimizer_state(optimizer):
    state = optimizer.state_dict()
    return state["state"], [group["lr"] for group in state["param_groups"]]


def own_loop(folder, stops, is_format_2):
    """The release had no parts, and stored neither records nor metric objects."""
    found, carried = {}, {}
    with samestep.Run(folder, seed=3, lanes=LANES, threads=1, keep=1, best=("test", "min")) as run:
        model = Net()
        optimizer = torch.optim.AdamW(model.parameters(), 0.05)
        scheduler, carry = schedule(optimizer), run.carry()
        train, test = run.loader(samples(24), 6, shuffle=True), run.loader(samples(7), 6)
        run.track(model=model, optimizer=optimizer, scheduler=scheduler, train=train)
        run.state.setdefault("losses", [])
        if is_format_2:
            import torchmetrics

            confusion, labels = torchmetrics.ConfusionMatrix("binary"), torchmetrics.CatMetric()
            run.track(confusion=confusion, labels=labels)
            run.state.setdefault("patience", Patience(9.0, 0))

        def loss(part):
            carried[samestep.lane().index] = plain(carry.value)
            logits = model(part[0]) + (0 if carry.value is None else carry.value / 2)
            carry.value = logits.detach()
            return {"loss": F.cross_entropy(logits, part[1]), "right": logits.argmax(1) == part[1]}

        def train_in_parts(batch):
            for x, y in run.parts(batch):
                F.cross_entropy(logits := model(x), y).backward()
                confusion.update(logits.argmax(1), y)
                labels.update(y.float())
                size = samestep.Mean(logits.detach().abs().mean(), 1 + y.sum())
                run.record(size=size, ones=samestep.Sum(y.sum()))
            optimizer.step()
            optimizer.zero_grad()

        def held():
            values = {
                "weights": model.state_dict(),
                "optimizer": optimizer_state(optimizer),
                "scheduler": (scheduler.last_epoch, scheduler.get_last_lr()),
                "state": [run.state.get(key) for key in ("losses", "patience", "result", "sample")],
            }
            if is_format_2:
                values["meters"] = confusion.compute(), labels.compute()
                values["figures"] = run.figures()
            return plain(values)

        for _ in run.epochs(3):
            for batch in train:
                if is_first_after_the_stop := run.steps == STOP:
                    found["at the stop"] = held()
                result = run.step(loss, batch, optimizer, clip=1.0)
                found.setdefault("first step", run.steps)
                if is_first_after_the_stop:
                    lanes = {k: v for each in run.gather(carried) for k, v in each.items()}
                    found["at the stop"]["carry"] = [lanes[lane] for lane in range(LANES)]
                run.state["losses"].append(result.loss)
                if is_format_2:
                    train_in_parts(batch)
                    run.state["result"] = result
                    run.state["sample"] = Sample(run.steps, model.first.bias.detach().clone())
                    patience = run.state["patience"]
                    patience.lowest = min(patience.lowest, result.loss)
                    patience.waited += 1
                scheduler.step()
                run.log({"loss": result.loss}, show=False)
                if stops and run.steps == STOP - 1:  # it travels with the next step
                    os.kill(os.getpid(), signal.SIGTERM)
            scores = run.evaluate(lambda p: {"test": F.cross_entropy(model(p[0]), p[1])}, test)
            run.log(scores, show=False)
        found["at the end"] = held()
    if os.environ["RANK"] == "0":
        rows = [json.loads(line) for line in (folder / "metrics.jsonl").read_text().splitlines()]
        found["at the stop"]["rows"] = [row for row in rows if row["step"] <= STOP]
        found["at the end"]["rows"] = rows
    return found


def format_1(folder, stops=False):
    return own_loop(folder, stops, is_format_2=False)


def format_2(folder, stops=False):
    return own_loop(folder, stops, is_format_2=True)


def trainer(folder, stops=False):
    """A step is two batches. The stop comes between two rows of the log."""
    import transformers

    import samestep.hf

    class Model(Net):
        def forward(self, x, labels):
            return {"loss": F.cross_entropy(super().forward(x), labels)}

    class Watch(transformers.TrainerCallback):
        def on_step_begin(self, args, state, control, **_):
            found.setdefault("first step", state.global_step + 1)
            if state.global_step == STOP:
                found["at the stop"] = held()
            if stops and state.global_step == STOP - 1:
                os.kill(os.getpid(), signal.SIGTERM)

    def held():
        rows = [row for row in ours.state.log_history if "train_runtime" not in row]
        values = {
            "weights": model.state_dict(),
            "optimizer": optimizer_state(ours.optimizer),
            "scheduler": (ours.lr_scheduler.last_epoch, ours.lr_scheduler.get_last_lr()),
            "rows": rows,
        }
        return plain(values)

    transformers.set_seed(3)
    found, model = {}, Model()
    arguments = transformers.TrainingArguments(
        str(folder),
        per_device_train_batch_size=2,
        gradient_accumulation_steps=2,
        num_train_epochs=3,
        learning_rate=0.05,
        optim="adamw_torch",
        logging_steps=4,
        disable_tqdm=True,
        use_cpu=True,
    )
    rows = [{"x": x, "labels": y} for x, y in samples(48)]
    ours = samestep.hf.Trainer(
        model, arguments, train_dataset=rows, callbacks=[Watch()], lanes=LANES
    )
    ours.train(any(folder.glob("checkpoint-*")))
    return {**found, "at the end": held()}


def lightning(folder, stops=False):
    """The epoch's mean loss and a metric's counts are pending at the stop."""
    import lightning as L
    import torchmetrics

    import samestep.lightning

    class Module(L.LightningModule):
        def __init__(self):
            super().__init__()
            self.net, self.accuracy = Net(), torchmetrics.Accuracy("binary")

        def training_step(self, batch, _):
            loss = F.cross_entropy(logits := self.net(batch[0]), batch[1])
            self.accuracy.update(logits.argmax(1), batch[1])
            self.log_dict({"loss": loss, "accuracy": self.accuracy}, on_step=False, on_epoch=True)
            return loss

        def configure_optimizers(self):
            optimizer = torch.optim.AdamW(self.parameters(), 0.05)
            return [optimizer], [{"scheduler": schedule(optimizer), "interval": "step"}]

    class Watch(L.Callback):
        def on_train_batch_start(self, *_):
            found.setdefault("first step", ours.global_step + 1)
            if ours.global_step == STOP:
                found["at the stop"] = held(counts=module.accuracy.metric_state)
            if stops and ours.global_step == STOP - 1:
                os.kill(os.getpid(), signal.SIGTERM)

        def on_train_epoch_end(self, *_):
            epochs[ours.current_epoch] = plain(dict(ours.callback_metrics))

    def held(**more):
        scheduler = ours.lr_scheduler_configs[0].scheduler
        values = {
            "weights": module.state_dict(),
            "optimizer": optimizer_state(ours.optimizers[0]),
            "scheduler": (scheduler.last_epoch, scheduler.get_last_lr()),
        }
        return plain(values | more)

    L.seed_everything(3, verbose=False)
    found, epochs, module = {}, {}, Module()
    saver = L.pytorch.callbacks.ModelCheckpoint(folder, save_last=True, save_top_k=0)
    ours = L.Trainer(
        strategy=samestep.lightning.Strategy(lanes=LANES),
        accelerator="cpu",
        devices=1,
        max_epochs=3,
        callbacks=[saver, Watch()],
        logger=False,
        enable_progress_bar=False,
        enable_model_summary=False,
    )
    last = folder / "last.ckpt"
    data = DataLoader(samples(24), batch_size=2, shuffle=True)
    ours.fit(module, data, ckpt_path=last if last.exists() else None)
    return {**found, "at the end": held(epochs=[epochs[1], epochs[2]])}
