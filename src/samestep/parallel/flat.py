"""Views between parameters and flat buffers."""

from collections.abc import Sequence
from itertools import pairwise

import torch

from samestep.base.scalars import Scalar
from samestep.parallel.layout import Item, Piece


def overlap(tensors: Sequence[torch.Tensor]) -> bool:
    """Whether any of these dense tensors share memory, as weights tied through `.data` do."""
    spans = sorted((each.data_ptr(), each.nbytes) for each in tensors if each.nbytes)
    return any(start + size > later for (start, size), (later, _) in pairwise(spans))


def in_memory_order(tensor: torch.Tensor) -> torch.Tensor:
    """A flat view of a dense tensor's elements."""
    return tensor.detach().as_strided((tensor.numel(),), (1,))


def piece_of(tensor: torch.Tensor, piece: Piece) -> torch.Tensor:
    return in_memory_order(tensor)[piece.start : piece.stop]


def laid_out_like(tensor: torch.Tensor, parameter: torch.Tensor) -> torch.Tensor:
    if tensor.stride() == parameter.stride():
        return tensor
    device = tensor.device if parameter.is_meta else parameter.device
    return torch.empty_like(parameter, dtype=tensor.dtype, device=device).copy_(tensor)


def sum_dtype(dtype: torch.dtype, compresses: bool = False) -> torch.dtype:
    if compresses and not dtype.is_complex:
        return torch.bfloat16
    return dtype if dtype.itemsize >= 4 else torch.float


def scale(sums: torch.Tensor, factor: Scalar, out: torch.Tensor) -> torch.Tensor:
    """The gradient, in the dtype of `out`, which may be `sums`."""
    if sums.itemsize < out.itemsize:
        sums = out.copy_(sums)
    if sums is not out or isinstance(factor, torch.Tensor) or factor != 1:
        torch.mul(as_real(sums), factor, out=as_real(out))
    return out


def scaled(sums: torch.Tensor, factor: Scalar, dtype: torch.dtype) -> torch.Tensor:
    return scale(sums, factor, sums if sums.dtype is dtype else torch.empty_like(sums, dtype=dtype))


def wide(tensor: torch.Tensor) -> torch.Tensor:
    """16-bit numbers are added in 32 bits."""
    return tensor if tensor.itemsize >= 4 else tensor.float()


def as_real(tensor: torch.Tensor) -> torch.Tensor:
    return torch.view_as_real(tensor) if tensor.is_complex() else tensor


def shaped_views(
    buffer: torch.Tensor,
    offsets: Sequence[int],
    parameters: Sequence[torch.Tensor],
    items: Sequence[Item],
) -> list[torch.Tensor]:
    """A view of `buffer` for each parameter, with its shape and its order in memory."""
    views = []
    for offset, parameter, (numel, _, dtype) in zip(offsets, parameters, items, strict=True):
        flat = buffer[offset : offset + numel * dtype.itemsize].view(dtype)
        like = torch.empty_like(parameter, device="meta")
        views.append(flat.as_strided(like.shape, like.stride()))
    return views
