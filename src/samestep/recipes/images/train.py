"""The image recipe. Its loop is `fit`, and the run itself writes the rows of train/loss."""

import argparse
import math
import shutil
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.data import TensorDataset

import samestep
import samestep.nn
from samestep.recipes import foreign, outputs
from samestep.recipes.images import data, fast, models
from samestep.recipes.terminal import harmless


class Preset(NamedTuple):
    """A model, and the settings that suit it."""

    build: Callable[[int, int, int, int], nn.Module]
    batch_size: int
    lr: float
    epochs: int


PRESETS = {
    "lenet": Preset(models.TunedLeNet, 16, 0.001, 10),
    "small": Preset(models.small, 64, 0.02, 10),
    "fast": Preset(partial(fast.FastNetwork, widths=(32, 64, 128)), 256, 0.4, 12),
    "fast-large": Preset(partial(fast.FastNetwork, widths=(128, 384, 512)), 512, 0.6, 30),
}
_WHITENING_PIXELS = 2_000_000


def main(options: argparse.Namespace) -> None:
    resume = foreign.checkpoint_in(options.resume)
    run = outputs.open_run(options, default_lanes=4, resume=resume, log_every=options.log_every)
    with run:
        with run.main_first():
            try:
                images = data.load(options.data)
            except data.DataError as error:
                raise samestep.SamestepError(str(error)) from None
        train_on(run, images, options)


def train_on(run: samestep.Run, images: data.ImageSet, options: argparse.Namespace) -> None:
    has_typed_lr = options.lr is not None
    preset = fill_in_defaults(options, images)
    model, optimizer = build(preset, images, options, run.device)
    is_fast = isinstance(model, fast.FastNetwork)
    # A few samples at the peak rate would undo much, and leave batch norm too little to go by.
    drop_last = is_fast and len(images.train.labels) >= options.batch_size
    train_set, test_set = TensorDataset(*images.train), TensorDataset(*images.test)
    train = run.loader(train_set, options.batch_size, shuffle=True, drop_last=drop_last)
    test = run.loader(test_set, 1000)
    outputs.keep_flags(run, options, "model", "lr", "sync_batchnorm", "no_flip")
    run.track(model=model, optimizer=optimizer, train=train)

    adopted = foreign.adopt(run, options.resume, model, optimizer, len(train), has_typed_lr)
    introduce(run, images, model, train, options)
    plan = Duration(options.epochs, options.steps, preset.epochs, len(train), adopted)
    if is_fast:
        plan.note_new_schedule(run)
    run.set_progress(total=plan.last_step)
    board = Scoreboard(run, images.classes)

    def loss(part: list[torch.Tensor]) -> torch.Tensor:
        inputs, labels = normalised(part[0]), part[1]
        if not is_fast:
            return F.cross_entropy(model(inputs), labels)
        logits = model(fast.augmented(inputs, flip=not options.no_flip))
        return F.cross_entropy(logits, labels, label_smoothing=fast.LABEL_SMOOTHING)

    def score(part: list[torch.Tensor]) -> dict[str, Any]:
        logits, labels = model(normalised(part[0])), part[1]
        predictions = logits.argmax(1)
        return {
            "test/accuracy": predictions == labels,
            "test/loss": F.cross_entropy(logits, labels),
            "labels": samestep.Cat(labels),
            "predictions": samestep.Cat(predictions),
        }

    def fit() -> None:
        for epoch in run.epochs(plan.epochs):
            for batch in plan.unseen(train, epoch):
                if run.steps >= plan.last_step:
                    return  # a pause: with more --steps, the run goes on from this batch
                if is_fast:
                    fast.set_rate(optimizer, plan.fraction_done(run.steps))
                run.step(loss, batch, optimizer)
                if options.eval_every and run.steps % options.eval_every == 0:
                    board.log(run.evaluate(score, test))
            if run.steps and not options.eval_every:
                board.log(run.evaluate(score, test))

    fit()
    if not board.is_current:
        board.log(run.evaluate(score, test))
    board.report()
    outputs.save_weights(run, model, Path(options.out))


def normalised(images: torch.Tensor) -> torch.Tensor:
    """Bytes to mean 0.5 and deviation 0.5, a whole part at a time."""
    return images.float().div_(127.5).sub_(1)


def fill_in_defaults(options: argparse.Namespace, images: data.ImageSet) -> Preset:
    """They go into `options`, so that settings.toml has the values that were used."""
    shorter_side = min(images.train.images.shape[2:])
    options.model = options.model or ("lenet" if shorter_side >= 16 else "small")
    preset = PRESETS[options.model]
    options.batch_size = options.batch_size or preset.batch_size
    options.lr = preset.lr if options.lr is None else options.lr
    return preset


def build(
    preset: Preset, images: data.ImageSet, options: argparse.Namespace, device: torch.device
) -> tuple[nn.Module, torch.optim.Optimizer]:
    count, channels, height, width = images.train.images.shape
    model = preset.build(channels, height, width, len(images.classes)).to(device)
    if options.sync_batchnorm:
        samestep.nn.convert_sync_batchnorm(model)
    if not isinstance(model, fast.FastNetwork):
        return model, torch.optim.SGD(model.parameters(), lr=options.lr, momentum=0.9)
    spread = images.train.images[:: max(1, count * height * width // _WHITENING_PIXELS)]
    model.fit_whitening(normalised(spread))
    return model, fast.make_optimizer(model, options.lr)


def introduce(
    run: samestep.Run,
    images: data.ImageSet,
    model: nn.Module,
    train: samestep.Loader,
    options: argparse.Namespace,
) -> None:
    count, _, height, width = images.train.images.shape
    run.print(
        f"data: {harmless(images.name)}, {count:,} training and {len(images.test.labels):,} test "
        f"images of {width}×{height}, {len(images.classes)} classes"
    )
    outputs.introduce(run, options, options.model, model)
    if run.is_main and run.steps == 0:
        grid = run.log_image("train/batch", next(iter(train)).whole()[0])
        assert grid, "a recipe's run has a folder"
        shutil.copyfile(grid, Path(options.out, "batch.png"))


# What --epochs, --steps and a .pth file mean for the loop.


class Duration:
    """`adopted` counts the batches that a .pth file has behind it, which `run.steps` leaves out."""

    def __init__(
        self, epochs: int | None, steps: int | None, usual_epochs: int, per_epoch: int, adopted: int
    ) -> None:
        self._per_epoch, self._adopted = per_epoch, adopted
        self.epochs = epochs or (
            math.ceil((adopted + steps) / per_epoch) if steps else usual_epochs
        )
        steps_in_epochs = max(0, self.epochs * per_epoch - adopted)
        self.last_step = min(steps, steps_in_epochs) if steps else steps_in_epochs
        # --steps stops a run and doesn't shorten its schedule, so the rest can be trained later.
        self.schedule_steps = max(epochs or usual_epochs, self.epochs) * per_epoch

    def unseen(self, train: samestep.Loader, epoch: int) -> Iterator[samestep.Batch]:
        """The epoch's batches, without those that the .pth file was trained on."""
        return (batch for batch in train if epoch * self._per_epoch + batch.index >= self._adopted)

    def fraction_done(self, steps: int) -> float:
        """Of the rate's schedule."""
        return (self._adopted + steps) / self.schedule_steps

    def note_new_schedule(self, run: samestep.Run) -> None:
        steps = self.schedule_steps
        if run.state.setdefault("planned steps", steps) != steps:
            run.print(
                f"note: the rate's schedule now spans {steps:,} steps, so the rate jumps here"
            )
            run.state["planned steps"] = steps


# What becomes of an evaluation: rows in metrics.jsonl, and the accuracy by class at the end.


class Scoreboard:
    def __init__(self, run: samestep.Run, classes: tuple[str, ...]) -> None:
        self._run, self._classes = run, classes
        self._scores: dict[str, Any] = {}
        self._scored_at: int | None = None

    @property
    def is_current(self) -> bool:
        return self._scored_at == self._run.steps

    def log(self, scores: dict[str, Any]) -> None:
        run = self._run
        self._scores, self._scored_at = scores, run.steps
        # A finished run that is started again evaluates for its report, and has these rows already.
        if run.state.get("evaluated at") != run.steps:
            run.state["evaluated at"] = run.steps
            labels, predictions = scores["labels"], scores["predictions"]
            run.log_confusion("test/confusion", labels, predictions, self._classes)
            run.log({name: value for name, value in scores.items() if name.startswith("test/")})

    def report(self) -> None:
        names = [harmless(name) for name in self._classes]
        width = max(map(len, names))
        labels = self._scores["labels"]
        hits = labels[labels == self._scores["predictions"]]
        counts = (each.bincount(minlength=len(names)) for each in (hits, labels))
        self._run.print("accuracy by class:")
        for name, right, seen in zip(names, *counts, strict=True):
            accuracy = f"{right / seen:6.1%}" if seen else "no test images"
            self._run.print(f"  {name:<{width}}  {accuracy}")
        self._run.print(f"test accuracy: {self._scores['test/accuracy']:.2%}")
