"""Views between parameters and rows of bytes."""

from collections.abc import Sequence
from itertools import pairwise

import torch

from samestep.parallel.layout import Piece


def is_dense(tensor: torch.Tensor) -> bool:
    """Whether its elements fill a run of memory, in any order of dimensions (channels_last)."""
    order = sorted(range(tensor.dim()), key=tensor.stride().__getitem__, reverse=True)
    return tensor.permute(order).is_contiguous()


def overlap(tensors: Sequence[torch.Tensor]) -> bool:
    """Whether any of these dense tensors share memory, as weights tied through `.data` do."""
    spans = sorted((each.data_ptr(), each.nbytes) for each in tensors if each.nbytes)
    return any(start + size > later for (start, size), (later, _) in pairwise(spans))


def memory_of(tensor: torch.Tensor) -> torch.Tensor:
    """A dense tensor's elements in memory order, as a flat view."""
    return tensor.detach().as_strided((tensor.numel(),), (1,))


def shaped_views(
    row: torch.Tensor, offsets: Sequence[int], parameters: Sequence[torch.Tensor]
) -> list[torch.Tensor]:
    """A view of `row` for each parameter, with its shape and its order in memory."""
    views = []
    for offset, parameter in zip(offsets, parameters, strict=True):
        flat = row[offset : offset + parameter.nbytes].view(parameter.dtype)
        like = torch.empty_like(parameter, device="meta")
        views.append(flat.as_strided(like.shape, like.stride()))
    return views


def piece_view(row: torch.Tensor, piece: Piece, dtype: torch.dtype) -> torch.Tensor:
    size = (piece.stop - piece.start) * dtype.itemsize
    return row[piece.offset : piece.offset + size].view(dtype)


def copy_all(targets: Sequence[torch.Tensor], sources: Sequence[torch.Tensor]) -> None:
    if targets:
        torch._foreach_copy_(list(targets), list(sources))
