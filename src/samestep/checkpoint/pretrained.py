"""Reads the `weights=` of `run.shard`: any run of any tensor, without mapping the file."""

import os
from functools import partial
from io import FileIO
from pathlib import Path

import torch
from safetensors import SafetensorError, safe_open

from samestep.base import limits
from samestep.base.errors import SamestepError
from samestep.checkpoint.contents import BY_NAME, read_into
from samestep.checkpoint.files import read_header
from samestep.parallel.sharded.shards import READER

_ONE, _INDEX = "model.safetensors", "model.safetensors.index.json"


def weight_files(path: Path) -> list[Path]:
    """Those of a folder that `save_pretrained` has written; or `path` itself."""
    if (path / _INDEX).is_file() and not (path / _ONE).is_file():
        names = limits.read_json(path / _INDEX)["weight_map"].values()
        return [path / Path(name).name for name in sorted(set(names))]
    return [path / _ONE if path.is_dir() else path]


def open_weights(given: str | os.PathLike[str]) -> dict[str, torch.Tensor]:
    """By name, tensors on the meta device that have a `READER`."""
    try:
        paths = weight_files(Path(given).expanduser())
        return {name: tensor for each in paths for name, tensor in _listed(each).items()}
    except (OSError, ValueError, KeyError, TypeError, SafetensorError, limits.LimitError) as error:
        raise SamestepError(
            f"weights={str(given)!r} can't be read ({error}). Give a .safetensors file, or a "
            f"folder with {_ONE} or {_INDEX}. For a model on the Hugging Face Hub, that is what "
            "huggingface_hub.snapshot_download returns."
        ) from error


def _listed(path: Path) -> dict[str, torch.Tensor]:
    with safe_open(path, "numpy"), path.open("rb") as file:  # the first checks the header
        header, start = read_header(file)
    header.pop("__metadata__", None)
    found = {}
    for name, entry in header.items():
        dtype, offset = BY_NAME[entry["dtype"]], start + entry["data_offsets"][0]
        found[name] = torch.empty(entry["shape"], dtype=dtype, device="meta")
        setattr(found[name], READER, partial(_read, path, offset, dtype))
    return found


def _read(path: Path, offset: int, dtype: torch.dtype, start: int, stop: int) -> torch.Tensor:
    data = torch.empty((stop - start) * dtype.itemsize, dtype=torch.uint8, device="cpu")
    with FileIO(path) as file:
        read_into(data, file, offset + start * dtype.itemsize, path)
    return data.view(dtype)
