"""Hashes of tensors, taken where the tensors are. A CPU and a GPU give the same value.

A long tensor is first summed as integers, which costs one trip through memory. That finds
accidents, and wouldn't stand an attack. After a model's work the caches are cold, and each kind of
call costs more than its arithmetic, so there are few.
"""

import ctypes
import zlib
from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np
import torch

from samestep.base import compat
from samestep.base.digests import flat_bytes, is_data
from samestep.base.nests import leaves

# A longer tensor is cut into rows of a prime number of words, so that samples begin in different
# columns, and the rows are summed. The last stays, since two negated doubles cancel in a sum.
_SHORT_BYTES, _ROW_WORDS = 4096, 127
_WHOLE_BYTES, _RUN_BYTES = 64 << 20, 64 << 10
# A hash on its way: what the host has added up; and for each term that is on a device, its factor
# and its place among the tensors that travel along.
Entry = tuple[int, list[tuple[int, int]]]


class Hash:
    """A sum of terms, which takes no wait for those that lie on a GPU."""

    def __init__(self, total: int = 0) -> None:
        self.total = total
        # Numbers, or bytes that stand for their CRC; each with its factor.
        self.there: list[tuple[int, torch.Tensor]] = []

    def entry(self, tensors: list[torch.Tensor]) -> Entry:
        places = [(factor, len(tensors) + at) for at, (factor, _) in enumerate(self.there)]
        tensors += [each for _, each in self.there]
        return self.total, places

    def wait(self) -> int:
        tensors: list[torch.Tensor] = []
        return read(self.entry(tensors), tensors)


def read(entry: Sequence[Any], tensors: Sequence[torch.Tensor]) -> int:
    """It waits, unless the tensors are on the host."""
    total, places = entry
    for factor, place in places:
        term = tensors[place].cpu()
        total += factor * (zlib.crc32(_memory(term, 0, term.nbytes)) if term.dim() else int(term))
    return int(total) % 2**64


def of_nest(nest: Any) -> Hash:
    """Of a nest's numbers and text, in their order. Other objects count for nothing."""
    found, forms = Hash(), list[Any]()
    for leaf in leaves(nest, is_data):
        if isinstance(leaf, torch.Tensor):
            for each in _parts_of(leaf.coalesce()) if leaf.is_sparse else (leaf,):
                if compat.is_plain(each):
                    forms.append((each.dtype, *each.shape))
                    _add(found, each, 2 * len(forms) + 1)
        elif isinstance(leaf, np.ndarray | np.generic):
            forms.append(not leaf.dtype.hasobject and zlib.crc32(leaf.tobytes()))
        else:
            forms.append(leaf)
    found.total += zlib.crc32(ascii(forms).encode())
    return found


def _parts_of(sparse: torch.Tensor) -> list[torch.Tensor]:
    return [sparse.indices(), sparse.values()]


def _add(found: Hash, tensor: torch.Tensor, factor: int) -> None:
    size = tensor.nbytes
    summed = (size // (8 * _ROW_WORDS) - 1) * 8 * _ROW_WORDS if size > _SHORT_BYTES else 0
    if not tensor.is_cpu:
        data = flat_bytes(tensor)
        rows = data[:summed].clone() if data.storage_offset() % 8 else data[:summed]
        sums = [rows.view(torch.int64).view(-1, _ROW_WORDS).sum(0)] if summed else []
        found.there.append((factor, torch.cat([*map(flat_bytes, sums), data[summed:]])))
        return
    if tensor.is_conj() or not tensor.is_contiguous():
        tensor = tensor.resolve_conj().contiguous()
    crc = 0
    if summed:
        shape = summed // (8 * _ROW_WORDS), _ROW_WORDS
        crc = zlib.crc32(np.add.reduce(np.ndarray(shape, np.int64, _memory(tensor, 0, summed))))
    found.total += factor * zlib.crc32(_memory(tensor, summed, size), crc)


def _memory(tensor: torch.Tensor, start: int, stop: int) -> Any:
    """Some of its bytes. `numpy` and `data_ptr` would copy a weight that is copy-on-write."""
    if start == stop:
        return b""
    first = compat.data_address(tensor) + int(tensor.storage_offset()) * tensor.itemsize
    return (ctypes.c_char * (stop - start)).from_address(first + start)


def of_samples(nest: Any) -> int:
    """Beside tensors, text and numbers are left out, and floats always.

    They may be a path or a time, which no step reads.
    """
    found = leaves(nest, is_data)
    kept = [each for each in found if isinstance(each, torch.Tensor | np.ndarray)]
    return of_nest(kept or [each for each in found if type(each) is not float]).wait()


def of_rows(columns: Sequence[Any]) -> int:
    """Of a dataset's tensors or arrays. Of a large one it takes runs from all over."""
    parts = []
    for each in columns:
        runs = 1 if each.nbytes <= _WHOLE_BYTES else 64
        length = len(each) if runs == 1 else max(1, len(each) * _RUN_BYTES // each.nbytes)
        parts += [each[len(each) * run // runs :][:length] for run in range(runs)]
    return of_nest(parts).wait()


def bits_of(tensor: torch.Tensor, start: int, stop: int) -> Any:
    """A dense tensor's elements in memory order, as integers. It doesn't keep the tensor alive."""
    size = tensor.itemsize
    if tensor.is_cpu:
        memory = _memory(tensor, start * size, stop * size)
        return np.frombuffer(memory, np.int32 if size > 2 else np.int16)
    span = tensor.detach().as_strided((stop - start,), (1,), tensor.storage_offset() + start)
    return span.view(torch.int32 if size > 2 else torch.int16)


def of_bits(spans: Sequence[Any], device: torch.device) -> Hash:
    """It adds up their squares, and so is the same however the elements are dealt out."""
    found = Hash()
    if here := [each for each in spans if type(each) is np.ndarray]:
        bits = np.concatenate(here)
        found.total = int(np.einsum("i,i", bits, bits, dtype=np.int64))
    if len(here) < len(spans):
        there = [each.to(device) for each in spans if type(each) is not np.ndarray]
        found.there.append((1, torch.cat(there).long().square_().sum()))
    return found


def word_sums(tensors: Iterable[torch.Tensor]) -> list[Any]:
    """The quickest, for flat tensors of whole words. They show any one flipped bit."""
    return [
        int(np.add.reduce(np.frombuffer(_memory(each, 0, each.nbytes), np.int64)))
        if each.is_cpu
        else each.view(torch.int64).sum()
        for each in tensors
    ]
