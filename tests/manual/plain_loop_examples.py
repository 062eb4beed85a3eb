import pytest
import torch
from small_model import Plain, script


def the_script(example):
    names = example()
    right = names["model"](names["inputs"][1000:]).argmax(1) == names["labels"][1000:]
    assert names["scores"] == {"accuracy": int(right.sum()) / 200}
    assert names["run"].steps == 3 * 16


def a_mean_over_tokens(example):
    given, plain = script(), Plain()
    plain.whole[1][[0, 1, 2, 3, 4, 7]] = -100  # all of the first lane, and one of the second
    example(**vars(given), batch=given.run.split(plain.whole))
    plain.loss(plain.whole).backward()
    plain.has_gradients_of(given.model)


def figures(example):
    given, plain = script(), Plain()
    found = example(**vars(given))["figures"]
    loss = right = 0
    for x, y in plain.batches:
        loss += plain.loss((x, y)).item() * len(y)
        right += int((plain.model(x).argmax(1) == y).sum())
        plain.step((x, y))
    assert found == pytest.approx({"loss": loss / 20, "accuracy": right / 20}, rel=1e-5)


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
