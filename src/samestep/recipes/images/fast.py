"""A small network that learns in few epochs, with its augmentation, optimizer and schedule."""

import torch
import torch.nn.functional as F
from torch import nn

from samestep import SamestepError

LABEL_SMOOTHING = 0.2
_SHIFT = 2
_WEIGHT_DECAY = 1.3e-3
# Batch norm's scales stay at 1, so its biases alone set how sparse a layer is, and need to move.
_BIAS_RATE = 64
_PEAK_AT = 0.2


class FastNetwork(nn.Module):
    """A fixed layer that whitens 2×2 patches, then blocks of two convolutions and a pooling."""

    def __init__(
        self, channels: int, height: int, width: int, classes: int, widths: tuple[int, ...]
    ) -> None:
        super().__init__()
        if min(height, width) < 16:
            raise SamestepError(
                f"This model needs images of at least 16×16, and these are {width}×{height}. "
                "Use --model small."
            )
        self.whiten = nn.Conv2d(channels, 8 * channels, 2, bias=False).requires_grad_(False)
        layers: list[nn.Module] = [nn.GELU()]
        for before, after in zip((8 * channels, *widths), widths, strict=False):
            layers += [_convolution(before, after), nn.MaxPool2d(2), _norm(after), nn.GELU()]
            layers += [_convolution(after, after), _norm(after), nn.GELU()]
        self.blocks = nn.Sequential(*layers)
        self.head = nn.Linear(widths[-1], classes, bias=False)
        self.to(memory_format=torch.channels_last)  # type: ignore[call-overload]

    def forward(self, images: torch.Tensor) -> torch.Tensor:
        features = self.blocks(self.whiten(images.contiguous(memory_format=torch.channels_last)))
        logits: torch.Tensor = self.head(features.amax((2, 3))) / 9
        return logits

    @torch.no_grad()
    def fit_whitening(self, images: torch.Tensor) -> None:
        """Each filter comes with both signs, so the activation after it loses nothing."""
        patches = F.unfold(images, 2, stride=2).transpose(1, 2).flatten(0, 1).double()
        variances, directions = torch.linalg.eigh(patches.T @ patches / len(patches))
        filters = (directions / (variances + 1e-4).sqrt()).T
        self.whiten.weight.copy_(torch.cat([filters, -filters]).view(self.whiten.weight.shape))


def _convolution(before: int, after: int) -> nn.Module:
    """It starts by passing its input on, so the network is shallow at first."""
    layer = nn.Conv2d(before, after, 3, padding=1, bias=False)
    nn.init.dirac_(layer.weight[:before])
    return layer


def _norm(channels: int) -> nn.Module:
    layer = nn.BatchNorm2d(channels, momentum=0.3)
    layer.weight.requires_grad_(False)
    return layer


def augmented(images: torch.Tensor, flip: bool) -> torch.Tensor:
    """Shifts each image by up to 2 pixels, and mirrors half of them, in one indexing."""
    count, _, height, width = images.shape
    device = images.device
    padded = F.pad(images, [_SHIFT] * 4, mode="reflect").permute(0, 2, 3, 1)
    top, left = torch.randint(2 * _SHIFT + 1, (2, count, 1), device=device)
    rows, columns = (
        top + torch.arange(height, device=device),
        left + torch.arange(width, device=device),
    )
    if flip:
        columns = torch.where(torch.rand(count, 1, device=device) < 0.5, columns.flip(1), columns)
    each = torch.arange(count, device=device)[:, None, None]
    return padded[each, rows[:, :, None], columns[:, None, :]].permute(0, 3, 1, 2)


def make_optimizer(model: nn.Module, lr: float) -> torch.optim.SGD:
    trained = [each for each in model.parameters() if each.requires_grad]
    groups = [
        {
            "params": [each for each in trained if (each.dim() == 1) == are_biases],
            "peak_lr": lr * factor,
            "weight_decay": _WEIGHT_DECAY / factor,
        }
        for are_biases, factor in ((False, 1), (True, _BIAS_RATE))
    ]
    return torch.optim.SGD(groups, lr=lr, momentum=0.85, nesterov=True)


def set_rate(optimizer: torch.optim.Optimizer, done: float) -> None:
    """Up in a line and down in a line, as `done` goes from 0 to 1. It has no state to save."""
    factor = min(0.2 + 0.8 * done / _PEAK_AT, (1 - done) / (1 - _PEAK_AT))
    for group in optimizer.param_groups:
        group["lr"] = group["peak_lr"] * factor
