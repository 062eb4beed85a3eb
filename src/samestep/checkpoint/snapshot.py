"""Copies everything that is tracked into the main process's memory, ready to be written."""

import contextlib
import json
import mmap
import struct
from collections.abc import Mapping
from typing import Any

import torch
from torch import nn
from torch.optim import Optimizer

from samestep import _torch
from samestep.checkpoint import entries
from samestep.checkpoint.tracked import Tracked, state_checksum
from samestep.codec import DTYPES, Encoder
from samestep.comm import values
from samestep.loop.loader import Loader
from samestep.parallel.state import ShardedState, WholeState, sharded_state


class Image:
    """A safetensors file in memory, which is kept for the next, since fresh pages are slow.

    The library's own writer would make a second copy of the tensors and hold the GIL meanwhile,
    so a background save would stall training.
    """

    def __init__(self) -> None:
        self._memory = torch.empty(0, dtype=torch.uint8, device="cpu")
        self._size = 0

    def lay_out(self, tensors: Mapping[str, torch.Tensor]) -> dict[str, torch.Tensor]:
        """Makes room for `tensors`, and returns the views into which the caller copies them."""
        entries, size = {}, 0
        # The format allows no gaps, so wide types go first to keep every tensor aligned.
        for key, tensor in sorted(tensors.items(), key=lambda item: -item[1].itemsize):
            start, size = size, size + tensor.nbytes
            entries[key] = (start, size)
        header = json.dumps(
            {
                key: {"dtype": DTYPES[t.dtype], "shape": t.shape, "data_offsets": entries[key]}
                for key, t in tensors.items()
            },
            separators=(",", ":"),
        ).encode()
        header += b" " * (-(len(header) + 8) % 64)
        head = struct.pack("<Q", len(header)) + header
        self._size = len(head) + size
        if self._size > len(self._memory):
            self._memory = _allocate(self._size + (1 << 16))
        self._memory[: len(head)] = torch.frombuffer(bytearray(head), dtype=torch.uint8)
        body = self._memory[len(head) :]
        return {
            key: body[slice(*entries[key])].view(tensor.dtype).view(tensor.shape)
            for key, tensor in tensors.items()
        }

    def data(self) -> memoryview:
        return self._memory[: self._size].numpy().data


def _allocate(size: int) -> torch.Tensor:
    memory = mmap.mmap(-1, size, flags=mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS)
    # Huge pages make the first copy several times as fast, where the system has them.
    with contextlib.suppress(AttributeError, OSError):
        memory.madvise(mmap.MADV_HUGEPAGE)
    return torch.frombuffer(memory, dtype=torch.uint8)


def take(
    tracked: Tracked,
    own: dict[str, Any],
    image: Image | None,
    encoder: Encoder,
    by_lanes: set[str],
) -> dict[str, Any]:
    """Every process calls this. The one with an `image` gets the JSON, and the tensors in there.

    Sharded optimizer state goes straight into the image, so the whole is copied only once.
    An object whose state is spread over the processes collects it in its own `gather_state()`.
    """
    sharded: dict[str, tuple[ShardedState, WholeState]] = {}
    for name, value in tracked.objects.items():
        if hasattr(value, "gather_state"):
            value.gather_state()
        if (shards := sharded_state(value)) is not None:
            sharded[name] = shards, shards.outline("meta")
    by_process = _by_process(tracked, by_lanes)
    if image is None:
        for shards, outline in sharded.values():
            shards.fill(outline, wanted=False)
        return {}

    objects = {}
    for name, value in tracked.objects.items():
        if name in sharded:
            value.state = sharded[name][1]
        try:
            objects[name] = encode(name, value, tracked, encoder)
        finally:
            if name in sharded:
                value.state = sharded[name][0]
    for name, states in by_process.items():
        objects[name]["by_process"] = encoder.encode(states, f"{name}:by_process")
    data = {"objects": objects, **{k: encoder.encode(v, f"run.{k}") for k, v in own.items()}}
    views = image.lay_out(encoder.tensors)
    for key, tensor in encoder.tensors.items():
        if not tensor.is_meta:
            views[key].copy_(tensor)
    # An outline's tensors have no memory, so their storage objects are what tells them apart.
    places = {_torch.storage_id(t): views[k] for k, t in encoder.tensors.items() if t.is_meta}
    for shards, outline in sharded.values():
        _fill(shards, outline, places)
    return data


def plain_objects(tracked: Tracked) -> list[str]:
    """Those that nothing keeps equal across the processes after `track`."""
    return [
        name
        for name, value in tracked.objects.items()
        if not isinstance(value, nn.Module | Optimizer | Loader)
        and not hasattr(value, "gather_state")
        and not type(value).__module__.startswith(("samestep.", "torch.optim."))
    ]


def _by_process(tracked: Tracked, by_lanes: set[str]) -> dict[str, list[Any]]:
    """Every process's state, of the objects in which they differ or would on another count."""
    states = {name: tracked.objects[name].state_dict() for name in plain_objects(tracked)}
    if not states:
        return {}
    mine = {name: None if name in by_lanes else state_checksum(v) for name, v in states.items()}
    everyone = tracked.comm.payloads("save", mine)
    differing = [k for k in states if any(e[k] is None or e[k] != everyone[0][k] for e in everyone)]
    return {name: values.gather(tracked.comm, states[name], "save") for name in differing}


def is_sharded(value: Any) -> bool:
    return sharded_state(value) is not None


def encode(name: str, value: Any, tracked: Tracked, encoder: Encoder) -> dict[str, Any]:
    return {
        part: encoder.encode(content, name if part == "state" else f"{name}:{part}")
        for part, content in entries.capture(value, tracked).items()
    }


def _fill(shards: ShardedState, outline: WholeState, places: dict[int, torch.Tensor]) -> None:
    reordered = []
    for state in outline.values():
        for key, tensor in state.items():
            if isinstance(tensor, torch.Tensor) and tensor.is_meta:
                place = places[_torch.storage_id(tensor)]
                state[key] = place
                # A complex tensor's place is that of its real parts, and may not be aligned for it.
                if tensor.is_complex() or not tensor.is_contiguous():
                    state[key] = torch.empty_like(tensor, device="cpu")
                    reordered.append((place, state[key]))
    shards.fill(outline)
    for place, tensor in reordered:
        place.copy_(torch.view_as_real(tensor) if tensor.is_complex() else tensor)
