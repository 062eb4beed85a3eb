"""GPT-2 and ResNet-50 in plain torch, with their optimizers and synthetic data, for gpu.py.

Every operation here has a deterministic CUDA kernel, forward and backward.
"""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial

import torch
import torch.nn.functional as F
from torch import nn

# The targets are noise over a few of the classes. The loss then falls fast to the logarithm of
# this number and stays near it, so contestants whose kernels round differently don't drift apart.
_CLASSES_USED = 16
_BATCHES = 2


class DecoderLayer(nn.Module):
    def __init__(self, width, heads):
        super().__init__()
        self.heads = heads
        self.qkv = nn.Sequential(nn.LayerNorm(width), nn.Linear(width, 3 * width))
        self.merge = nn.Linear(width, width)
        self.mlp = nn.Sequential(
            nn.LayerNorm(width),
            nn.Linear(width, 4 * width),
            nn.GELU("tanh"),
            nn.Linear(4 * width, width),
        )

    def forward(self, x):
        qkv = self.qkv(x).unflatten(2, (3, self.heads, -1)).unbind(2)
        mixed = F.scaled_dot_product_attention(*(t.transpose(1, 2) for t in qkv), is_causal=True)
        x = x + self.merge(mixed.transpose(1, 2).flatten(2))
        return x + self.mlp(x)


class GPT2(nn.Module):
    def __init__(self, layers=12, heads=12, width=768, context=1024, vocabulary=50257):
        super().__init__()
        self.embed = nn.Embedding(vocabulary, width)
        self.positions = nn.Parameter(torch.empty(context, width))
        self.layers = nn.Sequential(*(DecoderLayer(width, heads) for _ in range(layers)))
        self.norm = nn.LayerNorm(width)
        for weight in self.parameters():
            if weight.dim() > 1:
                nn.init.normal_(weight, std=0.02)

    def forward(self, tokens):
        x = self.layers(self.embed(tokens) + self.positions)
        return F.linear(self.norm(x), self.embed.weight)


def _conv_norm(inputs, outputs, size, stride=1):
    conv = nn.Conv2d(inputs, outputs, size, stride, padding=size // 2, bias=False)
    nn.init.kaiming_normal_(conv.weight, mode="fan_out")
    return nn.Sequential(conv, nn.BatchNorm2d(outputs))


class Bottleneck(nn.Module):
    def __init__(self, inputs, width, stride):
        super().__init__()
        outputs = 4 * width
        self.shortcut = _conv_norm(inputs, outputs, 1, stride) if inputs != outputs else None
        self.narrow = _conv_norm(inputs, width, 1)
        self.mix = _conv_norm(width, width, 3, stride)
        self.widen = _conv_norm(width, outputs, 1)
        # A block that starts as its shortcut doesn't amplify rounding errors in the first steps.
        nn.init.zeros_(self.widen[1].weight)

    def forward(self, x):
        branch = self.widen(self.mix(self.narrow(x).relu_()).relu_())
        return branch.add_(x if self.shortcut is None else self.shortcut(x)).relu_()


class ResNet(nn.Module):
    def __init__(self, depths=(3, 4, 6, 3), width=64):
        super().__init__()
        layers = [_conv_norm(3, width, 7, 2), nn.ReLU(inplace=True), nn.MaxPool2d(3, 2, 1)]
        channels = width
        for stage, depth in enumerate(depths):
            for block in range(depth):
                layers.append(Bottleneck(channels, width << stage, 2 if stage and not block else 1))
                channels = 4 * width << stage
        self.layers = nn.Sequential(*layers)
        self.head = nn.Linear(channels, 1000)
        self.to(memory_format=torch.channels_last)

    def forward(self, images):
        # Adaptive average pooling has no deterministic backward on CUDA.
        return self.head(self.layers(images).mean((2, 3)))


def tokens(count, context=1024):
    text = torch.randint(_CLASSES_USED, (count, context + 1))
    return text[:, :-1].contiguous(), text[:, 1:].contiguous()


def images(count, side=224):
    channels_last = torch.randn(count, side, side, 3).permute(0, 3, 1, 2)
    return channels_last, torch.randint(_CLASSES_USED, (count,))


def adamw(model, lr=2e-5, **options):
    decayed = [each for each in model.parameters() if each.dim() > 1]
    others = [each for each in model.parameters() if each.dim() == 1]
    groups = [{"params": decayed, "weight_decay": 0.1}, {"params": others, "weight_decay": 0.0}]
    return torch.optim.AdamW(groups, lr, betas=(0.9, 0.95), **options)


def sgd(model, lr=1e-3, **options):
    return torch.optim.SGD(model.parameters(), lr, momentum=0.9, weight_decay=1e-4, **options)


def loss(model, batch):
    # With more than two dimensions, the loss has no deterministic kernel on CUDA.
    return F.cross_entropy(model(batch[0]).flatten(0, -2).float(), batch[1].flatten())


@dataclass(frozen=True)
class Workload:
    title: str
    model: Callable
    data: Callable
    optimizer: Callable
    samples_per_process: int
    clip: float | None = None

    def build(self, device, processes):
        """The model and the global batches. Drawn on the CPU, they are the same for everyone."""
        torch.manual_seed(0)
        model = self.model().to(device)
        batches = (self.data(self.samples_per_process * processes) for _ in range(_BATCHES))
        return model, [tuple(each.to(device) for each in batch) for batch in batches]


# The batches are sized for a 24 GB card that also holds two idle contestants.
FULL = {
    "gpt2": Workload("GPT-2 (124M)", GPT2, tokens, adamw, 8, clip=1.0),
    "resnet50": Workload("ResNet-50", ResNet, images, sgd, 128),
}
# Higher learning rates, so that the loss falls in the few steps that these take.
SMALL = {
    "gpt2": replace(
        FULL["gpt2"],
        title="Tiny GPT-2",
        model=partial(GPT2, layers=2, heads=2, width=32, context=16, vocabulary=256),
        data=partial(tokens, context=16),
        optimizer=partial(adamw, lr=3e-3),
    ),
    "resnet50": replace(
        FULL["resnet50"],
        title="Tiny ResNet",
        model=partial(ResNet, depths=(2, 1), width=4),
        data=partial(images, side=16),
        optimizer=partial(sgd, lr=0.05),
        samples_per_process=8,
    ),
}
