"""torch.distributed's reduce operations."""

from collections.abc import Callable
from typing import Any

import torch
import torch.distributed as dist

# All but the sums.
FOLDS: dict[str, Callable[..., torch.Tensor]] = {
    "max": torch.maximum,
    "min": torch.minimum,
    "product": torch.mul,
    "band": torch.bitwise_and,
    "bor": torch.bitwise_or,
    "bxor": torch.bitwise_xor,
}


def _operation(options: Any) -> Any:
    return getattr(options, "reduceOp", dist.ReduceOp.SUM if options is None else options)


def kind_of(options: Any) -> str:
    """The name in lower case. A group's methods take options, a bare operation, or None."""
    operation = _operation(options)
    return str(getattr(operation, "op", operation).name).lower()


def factor_of(options: Any) -> Any:
    """That of a `PREMUL_SUM`. Before torch 2.13 only its pickled form shows it."""
    return _operation(options).__getstate__()[1]
