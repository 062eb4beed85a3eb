"""Values that pass between processes, outside the lanes."""

import functools
from collections.abc import Callable
from typing import Any

import numpy as np
import torch

from samestep.checkpoint import codec
from samestep.errors import SamestepError
from samestep.transport import Message, Transport

_REDUCTIONS: dict[str, Callable[[Any, Any], Any]] = {
    "sum": torch.add,
    "mean": torch.add,
    "max": torch.maximum,
    "min": torch.minimum,
}


def _meet(transport: Transport, topic: str, value: Any) -> list[Message]:
    encoder = codec.Encoder()
    note = [encoder.encode(value, "The value"), list(encoder.tensors)]
    return transport.meet(topic, note, list(encoder.tensors.values()))


def _read(message: Message, device: torch.device) -> Any:
    data, keys = message.note
    return codec.decode(data, dict(zip(keys, message.tensors, strict=True)).__getitem__, device)


def gather(
    transport: Transport, device: torch.device, value: Any, topic: str = "gather"
) -> list[Any]:
    return [_read(message, device) for message in _meet(transport, topic, value)]


def broadcast(
    transport: Transport, device: torch.device, value: Any, topic: str = "broadcast"
) -> Any:
    return _read(_meet(transport, topic, None if transport.rank else value)[0], device)


def reduce(transport: Transport, device: torch.device, value: Any, op: str) -> Any:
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
    parts = gather(
        transport, device, mine.long() if mine.dtype is torch.bool else mine, f"reduce({op})"
    )
    if len({part.shape for part in parts}) > 1:
        shapes = ", ".join(f"{list(part.shape)} on process {r}" for r, part in enumerate(parts))
        raise SamestepError(f"run.reduce needs equal shapes and got {shapes}. Use run.gather.")
    total = functools.reduce(_REDUCTIONS[op], parts)
    if op == "mean":
        total = (total if total.is_floating_point() else total.double()) / len(parts)
    return total if is_tensor else total.tolist()


def from_main(transport: Transport, topic: str, compute: Callable[[], Any]) -> Any:
    """Every process calls this. The main one computes, and all get its JSON data or its error."""
    note = None
    if transport.rank == 0:
        try:
            note = [compute(), None]
        except SamestepError as error:
            note = [None, str(error)]
    result, problem = transport.meet(topic, note)[0].note
    if problem:
        raise SamestepError(problem)
    return result
