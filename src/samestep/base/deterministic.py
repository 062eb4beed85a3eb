"""Deterministic forms of everyday GPU kernels that torch has only with atomic adds.

They take the kernels' places below autograd, so it doesn't matter how the script spells a call.
None makes the host wait.
"""

from collections.abc import Callable
from contextlib import AbstractContextManager
from functools import partial
from typing import Any

import torch

from samestep.base import compat, patches


def supplied(device_type: str) -> AbstractContextManager[None]:
    """In this block they are the kernels of that type of device."""
    kernels: tuple[Callable[..., Any], ...] = (
        _nll_loss,
        *(partial(_average_pool_backward, dims) for dims in (2, 3)),
        *(partial(_max_pool_backward, dims) for dims in (2, 3)),
    )
    by_name = dict(zip(patches.ATOMIC_KERNELS, kernels, strict=True))
    return compat.kernels_replaced(device_type, by_name)


def _nll_loss(
    input: torch.Tensor,
    target: torch.Tensor,
    weight: torch.Tensor | None,
    reduction: int,
    ignore_index: int,
) -> tuple[torch.Tensor, torch.Tensor]:
    """For scores of shape (N, C, H, W). It gives the loss, and the targets' total weight."""
    if target.shape != input.shape[:1] + input.shape[2:]:
        raise RuntimeError(
            f"input and target batch or spatial sizes don't match: target {list(target.shape)}, "
            f"input {list(input.shape)}"
        )
    if weight is not None and weight.shape != input.shape[1:2]:
        raise RuntimeError("weight tensor should be defined either for all or no classes")
    ignored = target == ignore_index
    classes = target.masked_fill(ignored, 0)
    losses = -_wide(input.gather(1, classes.unsqueeze(1)).squeeze(1))
    weights = torch.ones_like(losses) if weight is None else _wide(weight)[classes]
    losses = (losses * weights).masked_fill_(ignored, 0)
    if reduction not in (compat.MEAN, compat.SUM):
        return losses.to(input.dtype).contiguous(), input.new_zeros(())
    total, total_weight = losses.sum(), weights.masked_fill_(ignored, 0).sum()
    loss = total / total_weight if reduction == compat.MEAN else total
    return loss.to(input.dtype), total_weight.to(input.dtype)


def _average_pool_backward(dims: int, gradient: torch.Tensor, input: torch.Tensor) -> torch.Tensor:
    """A window is a product of intervals, so its mean can be undone one dimension at a time."""
    spread = _wide(gradient)
    for dim in range(-dims, 0):
        spread = _spread(spread.movedim(dim, -1), input.shape[dim]).movedim(-1, dim)
    return _like(input, spread)


def _spread(gradient: torch.Tensor, inputs: int) -> torch.Tensor:
    """Each input adds up its shares of the windows that cover it, in their order."""
    outputs = gradient.shape[-1]
    total = gradient.new_zeros(*gradient.shape[:-1], inputs)
    if not outputs:
        return total

    def reach(count: int, other: int) -> tuple[torch.Tensor, torch.Tensor]:
        """For each of `count` equal cells, the start and stop of the `other` cells it meets."""
        edges = torch.arange(count + 1, device=gradient.device) * other
        return edges[:-1] // count, (edges[1:] + count - 1) // count

    starts, stops = reach(outputs, inputs)
    shares = gradient / (stops - starts)
    first, stop = reach(inputs, outputs)
    for turn in range(-(-outputs // inputs) + 1):
        window = first + turn
        term = shares.index_select(-1, window.clamp(max=outputs - 1))
        total += term.masked_fill_(window >= stop, 0)
    return total


def _max_pool_backward(
    dims: int, gradient: torch.Tensor, input: torch.Tensor, indices: torch.Tensor
) -> torch.Tensor:
    """torch has a deterministic `scatter_add_`."""
    terms = _wide(gradient).flatten(-dims)
    total = terms.new_zeros(input.shape)
    total.flatten(-dims).scatter_add_(-1, indices.flatten(-dims), terms)
    return _like(input, total)


def _wide(tensor: torch.Tensor) -> torch.Tensor:
    return tensor.to(torch.promote_types(tensor.dtype, torch.float))


def _like(input: torch.Tensor, values: torch.Tensor) -> torch.Tensor:
    """In the dtype and memory format that torch's kernel gives, on which compiled code relies."""
    is_last = not input.is_contiguous() and input.is_contiguous(memory_format=torch.channels_last)
    layout = torch.channels_last if is_last else torch.contiguous_format
    return torch.empty_like(input, memory_format=layout).copy_(values)
