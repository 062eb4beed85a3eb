"""The image recipe. Its loop is `fit`, and the run itself writes the rows of train/loss."""

import argparse
import shutil
from collections.abc import Callable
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
from samestep.recipes.images.plan import Duration
from samestep.recipes.images.scoreboard import Scoreboard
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
