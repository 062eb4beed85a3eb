"""Arithmetic on a step's figures, which are floats on a CPU and tensors on a GPU.

To read a tensor the host would have to wait, and on a CPU floats are many times as fast. Python's
operators take both, and these functions do the rest.
"""

import math
from typing import Any

import torch

# A float, a bool, or a tensor without dimensions.
Scalar = Any


def where(condition: Scalar, then: Scalar, otherwise: Scalar) -> Scalar:
    if isinstance(condition, torch.Tensor):
        return torch.where(condition, then, otherwise)
    return then if condition else otherwise


def negate(flag: Scalar) -> Scalar:
    return flag ^ True


def is_finite(value: Scalar) -> Scalar:
    return abs(value) < math.inf


def sqrt(value: Scalar) -> Scalar:
    return value.sqrt() if isinstance(value, torch.Tensor) else math.sqrt(value)


def sorted_sum(values: list[float] | torch.Tensor) -> Scalar:
    """A sum that doesn't depend on the order in which the values came."""
    return sum(sorted(values)) if isinstance(values, list) else values.sort().values.sum()


def like(tensor: torch.Tensor, value: Scalar) -> torch.Tensor:
    """`full_like`, for a tensor with one element."""
    if isinstance(value, torch.Tensor):
        return value.to(tensor).view(tensor.shape)
    return torch.full_like(tensor, value)


def on(tensor: torch.Tensor, value: Scalar) -> Scalar:
    """`value`, for use with `tensor`, which may be on another GPU."""
    return value.to(tensor.device) if isinstance(value, torch.Tensor) else value
