import pytest
import torch
from small_model import LIBRARIES, Plain, script
from torch.utils.data import TensorDataset

import samestep


def first_example():
    run = samestep.Run(lanes=4)
    logits = torch.eye(3)[[0, 1, 2, 0, 1, 2, 0, 1, 2, 0]]
    labels = torch.tensor([0, 1, 2, 0, 1, 2, 0, 1, 0, 1])
    test = run.loader(TensorDataset(logits, labels), batch_size=7)
    return {**LIBRARIES, "run": run, "model": torch.nn.Identity(), "test": test}


def other_metrics(example):
    """The page has what it prints."""
    example(**first_example())


def metrics_of_a_step(example):
    given, plain, logged = script(), Plain(), {}
    given.run.log = logged.update
    example(**vars(given), batch=given.run.split(plain.whole))
    x, y = plain.whole
    accuracy = (plain.model(x).argmax(1) == y).float().mean()
    assert logged == pytest.approx({"loss": plain.loss((x, y)).item(), "accuracy": accuracy.item()})


def with_torchmetrics(example):
    import torchmetrics

    given, logged = first_example(), {}
    given["run"].log = logged.update
    example(**given, torchmetrics=torchmetrics)
    # Each class's 2 TP / (2 TP + FP + FN).
    assert logged["f1"].item() == pytest.approx((6 / 8 + 6 / 7 + 4 / 5) / 3)
