"""tests/release/test_migration.py runs the diff's old side too, and resumes both."""

import sys
from types import SimpleNamespace

import pytest
import torch
from small_model import Plain, network, samples, script
from torch.utils.data import TensorDataset


def from_a_plain_loop(example):
    """The set is one batch, so that a plain loop needn't shuffle alike."""
    data, plain = TensorDataset(*samples(64)), Plain(64)
    sys.modules["mine"] = SimpleNamespace(Net=network, train_set=data, test_set=data)
    for _ in range(5):
        plain.step(plain.whole)
    plain.has_weights_of(example()["model"])


def keeping_the_body(example):
    given, plain, logged, expected = script(), Plain(), [], []
    given.run.log = logged.append
    inputs, labels = samples(11)
    example(**vars(given), test=given.run.loader(TensorDataset(inputs, labels), 8))
    for _ in range(3):
        loss = 0
        for batch in plain.batches:
            loss += plain.loss(batch).item() * len(batch[1])
            plain.step(batch, clip=1.0)
        right = int((plain.model(inputs).argmax(1) == labels).sum())
        expected += [{"loss": loss / 20}, {"accuracy": right / 11}]
    assert logged == [pytest.approx(each, rel=1e-5) for each in expected]
    assert given.run.steps == 3 * 3
    plain.has_weights_of(given.model)


def a_scaler(example):
    """Inputs this small don't overflow at the first scale, so no step is skipped."""
    given, plain = script(tracks=False), Plain()
    x, y = plain.whole
    x /= 20
    given.train = given.run.loader(torch.utils.data.TensorDataset(x, y), 8)
    given.run.track(model=given.model, optimizer=given.optimizer, train=given.train)
    example(**vars(given))
    plain.train().has_weights_of(given.model, atol=1e-3)
    assert given.run.figures()["loss"] < 2
