import torch
import torch.nn.functional as F
from small_model import Plain, script


def class_weights(example):
    given, plain, weights = script(), Plain(), torch.tensor([1.0, 5.0, 0.2])
    loss = example(**vars(given), weights=weights)["loss"]
    given.run.backward(loss, given.run.split(plain.whole))
    x, y = plain.whole
    F.cross_entropy(plain.model(x), y, weight=weights).backward()
    plain.has_gradients_of(given.model)


def a_sum(example):
    given, plain = script(), Plain()
    given.run.backward(example(**vars(given))["loss"], given.run.split(plain.whole))
    x, y = plain.whole
    F.cross_entropy(plain.model(x), y, reduction="sum").backward()
    plain.has_gradients_of(given.model)


def two_denominators(example):
    def terms(model, part):
        logits = model(part["x"])
        return F.cross_entropy(logits, part["labels"]), logits.square().mean()

    given, plain = script(), Plain()
    x, labels = plain.whole
    labels[[0, 1, 2, 3, 7]] = -100
    batch = {"x": x, "labels": labels}
    loss = example(**vars(given) | {"model": lambda part: terms(given.model, part)})["loss"]
    given.run.backward(loss, given.run.split(batch))
    sum(terms(plain.model, batch)).backward()
    plain.has_gradients_of(given.model)
