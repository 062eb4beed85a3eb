"""Keeps gathered weights out of what autograd saves for the backward pass."""

from collections.abc import Callable
from contextlib import AbstractContextManager
from typing import Any

import torch
from torch.autograd.graph import saved_tensors_hooks

from samestep.base import compat
from samestep.parallel.sharded.shards import shard_of

Again = Callable[[], torch.Tensor]


def without_weights(recall: Callable[[torch.Tensor], Again | None]) -> AbstractContextManager[Any]:
    """In this block, what `recall` gives for a tensor is saved in its place."""

    def pack(tensor: torch.Tensor) -> Any:
        tensor = tensor.detach()
        return recall(tensor) or (tensor, compat.version(tensor))

    outer = compat.saved_tensors_hooks()
    if outer is None or outer[1] is _unpack:
        return saved_tensors_hooks(pack, _unpack)
    # Activation checkpointing decides what to keep. That must not be the parameter itself.
    return saved_tensors_hooks(lambda e: outer[0](e.detach() if shard_of(e) else e), outer[1])


def _unpack(saved: Again | tuple[torch.Tensor, int]) -> torch.Tensor:
    if callable(saved):
        return saved()
    tensor, version = saved
    if compat.version(tensor) != version:  # under hooks, autograd doesn't check this itself
        raise RuntimeError(
            "one of the variables needed for gradient computation has been modified by an inplace "
            f"operation: a tensor of shape {list(tensor.shape)}."
        )
    return tensor


setattr(_unpack, compat.KEEPS_ACTIVATIONS, True)
