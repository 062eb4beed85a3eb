"""The image recipe's training loop."""

import argparse
import math
import shutil
from functools import partial
from pathlib import Path
from typing import Any

import torch
import torch.nn.functional as F
from torch.utils.data import TensorDataset

import samestep
import samestep.nn
from samestep.recipes import foreign, outputs
from samestep.recipes.images import data, fast, models
from samestep.recipes.terminal import harmless

# Each model, with the batch size, the learning rate and the epochs that suit it.
_MODELS: dict[str, Any] = {
    "lenet": (models.TunedLeNet, 16, 0.001, 10),
    "small": (models.small, 64, 0.02, 10),
    "fast": (partial(fast.Network, widths=(32, 64, 128)), 256, 0.4, 12),
    "fast-large": (partial(fast.Network, widths=(128, 384, 512)), 512, 0.6, 30),
}
_WHITENING_PIXELS = 2_000_000


def normalised(images: torch.Tensor) -> torch.Tensor:
    """Bytes to mean 0.5 and deviation 0.5, a whole part at a time."""
    return images.float().div_(127.5).sub_(1)


def main(options: argparse.Namespace) -> None:
    resume = foreign.checkpoint_in(options.resume)
    with outputs.open_run(options, default_lanes=4, resume=resume) as run:
        with run.main_first():
            try:
                images = data.load(options.data)
            except data.DataError as error:
                raise samestep.SamestepError(str(error)) from None
        train(run, images, options)


def train(run: samestep.Run, images: data.ImageSet, options: argparse.Namespace) -> None:
    count, channels, height, width = images.train.images.shape
    classes = len(images.classes)
    options.model = name = options.model or ("lenet" if min(height, width) >= 16 else "small")
    build, batch_size, lr, usual_epochs = _MODELS[name]
    model = build(channels, height, width, classes).to(run.device)
    if options.sync_batchnorm:
        samestep.nn.convert_sync_batchnorm(model)
    is_typed = options.lr is not None
    options.lr = lr = lr if options.lr is None else options.lr
    options.batch_size = options.batch_size or batch_size
    if is_fast := isinstance(model, fast.Network):
        spread = images.train.images[:: max(1, count * height * width // _WHITENING_PIXELS)]
        model.fit_whitening(normalised(spread))
        optimizer = fast.make_optimizer(model, lr)
    else:
        optimizer = torch.optim.SGD(model.parameters(), lr=lr, momentum=0.9)
    train_set = TensorDataset(images.train.images, images.train.labels)
    # A few samples at the peak rate would undo much, and leave batch norm too little to go by.
    drop_last = is_fast and count >= options.batch_size
    batches = run.loader(train_set, options.batch_size, shuffle=True, drop_last=drop_last)
    test = run.loader(TensorDataset(images.test.images, images.test.labels), 1000)
    outputs.keep_flags(run, options, "model", "lr", "sync_batchnorm", "no_flip")
    run.track(model=model, optimizer=optimizer, train=batches)
    adopted = foreign.adopt(run, options.resume, model, optimizer, len(batches), is_typed)

    run.print(
        f"data: {harmless(images.name)}, {count:,} training and {len(images.test.labels):,} test "
        f"images of {width}×{height}, {classes} classes"
    )
    outputs.introduce(run, options, name, model)
    if run.is_main and run.steps == 0:
        grid = run.log_image("train/batch", next(iter(batches)).whole()[0])
        assert grid, "a recipe's run has a folder"
        shutil.copyfile(grid, Path(options.out, "batch.png"))

    def loss(part: list[torch.Tensor]) -> torch.Tensor:
        if not is_fast:
            return F.cross_entropy(model(normalised(part[0])), part[1])
        logits = model(fast.augmented(normalised(part[0]), flip=not options.no_flip))
        return F.cross_entropy(logits, part[1], label_smoothing=fast.LABEL_SMOOTHING)

    def score(part: list[torch.Tensor]) -> dict[str, Any]:
        logits, labels = model(normalised(part[0])), part[1]
        predictions = logits.argmax(1)
        return {
            "test/accuracy": predictions == labels,
            "test/loss": F.cross_entropy(logits, labels),
            "labels": samestep.Cat(labels),
            "predictions": samestep.Cat(predictions),
        }

    scores: dict[int, dict[str, Any]] = {}

    def evaluate() -> None:
        if run.steps not in scores:
            scores.clear()
            scores[run.steps] = run.evaluate(score, test)
        if run.state.get("evaluated at") != run.steps:
            run.state["evaluated at"] = run.steps
            last = scores[run.steps]
            run.log_confusion("test/confusion", last["labels"], last["predictions"], images.classes)
            run.log({name: value for name, value in last.items() if name.startswith("test/")})

    epochs = options.epochs or usual_epochs
    if options.steps and not options.epochs:
        epochs = math.ceil((adopted + options.steps) / len(batches))
    last_step = min(epochs * len(batches) - adopted, options.steps or epochs * len(batches))
    # --steps stops a run and doesn't change its schedule, so the rest can be trained later.
    planned = max(options.epochs or usual_epochs, epochs) * len(batches)
    if is_fast and run.state.setdefault("planned steps", planned) != planned:
        run.print(f"note: the rate's schedule now spans {planned:,} steps, so the rate jumps here")
        run.state["planned steps"] = planned
    run.set_progress(total=max(0, last_step))
    for epoch in run.epochs(epochs):
        for batch in batches:
            if run.steps >= last_step:
                break
            if epoch * len(batches) + batch.index < adopted:
                continue
            if is_fast:
                fast.set_rate(optimizer, (adopted + run.steps) / planned)
            result = run.step(loss, batch, optimizer)
            window = run.state.setdefault("losses since the last row", [])
            window.append(result.loss)
            if run.steps % options.log_every == 0:
                run.log({"train/loss": sum(window) / len(window)}, show=False)
                window.clear()
            if options.eval_every and run.steps % options.eval_every == 0:
                evaluate()
        if run.steps + adopted < (epoch + 1) * len(batches):
            break
        if run.steps and not options.eval_every:
            evaluate()
    evaluate()
    report(run, tuple(map(harmless, images.classes)), scores[run.steps])
    outputs.save_weights(run, model, Path(options.out))


def report(run: samestep.Run, classes: tuple[str, ...], scores: dict[str, Any]) -> None:
    run.print("accuracy by class:")
    width = max(map(len, classes))
    labels = scores["labels"]
    hits = labels[labels == scores["predictions"]]
    counts = (each.bincount(minlength=len(classes)) for each in (hits, labels))
    for name, right, seen in zip(classes, *counts, strict=True):
        run.print(f"  {name:<{width}}  " + (f"{right / seen:6.1%}" if seen else "no test images"))
    run.print(f"test accuracy: {scores['test/accuracy']:.2%}")
