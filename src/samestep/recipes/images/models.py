"""The image recipe's networks."""

import torch
import torch.nn.functional as F
from torch import nn

from samestep import SamestepError


class LeNet(nn.Module):
    """The network of PyTorch's CIFAR-10 tutorial, for any image of at least 16×16."""

    def __init__(self, channels: int, height: int, width: int, classes: int) -> None:
        super().__init__()
        if min(height, width) < 16:
            raise SamestepError(
                f"lenet needs images of at least 16×16, and these are {width}×{height}. "
                "Use --model small."
            )
        self.conv1 = nn.Conv2d(channels, 6, 5)
        self.conv2 = nn.Conv2d(6, 16, 5)
        self.fc1 = nn.Linear(16 * (height // 4 - 3) * (width // 4 - 3), 120)
        self.fc2 = nn.Linear(120, 84)
        self.fc3 = nn.Linear(84, classes)

    def forward(self, images: torch.Tensor) -> torch.Tensor:
        x = F.max_pool2d(F.relu(self.conv1(images)), 2)
        x = F.max_pool2d(F.relu(self.conv2(x)), 2)
        x = F.relu(self.fc2(F.relu(self.fc1(x.flatten(1)))))
        logits: torch.Tensor = self.fc3(x)
        return logits


def small(channels: int, height: int, width: int, classes: int) -> nn.Module:
    """Two convolutions with batch norm, for images of any size."""
    return nn.Sequential(
        nn.Conv2d(channels, 16, 3, padding=1, bias=False),
        nn.BatchNorm2d(16),
        nn.ReLU(),
        nn.Conv2d(16, 32, 3, stride=2, padding=1, bias=False),
        nn.BatchNorm2d(32),
        nn.ReLU(),
        nn.Flatten(),
        nn.Dropout(0.2),
        nn.Linear(32 * ((height + 1) // 2) * ((width + 1) // 2), classes),
    )
