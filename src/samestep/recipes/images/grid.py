"""A picture of a batch."""

import math
from pathlib import Path

import torch
from PIL import Image

_MOST_IMAGES = 64
_GAP = 4


def save_grid(images: torch.Tensor, path: Path) -> None:
    """Writes uint8 images as a PNG, enlarged so that small ones can be seen."""
    images = images[:_MOST_IMAGES].cpu().expand(-1, 3, -1, -1)
    zoom = max(1, 64 // max(images.shape[2:]))
    height, width = images.shape[2] * zoom, images.shape[3] * zoom
    columns = min(8, len(images))
    rows = math.ceil(len(images) / columns)
    size = (columns * (width + _GAP) + _GAP, rows * (height + _GAP) + _GAP)
    sheet = Image.new("RGB", size, "white")
    for index, image in enumerate(images):
        tile = Image.fromarray(image.permute(1, 2, 0).contiguous().numpy())
        row, column = divmod(index, columns)
        corner = (_GAP + column * (width + _GAP), _GAP + row * (height + _GAP))
        sheet.paste(tile.resize((width, height), Image.Resampling.NEAREST), corner)
    sheet.save(path)
