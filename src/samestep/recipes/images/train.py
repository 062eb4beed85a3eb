"""The image recipe's training loop."""

import argparse
import math
import shutil
from pathlib import Path
from typing import Any

import torch
import torch.nn.functional as F
from torch.utils.data import TensorDataset

import samestep
import samestep.nn
from samestep.recipes import foreign, outputs
from samestep.recipes.images import data, models

# Each model, with the batch size and the learning rate that suit it.
_MODELS: dict[str, Any] = {"lenet": (models.LeNet, 16, 0.001), "small": (models.small, 64, 0.02)}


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
    build, batch_size, lr = _MODELS[name]
    model = build(channels, height, width, classes).to(run.device)
    if options.sync_batchnorm:
        samestep.nn.convert_sync_batchnorm(model)
    options.lr = lr = lr if options.lr is None else options.lr
    optimizer = torch.optim.SGD(model.parameters(), lr=lr, momentum=0.9)
    train_set = TensorDataset(images.train.images, images.train.labels)
    batches = run.loader(train_set, options.batch_size or batch_size, shuffle=True)
    test = run.loader(TensorDataset(images.test.images, images.test.labels), 1000)
    outputs.keep_flags(run, options, "model", "lr", "sync_batchnorm")
    run.track(model=model, optimizer=optimizer, train=batches)
    adopted = foreign.adopt(run, options.resume, model, optimizer, len(batches))

    run.print(
        f"data: {images.name}, {count:,} training and {len(images.test.labels):,} test images of "
        f"{width}×{height}, {classes} classes"
    )
    outputs.introduce(run, name, model)
    if run.is_main and run.steps == 0:
        grid = run.log_image("train/batch", next(iter(batches)).whole()[0])
        assert grid, "a recipe's run has a folder"
        shutil.copyfile(grid, Path(options.out, "batch.png"))

    def loss(part: list[torch.Tensor]) -> torch.Tensor:
        return F.cross_entropy(model(normalised(part[0])), part[1])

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

    epochs = options.epochs or 10
    if options.steps and not options.epochs:
        epochs = math.ceil((adopted + options.steps) / len(batches))
    last_step = min(epochs * len(batches) - adopted, options.steps or epochs * len(batches))
    run.set_progress(total=max(0, last_step))
    for epoch in run.epochs(epochs):
        for batch in batches:
            if run.steps >= last_step:
                break
            if epoch * len(batches) + batch.index < adopted:
                continue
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
    report(run, images.classes, scores[run.steps])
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
