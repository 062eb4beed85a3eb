"""A fingerprint of a model's exact bits."""

import hashlib
from collections.abc import Mapping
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


def bytes_of(tensor: torch.Tensor) -> memoryview:
    """A tensor's elements in row-major order."""
    flat = tensor.detach().cpu().resolve_conj().contiguous().view(-1)
    return flat.as_strided(flat.shape, (1,)).view(torch.uint8).numpy().data
