import pytest
import torch
import torch.nn.functional as F
from small_model import LIBRARIES, Plain, script, two_players
from torch.optim.lr_scheduler import ExponentialLR, ReduceLROnPlateau
from torch.utils.data import TensorDataset

import samestep


def a_masked_mean(example):
    given, plain = script(), Plain()
    x, mask = plain.whole[0], torch.ones(20, 3, dtype=torch.bool)
    mask[:5] = mask[7, 1] = False  # all of the first lane, and a little of the second
    given.run.backward(example(**vars(given))["loss"], given.run.split((x, x.sin(), mask)))
    F.mse_loss(plain.model(x)[mask], x.sin()[mask]).backward()
    plain.has_gradients_of(given.model)


def two_denominators(example):
    def terms(model, part, reduction):
        logits = model(part["x"])
        return F.cross_entropy(logits, part["labels"], reduction=reduction), logits.square().mean()

    given, plain = script(), Plain()
    x, labels = plain.whole
    labels[[0, 1, 2, 3, 4, 7]] = -100  # all of the first lane, and one of the second
    batch = {"x": x, "labels": labels}
    names = vars(given) | {"model": lambda part: terms(given.model, part, "sum")}
    given.run.backward(example(**names)["loss"], given.run.split(batch))
    sum(terms(plain.model, batch, "mean")).backward()
    plain.has_gradients_of(given.model)


def scheduler_and_clipping(example):
    given, plain = script(), Plain()
    example(**vars(given))
    scheduler = torch.optim.lr_scheduler.StepLR(plain.optimizer, step_size=2, gamma=0.5)
    for batch in plain.batches:
        plain.step(batch, clip=1.0)
        scheduler.step()
    plain.has_weights_of(given.model)


def accumulation(example):
    given, plain = script(64), Plain(64)
    example(**vars(given))
    for batch in zip(*(each.split(32) for each in plain.whole), strict=True):
        plain.step(batch)
    plain.has_weights_of(given.model)


def two_losses(example):
    given, plain = script(), Plain()
    example(**vars(given), **two_players(given.model))
    players = two_players(plain.model)
    for batch in plain.batches:
        for name in ("critic", "generator"):
            plain.model.zero_grad()
            players[f"{name}_loss"](batch).backward()
            players[f"{name}_optimizer"].step()
    plain.has_weights_of(given.model)
    assert given.run.steps == len(plain.batches)


def counting_in_steps(example):
    given, plain = script(), Plain()
    example(**vars(given), scheduler=ExponentialLR(given.optimizer, 0.9))
    scheduler = ExponentialLR(plain.optimizer, 0.9)
    for step in range(100):
        plain.step(plain.batches[step % 3])
        scheduler.step()
    plain.has_weights_of(given.model)


def early_stopping(example):
    """The score is best after the second epoch, so the seventh is the last, on any start."""

    def start():
        given = script(folder="runs/early")
        with given.run as run:
            found = example(
                **vars(given),
                plateau=ReduceLROnPlateau(given.optimizer, patience=3),
                score=lambda part: {"loss": abs(run.steps - 6.0)},
                valid=run.loader(torch.zeros(4), 4),
            )
            assert found["scores"] == [3, 0, 3, 6, 9, 12, 15]
        plain.has_weights_of(given.model)

    plain = Plain().train(6)
    plain.optimizer.param_groups[0]["lr"] *= 0.1
    plain.train()
    start()
    start()


def ten_predictions():
    """The inputs are already logits, and the last two are wrong."""
    run = samestep.Run(lanes=4)
    logits = torch.eye(3)[[0, 1, 2, 0, 1, 2, 0, 1, 2, 0]]
    labels = torch.tensor([0, 1, 2, 0, 1, 2, 0, 1, 0, 1])
    test = run.loader(TensorDataset(logits, labels), batch_size=7)
    return {**LIBRARIES, "run": run, "model": torch.nn.Identity(), "test": test}


def metrics(example):
    scores = example(**ten_predictions())["scores"]
    assert scores["accuracy"] == 0.8
    assert scores["predicted"].tolist() == [0, 1, 2, 0, 1, 2, 0, 1, 2, 0]


def with_torchmetrics(example):
    import torchmetrics

    given, logged = ten_predictions(), {}
    given["run"].log = logged.update
    example(**given, torchmetrics=torchmetrics)
    # Each class's 2 TP / (2 TP + FP + FN).
    assert logged["f1"].item() == pytest.approx((6 / 8 + 6 / 7 + 4 / 5) / 3)


def skipped_steps(example):
    """The first batch overflows, and the two others don't."""
    given = script(precision="fp16")
    scheduler = torch.optim.lr_scheduler.StepLR(given.optimizer, 1)

    def loss(part):
        return given.loss(part) * (0.01 if given.run.steps else 1000.0)

    example(**vars(given) | {"loss": loss}, scheduler=scheduler)
    assert (given.run.steps, scheduler.last_epoch) == (3, 2)
