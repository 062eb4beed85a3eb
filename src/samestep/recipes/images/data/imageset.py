"""What a load returns, and what it raises."""

from dataclasses import dataclass

import numpy as np
import numpy.typing as npt
import torch

Pixels = npt.NDArray[np.uint8]


class DataError(Exception):
    """The data can't be used. The message names the file, the cause and the fix."""


@dataclass(frozen=True)
class Split:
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


def split_of(images: Pixels, labels: npt.ArrayLike) -> Split:
    """Wrap arrays as a split, copying only those that torch can't use as they are."""
    return Split(
        torch.from_numpy(np.require(images, np.uint8, ["C", "W"])),
        torch.from_numpy(np.require(np.asarray(labels), np.int64, ["C", "W"])),
    )
