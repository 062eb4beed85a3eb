"""The arithmetic of each collective. All are linear, so each has another as its backward."""

import ctypes
import mmap
from collections.abc import Sequence
from functools import partial
from typing import Any, Literal, NamedTuple

import torch

from samestep.base.partition import share

Tensors = list[torch.Tensor]

# From this size on, malloc takes new pages from the kernel for every tensor.
LARGE_BYTES = 32 << 20


def _sum(tensors: Sequence[torch.Tensor]) -> torch.Tensor:
    first, second, *others = tensors
    if first.nbytes < LARGE_BYTES:
        total = first + second
    else:
        total = torch.add(first, second, out=large_like(first))
    for tensor in others:
        total += tensor
    return total


def even_sizes(rows: int, members: int) -> list[int]:
    return [len(share(rows, members, position)) for position in range(members)]


class Operation(NamedTuple):
    kind: Literal["sum", "gather", "sum and scatter", "broadcast", "sum to one", "all to all"]
    # The position of the one member that sends or gets, or the rows that each gets.
    root: int = 0
    sizes: Sequence[int] = ()
    # What the other lanes must know of this call. With None, the lanes' shapes must be equal.
    detail: Any = None

    def combine(self, tensors: Tensors, details: list[Any], positions: list[int]) -> Tensors:
        """From all members' tensors in lane order, new ones for the members at `positions`."""
        match self.kind:
            case "sum" | "gather":
                result = _sum(tensors) if self.kind == "sum" else torch.cat(tensors)
                return [result] + [result.clone() for _ in positions[1:]]
            case "sum and scatter":
                sizes = self.sizes or even_sizes(len(tensors[0]), len(tensors))
                parts = [tensor.split(list(sizes)) for tensor in tensors]
                return [_sum([each[position] for each in parts]) for position in positions]
            case "broadcast":
                return [tensors[self.root].clone() for _ in positions]
            case "sum to one":
                zeros = partial(torch.zeros_like, tensors[0])
                return [_sum(tensors) if each == self.root else zeros() for each in positions]
            case "all to all":
                parts = [each.split(sizes) for each, sizes in zip(tensors, details, strict=True)]
                return [torch.cat([each[position] for each in parts]) for position in positions]

    def adjoint(self, rows: list[int], details: list[Any], position: int) -> "Operation":
        """The backward of the member at `position`, given the lengths of all members' tensors."""
        match self.kind:
            case "sum":
                return self
            case "gather":
                return Operation("sum and scatter", sizes=rows)
            case "sum and scatter":
                return GATHER
            case "broadcast":
                return Operation("sum to one", self.root)
            case "sum to one":
                return Operation("broadcast", self.root)
            case "all to all":
                return Operation("all to all", detail=tuple(sizes[position] for sizes in details))


SUM, GATHER = Operation("sum"), Operation("gather", detail="any rows")


def large_like(tensor: torch.Tensor) -> torch.Tensor:
    """Like `empty_like`, with huge pages: faulting in small ones takes longer than a sum."""
    result = torch.empty_like(tensor)
    if result.is_cpu and hasattr(mmap, "MADV_HUGEPAGE"):
        skipped = -result.data_ptr() % mmap.PAGESIZE
        start, size = result.data_ptr() + skipped, result.nbytes - skipped
        # Only a hint, so a kernel that refuses it does no harm.
        ctypes.CDLL(None).madvise(ctypes.c_void_p(start), ctypes.c_size_t(size), mmap.MADV_HUGEPAGE)
    return result
