"""Layers that work across lanes."""

from collections.abc import Iterable
from typing import TypeVar

import torch
import torch.nn.functional as F
from torch import nn

from samestep.base import compat
from samestep.base.errors import SamestepError
from samestep.lanes.collectives import all_gather, all_reduce

__all__ = ["AllReduceReLU", "SyncBatchNorm", "convert_sync_batchnorm"]

M = TypeVar("M", bound=nn.Module)

_PLAIN_BATCH_NORMS = (nn.BatchNorm1d, nn.BatchNorm2d, nn.BatchNorm3d, nn.SyncBatchNorm)


class AllReduceReLU(nn.Module):
    """ReLU, then the sum over the lanes of `group`. With `inplace`, ReLU overwrites the input."""

    def __init__(self, group: Iterable[int] | None = None, inplace: bool = False) -> None:
        super().__init__()
        self.group = None if group is None else tuple(group)
        self.inplace = inplace

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        return all_reduce(F.relu(x, self.inplace), group=self.group)

    def extra_repr(self) -> str:
        return f"group={self.group}, inplace={self.inplace}"


class SyncBatchNorm(compat.BatchNorm):
    """Batch norm over the samples of all lanes of `group`, for inputs of shape (N, C, ...).

    Its arguments and `state_dict` are those of torch's batch norm.
    """

    def __init__(
        self,
        num_features: int,
        eps: float = 1e-5,
        momentum: float | None = 0.1,
        affine: bool = True,
        track_running_stats: bool = True,
        device: torch.device | str | None = None,
        dtype: torch.dtype | None = None,
        *,
        bias: bool = True,
        group: Iterable[int] | None = None,
    ) -> None:
        super().__init__(num_features, eps, momentum, affine, track_running_stats, device, dtype)
        if not bias:
            self.register_parameter("bias", None)
        self.group = None if group is None else tuple(group)

    def reset_parameters(self) -> None:
        # Older versions of torch take a bias for granted.
        self.reset_running_stats()
        for parameter, value in ((self.weight, 1.0), (self.bias, 0.0)):
            if parameter is not None:
                nn.init.constant_(parameter, value)

    def _check_input_dim(self, input: torch.Tensor) -> None:
        if input.dim() < 2 or input.shape[1] != self.num_features:
            raise SamestepError(
                f"SyncBatchNorm needs the shape (N, {self.num_features}, ...), and got "
                f"{list(input.shape)}."
            )

    def forward(self, input: torch.Tensor) -> torch.Tensor:
        if not self.training and self.running_mean is not None:
            return super().forward(input)
        self._check_input_dim(input)
        x = input if input.itemsize >= 4 else input.float()
        shape = (1, -1, *[1] * (x.dim() - 2))
        # Sums are taken around a rough mean, which as a constant has no effect on the gradient.
        rough = x.detach().mean([0, *range(2, x.dim())]) if x.numel() else x.new_zeros(x.shape[1])
        centred = x - rough.view(shape)
        mean, variance, count = self._statistics(centred, rough)
        if self.training and self.track_running_stats and self.running_mean is not None:
            self._remember(mean.detach(), variance.detach() * count / (count - 1))
        scale = torch.rsqrt(variance + self.eps)
        if self.weight is not None:
            scale = scale * self.weight
        shift = (rough - mean) * scale
        if self.bias is not None:
            shift = shift + self.bias
        normalised = centred * scale.to(x.dtype).view(shape) + shift.to(x.dtype).view(shape)
        return normalised.to(input.dtype)

    def _statistics(
        self, centred: torch.Tensor, rough: torch.Tensor
    ) -> tuple[torch.Tensor, torch.Tensor, torch.Tensor]:
        """Joins the lanes' means and centred squares, so a large mean cancels no digits."""
        dims, count = [0, *range(2, centred.dim())], centred.numel() // self.num_features
        sums, squares = centred.sum(dims).double(), centred.square().sum(dims).double()
        offset = sums / max(count, 1)
        mine = torch.stack([torch.full_like(sums, count), rough + offset, squares - sums * offset])
        counts, means, spreads = all_gather(mine[None], group=self.group).unbind(1)
        total = counts.detach().sum(0)
        if count < 2 and total[0] < 2:
            raise SamestepError(
                "SyncBatchNorm got one value for each channel in the whole batch. Use "
                "drop_last=True, or a larger batch."
            )
        mean = (counts * means).sum(0) / total
        return mean, (spreads + counts * (means - mean).square()).sum(0) / total, total

    def _remember(self, mean: torch.Tensor, variance: torch.Tensor) -> None:
        assert self.running_mean is not None
        assert self.running_var is not None
        assert self.num_batches_tracked is not None
        self.num_batches_tracked.add_(1)
        rate = 1 / int(self.num_batches_tracked) if self.momentum is None else self.momentum
        self.running_mean.lerp_(mean.to(self.running_mean.dtype), rate)
        self.running_var.lerp_(variance.to(self.running_var.dtype), rate)


def convert_sync_batchnorm(module: M, group: Iterable[int] | None = None) -> M:
    """Replaces torch's batch norm layers in `module`, keeping their parameters and buffers.

    Subclasses are left alone, since their `forward` may do more.
    """
    group = None if group is None else tuple(group)
    if type(module) in _PLAIN_BATCH_NORMS:
        # The same object under a new class keeps its tensors, mode, hooks and any second parent.
        module.__class__ = SyncBatchNorm  # type: ignore[assignment]
        vars(module)["group"] = group
    for child in module.children():
        convert_sync_batchnorm(child, group)
    return module
