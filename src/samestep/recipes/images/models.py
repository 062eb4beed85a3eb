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


class TunedLeNet(LeNet):
    """The same function of the same weights, with the CPU kernels that are quickest for it."""

    def forward(self, images: torch.Tensor) -> torch.Tensor:
        x = _convolved_and_pooled(self.conv2, _convolved_and_pooled(self.conv1, images))
        logits: torch.Tensor = self.fc3(F.relu(self.fc2(F.relu(self.fc1(x.flatten(1))))))
        return logits


def _convolved_and_pooled(layer: nn.Conv2d, x: torch.Tensor) -> torch.Tensor:
    if x.is_cpu and len(x) <= 4:
        # oneDNN takes longer to set up than torch's own kernel takes for so few images.
        x = torch.ops.aten.thnn_conv2d(x, layer.weight, layer.kernel_size, layer.bias)
    else:
        # Pooling is vectorised over the channels only when they come last.
        x = layer(x).contiguous(memory_format=torch.channels_last)
    # The two commute, and this way round ReLU has a quarter of the work.
    return F.relu(F.max_pool2d(x, 2))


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
