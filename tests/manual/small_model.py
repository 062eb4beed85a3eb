"""What the manual's fragments take for granted, and plain PyTorch to compare them with."""

import copy
from types import SimpleNamespace

import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.data import TensorDataset

import samestep

LIBRARIES = {"torch": torch, "nn": nn, "F": F, "samestep": samestep}


def samples(count):
    x = 3 * torch.randn(count, 3, generator=torch.Generator().manual_seed(count))
    return x, x.argmax(1)


def is_close(found, expected, atol=1e-5):
    """For tensors in lists and dicts. torch.testing takes longer to import than a page to run."""
    if isinstance(expected, dict):
        return found.keys() == expected.keys() and is_close(
            [found[key] for key in expected], list(expected.values()), atol
        )
    if isinstance(expected, list):
        return all(is_close(*pair, atol) for pair in zip(found, expected, strict=True))
    return found.shape == expected.shape and torch.allclose(found, expected, atol=atol)


def network():
    """The same one each time."""
    with torch.random.fork_rng():
        torch.manual_seed(0)
        return nn.Linear(3, 3)


def sgd(parameters):
    return torch.optim.SGD(parameters, lr=0.1, momentum=0.9)


def loss_of(model):
    return lambda part: F.cross_entropy(model(part[0]), part[1])


def script(count=20, folder=None, tracks=True, **options):
    """The names of a script up to its loop. The last batch is short."""
    run, model = samestep.Run(folder, lanes=4, **options), network()
    optimizer, train = sgd(model.parameters()), run.loader(TensorDataset(*samples(count)), 8)
    if tracks:
        run.track(model=model, optimizer=optimizer, train=train)
    names = {"run": run, "model": model, "optimizer": optimizer, "train": train}
    return SimpleNamespace(**LIBRARIES, **names, loss=loss_of(model))


class Plain:
    """The same model, optimizer and batches without samestep."""

    def __init__(self, count=20, model=None):
        self.model = network() if model is None else copy.deepcopy(model)
        self.optimizer, self.loss = sgd(self.model.parameters()), loss_of(self.model)
        self.whole = samples(count)
        self.batches = list(zip(*(each.split(8) for each in self.whole), strict=True))

    def step(self, batch, optimizer=None, clip=None):
        self.model.zero_grad()
        self.loss(batch).backward()
        if clip:
            nn.utils.clip_grad_norm_(self.model.parameters(), clip)
        (optimizer or self.optimizer).step()

    def train(self, epochs=1, optimizer=None):
        for batch in self.batches * epochs:
            self.step(batch, optimizer)
        return self

    def has_weights_of(self, model, atol=1e-5):
        assert is_close(model.state_dict(), self.model.state_dict(), atol)

    def has_gradients_of(self, model):
        ours, theirs = ([p.grad for p in each.parameters()] for each in (self.model, model))
        assert is_close(theirs, ours)


def two_players(model):
    """As in a GAN: the weight descends the loss, and the bias climbs it."""
    loss = loss_of(model)
    return {
        "critic_loss": loss,
        "generator_loss": lambda part: -loss(part),
        "critic_optimizer": sgd([model.weight]),
        "generator_optimizer": sgd([model.bias]),
    }
