"""Under autocast a matrix is gathered in 16 bits, which are those that autocast would make."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import nn

from samestep.parallel.sharded.shards import Shard, shard_of

_CONVOLUTIONS = nn.Conv1d, nn.Conv2d, nn.Conv3d
_OPERATIONS = frozenset({F.linear, F.conv1d, F.conv2d, F.conv3d, torch.addmm})


def matrices_of(model: nn.Module) -> set[Shard]:
    """A guess that affects speed alone: any other use of these gathers all 32 bits."""
    found: dict[bool, set[Shard]] = {True: set(), False: set()}
    for module in model.modules():
        # Conv1D is GPT-2's linear layer.
        is_product = (
            type(module) in (nn.Linear, *_CONVOLUTIONS) or type(module).__name__ == "Conv1D"
        )
        for name, parameter in module.named_parameters(recurse=False):
            if shard := shard_of(parameter):
                found[is_product and name == "weight" and parameter.dtype is torch.float].add(shard)
    return found[True] - found[False]


def dtype_now(device: torch.device) -> str:
    """Autocast's, or "" where that is off."""
    if not torch.is_autocast_enabled(device.type):
        return ""
    return str(torch.get_autocast_dtype(device.type)).removeprefix("torch.")


def is_cast_by(func: Any) -> bool:
    return func in _OPERATIONS


def as_cast_of(parameter: torch.Tensor, values: torch.Tensor) -> torch.Tensor:
    cast: torch.Tensor = _Cast.apply(parameter, [values])  # type: ignore[no-untyped-call]
    return cast


class _Cast(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, parameter: torch.Tensor, values: list[torch.Tensor]) -> torch.Tensor:
        return values[0].detach()

    @staticmethod
    def backward(ctx: Any, gradient: torch.Tensor) -> tuple[torch.Tensor, None]:
        return gradient.float(), None
