"""The models, data and optimizers that every contestant of throughput.py trains."""

from collections.abc import Callable
from dataclasses import dataclass
from itertools import pairwise

import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.data import TensorDataset

from samestep.recipes.images.models import LeNet


class Transformer(nn.Module):
    def __init__(self):
        super().__init__()
        self.embed = nn.Embedding(256, 256)
        self.positions = nn.Parameter(torch.zeros(64, 256))
        self.layers = nn.ModuleList(
            nn.TransformerEncoderLayer(256, 4, 1024, dropout=0.0, batch_first=True)
            for _ in range(4)
        )
        self.head = nn.Linear(256, 256)

    def forward(self, tokens):
        x = self.embed(tokens) + self.positions
        mask = nn.Transformer.generate_square_subsequent_mask(64, device=x.device)
        for layer in self.layers:
            x = layer(x, mask, is_causal=True)
        return self.head(x)


def _conv_norm(inputs, outputs, size, stride=1):
    convolution = nn.Conv2d(inputs, outputs, size, stride, size // 2, bias=False)
    return nn.Sequential(convolution, nn.BatchNorm2d(outputs))


class Residual(nn.Module):
    def __init__(self, inputs, outputs):
        super().__init__()
        stride = outputs // inputs
        self.first, self.second = (
            _conv_norm(inputs, outputs, 3, stride),
            _conv_norm(outputs, outputs, 3),
        )
        self.shortcut = _conv_norm(inputs, outputs, 1, stride) if stride > 1 else nn.Identity()

    def forward(self, x):
        return self.second(self.first(x).relu_()).add_(self.shortcut(x)).relu_()


def resnet18():
    """With the stem that it has for 32×32 images."""
    blocks = map(Residual, *zip(*pairwise([64, 64, 64, 128, 128, 256, 256, 512, 512]), strict=True))
    head = nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(512, 10)
    return nn.Sequential(_conv_norm(3, 64, 3), nn.ReLU(), *blocks, *head)


def lenet():
    return LeNet(3, 32, 32, 10)


def mlp():
    hidden = [nn.Linear(3072, 2048), nn.ReLU(), nn.Linear(2048, 2048), nn.ReLU()]
    return nn.Sequential(nn.Flatten(), *hidden, nn.Linear(2048, 10))


def images(count):
    """Noise with a tint for each class, so that a few steps lower the loss."""
    labels, tints = torch.randint(10, (count,)), 2 * torch.randn(10, 3, 1, 1)
    return TensorDataset(torch.randn(count, 3, 32, 32).add_(tints[labels]), labels)


def tokens(count):
    inputs = torch.randint(256, (count, 64))
    return TensorDataset(inputs, (inputs + 1) % 256)


def sgd(parameters, **options):
    return torch.optim.SGD(parameters, lr=0.001, momentum=0.9, **options)


def adamw(parameters, **options):
    return torch.optim.AdamW(parameters, lr=1e-4, **options)


def loss(model, batch):
    return F.cross_entropy(model(batch[0]).flatten(0, -2), batch[1].flatten())


@dataclass(frozen=True)
class Workload:
    title: str
    model: Callable
    data: Callable
    optimizer: Callable
    batch_size: int
    # The data set is kept small and read again and again, or it would swamp the memory figures.
    batches: int
    warm_steps: int
    timed_steps: int
    has_batch_norm: bool = False

    def build(self):
        """The same model and data for everyone."""
        torch.manual_seed(0)
        return self.model(), self.data(self.batch_size * self.batches)


WORKLOADS = {
    "A": Workload("LeNet, SGD, batch 8", lenet, images, sgd, 8, 250, 30, 300),
    "B": Workload("LeNet, SGD, batch 128", lenet, images, sgd, 128, 20, 8, 85),
    "C": Workload("MLP 3072-2048-2048-10, AdamW, batch 128", mlp, images, adamw, 128, 8, 2, 12),
    "D": Workload(
        "transformer, 4 layers of 256, AdamW, batch 16", Transformer, tokens, adamw, 16, 6, 2, 7
    ),
    "E": Workload("ResNet-18, SGD, batch 32", resnet18, images, sgd, 32, 4, 3, 6, True),
}
