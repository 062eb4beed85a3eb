"""What a load returns, what it raises, and what the reader of a format hands to the cache."""

from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
import numpy.typing as npt
import torch

from samestep.recipes.terminal import harmless

Pixels = npt.NDArray[np.uint8]
Labels = npt.NDArray[np.integer[Any]]


class DataError(Exception):
    """The data can't be used. The message names the file, the cause and the fix.

    It is no `SamestepError`, since the readers take a `RuntimeError` for a damaged archive.
    """

    def __str__(self) -> str:
        return harmless(super().__str__())


class Split(NamedTuple):
    """Images (uint8, N × C × H × W, contiguous, C is 1 or 3) and their labels (int64, N)."""

    images: torch.Tensor
    labels: torch.Tensor


@dataclass(frozen=True)
class ImageSet:
    """A labelled set of images. A label is an index into `classes`."""

    name: str
    classes: tuple[str, ...]
    train: Split
    test: Split


@dataclass(frozen=True)
class Contents:
    """A set whose size is known, and whose images are yet to be read."""

    classes: tuple[str, ...]
    train_labels: Labels
    test_labels: Labels
    shape: tuple[int, ...]
    """Of one image: channels, height, width."""
    pixels: Iterable[Pixels]
    """The training images and then the test images, a few at a time along the first axis."""
