"""The reductions: their arithmetic on bytes, and the tally from which the digest is made."""

import functools
import hashlib
from typing import Any, NamedTuple

import numpy as np
import torch

from samestep.base import reductions
from samestep.base.errors import SamestepError
from samestep.comm.post import Bytes

_SUMS = ("sum", "avg", "premul_sum")
_MASK = 2**64 - 1


class SumHash:
    """A hash of the values that were summed, in two 64-bit `cells` that outlive the rank.

    It adds up the squares of their bits, taken as whole numbers of 32 bits at most. So it is the
    same whichever rank has summed a value, and wherever a bucket ended; and it is quick.
    """

    def __init__(self, cells: memoryview) -> None:
        self._cells = cells

    def add(self, data: Bytes, itemsize: int) -> None:
        words = data.view(f"u{min(4, itemsize)}")
        squares = int(np.einsum("i,i", words, words, dtype=np.uint64))
        self._cells[0] = (self._cells[0] + squares) & _MASK
        self._cells[1] += len(data) // itemsize


def digest(tallies: list[list[int]]) -> tuple[str, int]:
    """From all ranks' cells, the digest and the number of values."""
    squares, values = map(sum, zip(*tallies, strict=True))
    return hashlib.sha256(f"{squares & _MASK} {values}".encode()).hexdigest()[:16], values


class Reduction(NamedTuple):
    kind: str
    dtype: torch.dtype
    tally: SumHash
    # Of a `premul_sum`: what this rank's term is multiplied by.
    factor: float | None = None

    @classmethod
    def of(cls, options: Any, dtype: torch.dtype, tally: SumHash) -> "Reduction":
        kind = reductions.kind_of(options)
        _require_kernel(kind, dtype)
        factor = float(reductions.factor_of(options)) if kind == "premul_sum" else None
        return cls(kind, dtype, tally, factor)

    def _view(self, data: Bytes) -> torch.Tensor:
        return torch.frombuffer(data, dtype=self.dtype)

    def term(self, data: Bytes) -> Bytes:
        if self.factor is None or not len(data):
            return data
        self._view(scaled := data.copy()).mul_(self.factor)
        return scaled

    def join(self, left: Bytes, right: Bytes, out: Bytes) -> Bytes:
        """`out` is one of the two."""
        if len(out):
            terms = self._view(left), self._view(right)
            _join(self.kind, *terms, terms[out is right])
        return out

    def finish(self, total: Bytes, count: int, is_copy: bool = False) -> None:
        """`is_copy` if another rank has the same total, and tallies it."""
        if len(total) and self.kind == "avg":
            _divide(self._view(total), count)
        if len(total) and self.kind in _SUMS and not is_copy:
            self.tally.add(total, self.dtype.itemsize)


def _is_float8(tensor: torch.Tensor) -> bool:
    """The CPU has no arithmetic for those."""
    return tensor.itemsize == 1 and tensor.is_floating_point()


def _join(kind: str, left: torch.Tensor, right: torch.Tensor, out: torch.Tensor) -> None:
    fold = torch.add if kind in _SUMS else reductions.FOLDS[kind]
    if _is_float8(out):
        out.copy_(fold(left.float(), right.float()))
    else:
        fold(left, right, out=out)


def _divide(total: torch.Tensor, count: int) -> None:
    if _is_float8(total):
        total.copy_(total.float() / count)
    else:
        is_whole = not (total.is_floating_point() or total.is_complex())
        total.div_(count, rounding_mode="trunc" if is_whole else None)


@functools.cache
def _require_kernel(kind: str, dtype: torch.dtype) -> None:
    """So that the caller gets the error, and not whichever rank would do the work."""
    sample = torch.frombuffer(bytearray(dtype.itemsize), dtype=dtype)
    try:
        _join(kind, sample, sample, sample)
        if kind == "avg":
            _divide(sample, 1)
        elif kind == "premul_sum":
            sample.mul_(0.5)
    except RuntimeError as error:
        raise SamestepError(
            f"ReduceOp.{kind.upper()} doesn't take {dtype}. Convert the tensor first."
        ) from error
