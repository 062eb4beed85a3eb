"""A fingerprint of a model's exact bits."""

import ctypes
import hashlib
import zlib
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import torch
from torch import nn

from samestep.base import compat
from samestep.base.nests import leaves

_SMALL_BYTES = 1 << 14
_HEAD_BYTES = 64
_NUMBERS = frozenset({int, float, bool})
# The attribute in which a sharded parameter has its `Shard`.
SHARD = "samestep_shard"


def digest(model: nn.Module | Mapping[str, Any]) -> str:
    """16 hex digits of the SHA-256 of a model's (or a state dict's) names, shapes and bytes.

    For a sharded model every process calls it, and holds one weight at a time.
    """
    state = entries_of(model) if isinstance(model, nn.Module) else model
    total = hashlib.sha256()
    for name in sorted(state):
        if isinstance(value := state[name], torch.Tensor):
            value = shard.whole() if (shard := getattr(value, SHARD, None)) else value
            total.update(f"{name} {value.dtype} {list(value.shape)}\n".encode())
            total.update(bytes_of(value.to_dense()))
    return total.hexdigest()[:16]


def entries_of(model: nn.Module) -> dict[str, Any]:
    """The state dict. It has sharded parameters themselves, and gathers none."""
    is_sharded = any(getattr(each, SHARD, None) for each in model.parameters())
    return model.state_dict(keep_vars=True) if is_sharded else model.state_dict()


def flat_bytes(tensor: torch.Tensor) -> torch.Tensor:
    flat = tensor.detach().resolve_conj().contiguous().view(-1)
    return flat.as_strided(flat.shape, (1,)).view(torch.uint8)


def bytes_of(tensor: torch.Tensor) -> memoryview:
    """A tensor's elements in row-major order."""
    # A copy, since `numpy` marks a tensor's memory for good as that of an array.
    return flat_bytes(tensor.to("cpu", copy=True)).numpy().data


def is_dense(tensor: torch.Tensor) -> bool:
    """Whether its elements fill a run of memory, in any order of dimensions (channels_last)."""
    order = sorted(range(tensor.dim()), key=tensor.stride().__getitem__, reverse=True)
    return tensor.permute(order).is_contiguous()


class Heads:
    """Reads the first bytes of each tensor that is dense and on the CPU, and of any other none.

    Version counters miss an edit through `.data`. This finds one that touches a whole tensor.
    """

    def __init__(self) -> None:
        self._addresses: list[int] = []
        self._heads: list[Any] = []

    def read(self, tensors: Sequence[torch.Tensor]) -> list[bytes]:
        addresses = list(map(torch.Tensor.data_ptr, tensors))
        if addresses != self._addresses:
            self._addresses = addresses
            self._heads = [
                (ctypes.c_char * min(each.nbytes, _HEAD_BYTES)).from_address(address)
                # A subclass that wraps other tensors has a size, and no address.
                if address and each.is_cpu and is_dense(each)
                else b""
                for each, address in zip(tensors, addresses, strict=True)
            ]
        return list(map(bytes, self._heads))


def word_sums(tensors: Sequence[torch.Tensor], device: torch.device) -> torch.Tensor:
    """The wrapping sum of each tensor's words, taken where it is. It shows an edit cheaply."""
    sums = []
    for tensor in tensors:
        data = flat_bytes(tensor.to_dense())
        data = data.clone() if data.storage_offset() % 8 else data
        whole = len(data) // 8 * 8
        total = data[:whole].view(torch.int64).sum()
        sums.append((total + data[whole:].sum() if whole < len(data) else total).to(device))
    return torch.stack(sums) if sums else torch.zeros(0, dtype=torch.int64, device=device)


def checksum(nest: Any) -> int:
    """Of the numbers and text in a nest. Other objects, and tensors on a GPU, count for nothing."""
    total = 0

    for leaf in leaves(nest, is_data):
        if (
            isinstance(leaf, np.ndarray)
            and leaf.dtype.kind in "biuf"
            and leaf.nbytes > _SMALL_BYTES
        ):
            leaf = torch.from_numpy(leaf.flatten().view(np.uint8))
        if isinstance(leaf, torch.Tensor):
            is_readable = leaf.is_cpu and compat.is_plain(leaf)
            leaf = condensed(flat_bytes(leaf)).numpy().data if is_readable else b""
        elif isinstance(leaf, np.ndarray | np.generic):
            leaf = b"" if leaf.dtype.hasobject else leaf.tobytes()
        elif not isinstance(leaf, bytes):
            leaf = ascii(leaf).encode()
        total = zlib.crc32(leaf, total)
    return total


def is_data(value: Any) -> bool:
    if type(value) is list and value and type(value[0]) in _NUMBERS:
        return _NUMBERS.issuperset(map(type, value))
    return isinstance(value, torch.Tensor | np.ndarray | np.generic | bytes | str | int | float)


def condensed(data: torch.Tensor) -> torch.Tensor:
    """A new tensor. Summing blocks of words is far quicker than a CRC, and keeps their order.

    The fronts' checkpoints hold hashes of it, so it can't change.
    """
    if len(data) <= _SMALL_BYTES:
        return data.clone()
    data, whole = data.clone() if data.storage_offset() % 8 else data, len(data) // 512 * 512
    sums = data[:whole].view(torch.int64).view(-1, 64).sum(1)
    return torch.cat([sums.view(torch.uint8), data[whole:]])


def row_sums(tensor: torch.Tensor) -> torch.Tensor:
    """The wrapping sum of each row's words, taken where it is."""
    rows = flat_bytes(tensor).view(len(tensor), -1)
    is_aligned = rows.numel() and not (rows.shape[1] % 8 or rows.storage_offset() % 8)
    return (rows.view(torch.int64) if is_aligned else rows).sum(1)
