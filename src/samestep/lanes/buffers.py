"""Each lane starts from the step's buffers, and lane 0's are kept."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import nn

# Up to this size, copying a buffer is cheaper than finding out whether it changed.
_SMALL_BYTES = 1 << 14


class Buffers:
    """The values of the modules' buffers at one moment."""

    def __init__(self, modules: Sequence[nn.Module]) -> None:
        self._owners = [module._buffers for module in modules if module._buffers]
        self._slots = [
            (owner, name, tensor, None if tensor is None else tensor.detach().clone())
            for owner in self._owners
            for name, tensor in owner.items()
            if tensor is None or tensor.layout is torch.strided
        ]

    def __bool__(self) -> bool:
        return bool(self._slots)

    def tensors(self) -> list[torch.Tensor]:
        return [tensor for _, _, tensor, _ in self._slots if tensor is not None]

    def restore(self) -> None:
        for owner, name, tensor, values in self._slots:
            owner[name] = tensor
            if tensor is not None and values is not None and _may_differ(tensor, values):
                _overwrite(tensor, values)

    def changes(self) -> tuple[list[Any], list[torch.Tensor]]:
        """What has happened to the buffers since, for `apply` on any process."""
        note, tensors = [], []
        for index, (owner, name, tensor, values) in enumerate(self._slots):
            now = owner[name] if name in owner else None  # noqa: SIM401 (TorchScript has no get)
            if now is None:
                note += [] if tensor is None else [[index, None]]
            elif now is not tensor or values is None or _may_differ(now, values):
                note.append([index, now.device.type == "cpu"])
                tensors.append(now.detach().clone())
        return note, tensors

    def apply(self, note: list[Any], tensors: Sequence[torch.Tensor], device: torch.device) -> None:
        """Makes the buffers what they were at first, plus the given changes."""
        arrived = iter(tensors)
        changed = {index: None if cpu is None else (next(arrived), cpu) for index, cpu in note}
        for index, (owner, name, tensor, values) in enumerate(self._slots):
            owner[name] = tensor
            if index not in changed:
                if tensor is not None and values is not None and _may_differ(tensor, values):
                    _overwrite(tensor, values)
            elif (change := changed[index]) is None:
                owner[name] = None
            elif tensor is None:
                owner[name] = change[0].to("cpu" if change[1] else device, copy=True)
            else:
                _overwrite(tensor, change[0])


def _may_differ(tensor: torch.Tensor, values: torch.Tensor) -> bool:
    # Version counters can't tell: batch norm and edits through .data leave them alone.
    if tensor.nbytes <= _SMALL_BYTES and tensor.is_contiguous():
        return True
    return tensor.dtype != values.dtype or not torch.equal(tensor, values)


def _overwrite(tensor: torch.Tensor, values: torch.Tensor) -> None:
    # Through .data, so that a waiting lane's graph doesn't take this for an in-place edit.
    if tensor.shape == values.shape and tensor.dtype == values.dtype and 0 not in tensor.stride():
        tensor.data.copy_(values, non_blocking=tensor.is_cuda)
    else:
        tensor.data = values.to(tensor.device, copy=True)
