"""Hashes of tensors, taken where the tensors are. A CPU and a GPU give the same value.

They are sums of integers, so that they cost one trip through memory. They find accidents, and
wouldn't stand an attack.
"""

import ctypes
import functools
import zlib
from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np
import torch

from samestep.base import compat
from samestep.base.digests import flat_bytes, is_data
from samestep.base.nests import leaves

# An odd number of words, or the signs of negated doubles would cancel in a row's sum.
_ROW = 509
_WHOLE_BYTES, _RUN_BYTES = 64 << 20, 64 << 10
_ODD = 0x2545F4914F6CDD1D
# A hash on its way: what the host has added up, and where a device's share is among the tensors
# that travel with it.
Entry = tuple[int, int | None]


class Sum:
    """Adds up terms, without a wait for those that lie on a GPU."""

    def __init__(self, device: torch.device) -> None:
        self.total, self._device, self._there = 0, device, list[torch.Tensor]()

    def add(self, term: Any) -> None:
        if isinstance(term, torch.Tensor) and not term.is_cpu:
            self._there.append(term.to(self._device))
        else:
            self.total += int(term)

    def entry(self, tensors: list[torch.Tensor]) -> Entry:
        if not self._there:
            return self.total, None
        there = self._there
        tensors.append(torch.stack(there).sum() if len(there) > 1 else there[0])
        return self.total, len(tensors) - 1


def read(entry: Sequence[Any], tensors: Sequence[torch.Tensor]) -> int:
    """Once the tensors are on the host."""
    total, position = entry
    return int(total + (0 if position is None else int(tensors[position]))) % 2**64


def of_nest(nest: Any, device: torch.device) -> Sum:
    """Of a nest's numbers and text, in their order. Other objects count for nothing."""
    found, forms = Sum(device), list[Any]()
    for leaf in leaves(nest, is_data):
        if isinstance(leaf, torch.Tensor):
            parts = _values_of(leaf.coalesce()) if leaf.is_sparse else [leaf]
            for each in filter(compat.is_plain, parts):
                forms.append((str(each.dtype), *each.shape))
                found.add(_in_order(each, len(forms)))
        elif isinstance(leaf, np.ndarray | np.generic):
            forms.append(not leaf.dtype.hasobject and zlib.crc32(leaf.tobytes()))
        else:
            forms.append(leaf)
    found.total += zlib.crc32(ascii(forms).encode())
    return found


def of_samples(nest: Any) -> int:
    """On the host. Beside tensors, text and numbers are left out, and floats always.

    They may be a path or a time, which no step reads.
    """
    found = leaves(nest, is_data)
    kept = [each for each in found if isinstance(each, torch.Tensor | np.ndarray)]
    kept = [
        each.cpu() if isinstance(each, torch.Tensor) and not each.is_meta else each for each in kept
    ]
    kept = kept or [each for each in found if type(each) is not float]
    return of_nest(kept, torch.device("cpu")).total % 2**64


def of_rows(columns: Sequence[Any]) -> int:
    """Of a dataset's tensors or arrays, on the host. Of a large one it takes runs from all over."""
    found = []
    for each in columns:
        runs = 1 if each.nbytes <= _WHOLE_BYTES else 64
        length = len(each) if runs == 1 else max(1, len(each) * _RUN_BYTES // each.nbytes)
        for start in (len(each) * run // runs for run in range(runs)):
            part = each[start : start + length]
            part = part.cpu() if isinstance(part, torch.Tensor) else torch.from_numpy(part.copy())
            found.append(of_nest(part, part.device).total)
    return zlib.crc32(repr(found).encode())


def _values_of(sparse: torch.Tensor) -> list[torch.Tensor]:
    return [sparse.indices(), sparse.values()]


def _in_order(tensor: torch.Tensor, salt: int) -> Any:
    """A long tensor is first cut into rows, whose sums and whose columns' sums stand for it."""
    words: Any
    join: Any
    if tensor.is_cpu:
        tensor = tensor.resolve_conj().contiguous()
        memory: Any = _memory(tensor.data_ptr(), tensor.nbytes)
        if odd := -tensor.nbytes % 8:
            memory = bytes(memory) + bytes(odd)
        words, join, device = np.frombuffer(memory, np.int64), np.concatenate, None
    else:
        data = flat_bytes(tensor)
        if len(data) % 8 or data.storage_offset() % 8:
            data = torch.cat([data, data.new_zeros(-len(data) % 8)])
        words, join, device = data.view(torch.int64), torch.cat, data.device
    if len(words) > 8 * _ROW:
        whole = len(words) // _ROW * _ROW
        rows = words[:whole].reshape(-1, _ROW)
        words = join([rows.sum(0), rows.sum(1), words[whole:]])
    factors = _factors(1 << len(words).bit_length(), salt, device)[: len(words)]
    # The shift brings the high bits down, where a factor can spread them.
    return ((words ^ (words >> 29)) * factors).sum()


@functools.lru_cache(maxsize=64)
def _factors(count: int, salt: int, device: torch.device | None) -> Any:
    """Odd numbers, each unlike its neighbours."""
    first = salt << 32
    places: Any = (
        torch.arange(first, first + count, device=device)
        if device
        else np.arange(first, first + count)
    )
    return ((places * _ODD) ^ ((places * _ODD) >> 32)) | 1


def _memory(address: int, size: int) -> Any:
    """`numpy()` would mark a tensor's memory for good as that of an array."""
    return (ctypes.c_char * size).from_address(address) if size else b""


def of_elements(spans: Iterable[tuple[torch.Tensor, int, int]], device: torch.device) -> Sum:
    """Of dense tensors' elements from a start to a stop, in memory order.

    It adds up the squares of their bits, and so is the same however the elements are dealt out.
    """
    found, there = Sum(device), []
    for tensor, start, stop in spans:
        size = tensor.itemsize
        if tensor.is_cpu:
            memory = _memory(tensor.data_ptr() + start * size, (stop - start) * size)
            bits: Any = np.frombuffer(memory, np.int32 if size > 2 else np.int16)
            found.total += int(np.einsum("i,i", bits, bits, dtype=np.int64))
        else:
            first = tensor.storage_offset() + start
            span = tensor.detach().as_strided((stop - start,), (1,), first)
            there.append(span.view(torch.int32 if size > 2 else torch.int16).to(device))
    if there:
        found.add(torch.cat(there).long().square_().sum())
    return found


def add_words(total: Sum, tensors: Iterable[torch.Tensor]) -> None:
    """The quickest, for flat tensors of whole words. It shows any one flipped bit."""
    for each in tensors:
        total.add(each.view(torch.int64).sum())
