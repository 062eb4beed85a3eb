"""Values that pass between processes, outside the lanes."""

import functools
import json
import zlib
from collections.abc import Callable
from itertools import chain
from typing import Any, NamedTuple

import numpy as np
import torch

from samestep.base import codec
from samestep.base.errors import SamestepError
from samestep.comm.communicator import Communicator
from samestep.comm.wire import Message

_REDUCTIONS: dict[str, Callable[[Any, Any], Any]] = {
    "sum": torch.add,
    "mean": torch.add,
    "max": torch.maximum,
    "min": torch.minimum,
}


def _all_gather(comm: Communicator, operation: str, value: Any) -> list[Message]:
    tensors: list[torch.Tensor] = []
    return comm.all_gather(operation, codec.pack(value, "The value", tensors), tensors)


def _read(message: Message, device: torch.device) -> Any:
    return codec.unpack(message.payload, message.tensors, device)


def gather(comm: Communicator, value: Any, operation: str = "gather") -> list[Any]:
    return [_read(message, comm.device) for message in _all_gather(comm, operation, value)]


def broadcast(comm: Communicator, value: Any, operation: str = "broadcast") -> Any:
    return _read(_all_gather(comm, operation, None if comm.rank else value)[0], comm.device)


def reduce(comm: Communicator, value: Any, op: str) -> Any:
    if op not in _REDUCTIONS:
        raise SamestepError(f"op must be one of {', '.join(_REDUCTIONS)}, not {op!r}.")
    is_tensor = isinstance(value, torch.Tensor)
    try:
        # NumPy, unlike torch, keeps all digits of Python's floats.
        mine = value if is_tensor else torch.from_numpy(np.array(value))
    except (TypeError, ValueError):
        raise SamestepError(
            f"run.reduce needs a number or a tensor, not {value!r:.60}. Use run.gather."
        ) from None
    parts = gather(comm, mine.long() if mine.dtype is torch.bool else mine, f"reduce({op})")
    if len({part.shape for part in parts}) > 1:
        shapes = ", ".join(f"{list(part.shape)} on process {r}" for r, part in enumerate(parts))
        raise SamestepError(f"run.reduce needs equal shapes and got {shapes}. Use run.gather.")
    total = functools.reduce(_REDUCTIONS[op], parts)
    if op == "mean":
        total = (total if total.is_floating_point() else total.double()) / len(parts)
    return total if is_tensor else total.tolist()


def from_main(comm: Communicator, operation: str, compute: Callable[[], Any]) -> Any:
    """Every process calls this. The main one computes, and all get its JSON data or its error."""
    outcome: dict[str, Any] = {}
    if comm.rank == 0:
        try:
            outcome["value"] = compute()
        except SamestepError as error:
            outcome["error"] = str(error)
    outcome = comm.payloads(operation, outcome)[0]
    if "error" in outcome:
        raise SamestepError(outcome["error"])
    return outcome["value"]


class Difference(NamedTuple):
    """An entry that process `rank` has otherwise than process 0. One that is missing is None."""

    name: str
    rank: int
    first: Any
    other: Any


def differences(comm: Communicator, operation: str, table: dict[str, Any]) -> list[Difference]:
    """Every process calls this with JSON data by name. All comparing of processes comes here.

    Each entry that differs is given once, with the lowest rank, in the order of process 0's table.
    """
    if comm.size == 1:
        return []
    if len(set(comm.payloads(operation, zlib.crc32(json.dumps(table).encode())))) == 1:
        return []
    first, *others = comm.payloads(operation, table)
    found: dict[str, Difference] = {}
    for name in dict.fromkeys(chain(first, *others)):
        for rank, theirs in enumerate(others, 1):
            if json.dumps(first.get(name)) != json.dumps(theirs.get(name)):
                found.setdefault(name, Difference(name, rank, first.get(name), theirs.get(name)))
    return list(found.values())
