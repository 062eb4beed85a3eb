"""A fingerprint of a model's exact bits."""

import hashlib
from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import nn


def digest(model: nn.Module | Mapping[str, Any]) -> str:
    """16 hex digits of the SHA-256 of a model's (or a state dict's) names, shapes and bytes."""
    state = model.state_dict() if isinstance(model, nn.Module) else model
    total = hashlib.sha256()
    for name, value in sorted(state.items()):
        if isinstance(value, torch.Tensor):
            total.update(f"{name} {value.dtype} {list(value.shape)}\n".encode())
            total.update(bytes_of(value.to_dense()))
    return total.hexdigest()[:16]


def flat_bytes(tensor: torch.Tensor) -> torch.Tensor:
    flat = tensor.detach().resolve_conj().contiguous().view(-1)
    return flat.as_strided(flat.shape, (1,)).view(torch.uint8)


def bytes_of(tensor: torch.Tensor) -> memoryview:
    """A tensor's elements in row-major order."""
    return flat_bytes(tensor.cpu()).numpy().data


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
