"""A sign is a small value that changes when a tensor, a generator or an iterator does."""

import gc
import operator
import zlib
from collections.abc import Callable, Iterator
from contextlib import suppress
from itertools import chain, count, cycle
from types import GeneratorType
from typing import Any

import numpy as np
import torch
from torch.optim import Optimizer

from samestep.base import codec, compat, sites
from samestep.base.digests import SHARD, condensed, flat_bytes
from samestep.state import frames
from samestep.state.frames import package_of
from samestep.state.kinds import FREE, ITERATOR, fields_of, is_plain, kind_of

FEW_SAMPLES = 64
# Up to this size, a copy is cheaper than finding out whether a tensor has changed.
SMALL_BYTES = 1 << 14


def sign_of_watched(value: Any, kind: str) -> Any:
    if kind == ITERATOR:
        return _place_of_iterator(value, 4)
    if isinstance(value, torch.Tensor):
        shard = getattr(value, SHARD, None)
        return shard.edits if shard else value.is_inference() or compat.version(value)
    with suppress(Exception):  # it is any library's, and may have no length
        return len(value)
    return None


def sign_of_tensor(value: Any, is_sample: bool) -> Any:
    """Version counters miss `.data` and NumPy, so all but a dataset's are also summed."""
    if isinstance(value, np.ndarray):
        if is_sample or not value.flags.writeable:
            return value.shape, zlib.crc32(value.flat[:FEW_SAMPLES].tobytes())
        data = value.ravel("K").view(np.uint8)
        is_short = data.nbytes <= 1 << 24
        return value.shape, zlib.crc32(data.data) if is_short else sum_of(torch.from_numpy(data))
    version = value.is_inference() or compat.version(value)
    if is_sample:
        return value.shape, version
    gradient = value.grad if value.is_leaf and is_plain(value.grad) else None
    sums = [sum_of(each) for each in (value, gradient) if each is not None]
    return value.shape, value.dtype, value.requires_grad, version, sums


def sum_of(tensor: torch.Tensor) -> int:
    order = sorted(range(tensor.dim()), key=tensor.stride().__getitem__, reverse=True)
    data = condensed(flat_bytes(tensor.permute(order)))
    while len(data) > SMALL_BYTES:
        data = condensed(data)
    return zlib.crc32(data.cpu().numpy().data)


def sign_of_data(state: Any) -> Any:
    encoder = codec.Encoder()
    return repr(encoder.encode(state, "its state")), [*map(sum_of, encoder.tensors.values())]


def sign_of_state(value: Any) -> Any:
    if isinstance(value, Optimizer):  # a look at its state may need every process
        return object()
    return sign_of_data(value.state_dict())


def _inside(iterator: Any) -> list[Any]:
    if isinstance(iterator, GeneratorType):
        return [*frames.variables(iterator.gi_frame).values()] if iterator.gi_frame else []
    if type(iterator).__dictoffset__:
        return [*fields_of(iterator).values()]
    held = gc.get_referents(iterator)
    return [*chain.from_iterable(each if type(each) is tuple else [each] for each in held)]


def wrapped_by(value: Any, depth: int) -> Iterator[Any]:
    """An iterator or a bar, and all that it draws on."""
    yield value
    kind = type(value)
    is_bar = hasattr(kind, "__iter__") and kind_of(kind, frozenset()) == FREE
    is_ours = package_of(kind.__module__) == "samestep" or _is_our_generator(value)
    if depth and (hasattr(kind, "__next__") or is_bar) and not is_ours:
        for each in _inside(value):
            yield from wrapped_by(each, depth - 1)


def _is_our_generator(value: Any) -> bool:
    return isinstance(value, GeneratorType) and value.gi_code.co_filename.startswith(sites.PACKAGE)


def draws_on_the_run(iterator: Any, depth: int) -> bool:
    """Then the position has its place, unless it also counts or remembers by itself."""
    is_ours: Callable[[Any], bool] = lambda each: (  # noqa: E731
        _is_our_generator(each) or type(each).__module__.startswith("samestep.position")
    )
    found = list(wrapped_by(iterator, depth))
    if isinstance(iterator, GeneratorType) and (frame := iterator.gi_frame):
        found += [frame.f_globals.get(name) for name in frame.f_code.co_names]
    return any(map(is_ours, found)) and not isinstance(iterator, enumerate | cycle)


def _place_of_iterator(iterator: Any, depth: int) -> Any:
    """Not enough to put it back, but it shows that one with a place has been advanced."""
    found: list[Any] = []
    for each in wrapped_by(iterator, depth):
        if type(each) is int or type(each) is count:
            found.append(repr(each))
        elif isinstance(each, GeneratorType):
            found.append(each.gi_frame and bool(frames.open_statements(each.gi_frame)))
        elif type(each) is cycle:
            found.append([len(held) for held in _inside(each) if type(held) is list])
        elif type(each) is enumerate:
            found.append(each.__reduce__()[1][1])
        elif hasattr(type(each), "__next__") and not type(each).__dictoffset__:
            found.append(operator.length_hint(each))
    return found
