"""The source for one long sequence of tokens, cut into rows that are walked block by block."""

import os
from collections.abc import Generator
from functools import partial
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

from samestep.base.digests import checksum
from samestep.base.errors import SamestepError, require_count
from samestep.base.partition import share
from samestep.comm.membership import Membership
from samestep.data.batch import Keys, Made, Parts, Source
from samestep.trace import hashes

# The target of a row that has ended. It is the default ignore_index of cross_entropy.
IGNORE = -100


class Stream(Source):
    """Every token but the first is a target exactly once in a pass."""

    def __init__(self, tokens: Any, membership: Membership, rows: int, block: int) -> None:
        require_count("rows", rows)
        require_count("block", block)
        self.tokens = _as_array(tokens)
        self.roots = [self.tokens]
        self._membership, self._block = membership, int(block)
        targets = len(self.tokens) - 1
        spans = [share(targets, min(rows, targets), row) for row in range(min(rows, targets))]
        self._starts = np.array([span.start for span in spans])
        self._stops = np.array([span.stop for span in spans])
        self._longest = len(spans[0])
        self.length = -(-self._longest // self._block)
        self.settings = {
            "dataset length": len(self.tokens),
            "rows": int(rows),
            "block": self._block,
        }

    def fingerprint(self) -> int:
        return hashes.of_rows([self.tokens])

    def batches(self, keys: Keys, number: int, start: int) -> Generator[Made, None, None]:
        assert self.length is not None
        size = len(self._starts)
        for index in range(start, self.length):
            whole = partial(self._read, index, range(size))
            yield Made(size, partial(self._parts, index, index == start), whole, is_stacked=True)

    def _parts(self, index: int, is_first: bool) -> Parts:
        size, lanes, content = len(self._starts), self._membership.lanes, {}
        if self._membership.is_shared:
            # The processes compare all rows of their first batch, and then one row of each.
            firsts = self._starts[slice(None) if is_first else [index % size]] + index * self._block
            rows = [self.tokens[first : first + self._block].astype(np.int64) for first in firsts]
            content["The content of the stream"] = checksum(rows)
        hosted = self._membership.filled(size)
        return Parts([self._read(index, share(size, lanes, lane)) for lane in hosted], content)

    def _read(self, index: int, rows: range) -> tuple[torch.Tensor, torch.Tensor]:
        columns = np.arange(index * self._block, min((index + 1) * self._block, self._longest))
        places = self._starts[rows, None] + columns
        inside = places < self._stops[rows, None]
        places = np.where(inside, places, 0)
        inputs = np.where(inside, self.tokens[places].astype(np.int64), 0)
        targets = np.where(inside, self.tokens[places + 1].astype(np.int64), IGNORE)
        return torch.tensor(inputs), torch.tensor(targets)


def _as_array(tokens: Any) -> NDArray[Any]:
    name = "The sequence"
    if isinstance(tokens, str | os.PathLike):
        name = os.fspath(tokens)
        try:
            if name.endswith(".npy"):
                tokens = np.load(name, mmap_mode="r")
            else:
                tokens = np.memmap(name, np.uint8, "r") if os.path.getsize(name) else b""
        except OSError as error:
            raise SamestepError(f"Can't read {name}: {error.strerror}.") from None
        except (ValueError, EOFError):
            raise SamestepError(f"Can't map {name} as an array of numbers.") from None
    if isinstance(tokens, bytes | bytearray):
        tokens = np.frombuffer(tokens, np.uint8)
    array: NDArray[Any] = np.asarray(tokens.cpu() if isinstance(tokens, torch.Tensor) else tokens)
    if array.ndim != 1 or (array.size and array.dtype.kind not in "iu"):
        raise SamestepError(
            "run.stream takes a file of bytes, or a one-dimensional tensor, array or np.memmap of "
            f"integers, not {array.dtype} of shape {list(array.shape)}."
        )
    if len(array) < 2:
        raise SamestepError(
            f"{name} has {len(array)} token(s). A stream needs at least an input and a target."
        )
    return array
