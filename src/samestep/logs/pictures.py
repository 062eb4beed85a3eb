"""What `run.log_image` and `run.log_confusion` store.

A file is named after its content, so a row that points to it is the same after any resume.
"""

import hashlib
import json
import math
import struct
import zlib
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import torch

from samestep.base import limits
from samestep.base.errors import SamestepError

_MOST_TILES, _COLUMNS, _GAP, _TILE = 64, 8, 4, 64
_PNG_COLOUR_TYPES = {1: 0, 3: 2, 4: 6}  # by the number of channels


def png(image: Any) -> bytes:
    """`image` is [H, W], [C, H, W], or a batch [N, C, H, W], of which this makes a grid."""
    pixels = _tensor("run.log_image", image)
    shape = list(pixels.shape)
    pixels = pixels[None] if pixels.dim() == 2 else pixels
    if pixels.dim() not in (3, 4) or pixels.shape[-3] not in _PNG_COLOUR_TYPES or 0 in shape:
        raise SamestepError(
            f"run.log_image got the shape {shape}. It needs [H, W], [C, H, W] or [N, C, H, W], "
            "with 1, 3 or 4 channels. If the channels come last, pass image.movedim(-1, -3)."
        )
    pixels = _grid(_as_bytes(pixels[:_MOST_TILES])) if pixels.dim() == 4 else _as_bytes(pixels)
    channels, height, width = pixels.shape
    # Each row begins with the number of its filter, and 0 is none.
    rows = torch.nn.functional.pad(pixels.permute(1, 2, 0).reshape(height, -1), (1, 0))
    chunks = [
        b"IHDR" + struct.pack(">IIBB3x", width, height, 8, _PNG_COLOUR_TYPES[channels]),
        b"IDAT" + zlib.compress(rows.numpy().tobytes()),
        b"IEND",
    ]
    return b"\x89PNG\r\n\x1a\n" + b"".join(
        struct.pack(">I", len(chunk) - 4) + chunk + struct.pack(">I", zlib.crc32(chunk))
        for chunk in chunks
    )


def _tensor(call: str, value: Any) -> torch.Tensor:
    try:
        return torch.as_tensor(value).detach().cpu()
    except (TypeError, ValueError, RuntimeError):
        raise SamestepError(
            f"{call} can't make a tensor of this {type(value).__name__}. Pass a tensor or a NumPy "
            "array of numbers."
        ) from None


def _as_bytes(pixels: torch.Tensor) -> torch.Tensor:
    if pixels.is_floating_point() or pixels.dtype == torch.bool:
        pixels = (pixels.float().nan_to_num() * 255).round()
    return pixels.clamp(0, 255).to(torch.uint8)


def _grid(images: torch.Tensor) -> torch.Tensor:
    zoom = max(1, _TILE // max(images.shape[2:]))
    images = images.repeat_interleave(zoom, 2).repeat_interleave(zoom, 3)
    count, channels, height, width = images.shape
    columns = min(_COLUMNS, count)
    size = math.ceil(count / columns) * (height + _GAP) + _GAP, columns * (width + _GAP) + _GAP
    sheet = images.new_full((channels, *size), 255)
    for index, image in enumerate(images):
        row, column = divmod(index, columns)
        top, left = _GAP + row * (height + _GAP), _GAP + column * (width + _GAP)
        sheet[:, top : top + height, left : left + width] = image
    return sheet


def confusion(labels: Any, predictions: Any, classes: Sequence[object]) -> bytes:
    """Only the pairs that occur are listed, so that thousands of classes stay small."""
    true, predicted = (_tensor("run.log_confusion", each) for each in (labels, predictions))
    if true.shape != predicted.shape or predicted.is_floating_point() or true.is_floating_point():
        raise SamestepError(
            f"run.log_confusion got labels of {list(true.shape)} {true.dtype} and predictions of "
            f"{list(predicted.shape)} {predicted.dtype}. It needs one class number for each "
            "sample in both, as logits.argmax(1) gives."
        )
    size, both = len(classes), torch.stack([true.flatten().long(), predicted.flatten().long()])
    if len(outside := both[(both < 0) | (both >= size)]):
        raise SamestepError(
            f"run.log_confusion got the class number {int(outside[0])}, but {size} class names. "
            "Pass a name for each class, and leave out the samples without one."
        )
    pairs, counts = (both[0] * size + both[1]).unique(return_counts=True)
    cells = torch.stack([pairs // size, pairs % size, counts], 1).tolist()
    return json.dumps({"classes": list(map(str, classes)), "cells": cells}).encode()


def store(folder: Path, data: bytes, suffix: str) -> str:
    """Returns the file's path inside the run's `folder`."""
    if len(data) > limits.FILE_BYTES:
        raise SamestepError(
            f"The picture has {len(data):,} bytes, and the limit is {limits.FILE_BYTES:,}. Log "
            "fewer or smaller images."
        )
    name = f"images/{hashlib.sha256(data).hexdigest()[:16]}{suffix}"
    unfinished = folder / "images" / ".partial"
    try:
        unfinished.parent.mkdir(exist_ok=True)
        unfinished.write_bytes(data)
        unfinished.replace(folder / name)
    except OSError as error:
        raise SamestepError(
            f"Can't write {folder / name}: {error.strerror}. Free some space or fix the folder's "
            "permissions, then run the same command again."
        ) from None
    return name
