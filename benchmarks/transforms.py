"""The usual per-image transforms, and a dataset that applies them.

They take the steps that torchvision's take, and draw from torch's generator as those do.
"""

import io
import math

import numpy as np
import torch
from PIL import Image, ImageOps
from torch.utils.data import Dataset


class Pictures(Dataset):
    """Makes a PIL image of `items[i]`, and passes it through `transforms`."""

    def __init__(self, items, labels, *transforms):
        self.items, self.labels, self.transforms = items, labels, transforms

    def __len__(self):
        return len(self.labels)

    def __getitem__(self, index):
        image = self.items[index]
        for transform in self.transforms:
            image = transform(image)
        return image, self.labels[index]


def _below(limit):
    return torch.randint(limit, (1,)).item()


def _uniform(low, high):
    return torch.empty(1).uniform_(low, high).item()


def decode(jpeg):
    return Image.open(io.BytesIO(jpeg)).convert("RGB")


def padded_crop(image, padding=4):
    left, top = _below(2 * padding + 1), _below(2 * padding + 1)
    box = left, top, left + image.width, top + image.height
    return ImageOps.expand(image, padding).crop(box)


def resized_crop(image, side=224):
    area = image.width * image.height * _uniform(0.08, 1)
    aspect = math.exp(_uniform(math.log(3 / 4), math.log(4 / 3)))
    width = min(image.width, round(math.sqrt(area * aspect)))
    height = min(image.height, round(math.sqrt(area / aspect)))
    left, top = _below(image.width - width + 1), _below(image.height - height + 1)
    box = left, top, left + width, top + height
    return image.crop(box).resize((side, side), Image.Resampling.BILINEAR)


def flip(image):
    return image.transpose(Image.Transpose.FLIP_LEFT_RIGHT) if torch.rand(1) < 0.5 else image


def to_tensor(image):
    return torch.from_numpy(np.array(image)).permute(2, 0, 1).contiguous().float().div(255)


def normalise(tensor, mean=(0.5, 0.5, 0.5), deviation=(0.5, 0.5, 0.5)):
    mean, deviation = torch.as_tensor(mean), torch.as_tensor(deviation)
    if (deviation == 0).any():
        raise ValueError("a deviation is 0")
    return tensor.clone().sub_(mean.view(-1, 1, 1)).div_(deviation.view(-1, 1, 1))
