"""Copies everything that is tracked into the main process's memory, ready to be written."""

from typing import Any

import torch

from samestep import _torch
from samestep.checkpoint import entries
from samestep.checkpoint.tensors import Image
from samestep.checkpoint.tracked import Tracked
from samestep.codec import Encoder
from samestep.parallel.state import ShardedState, WholeState, sharded_state


def take(tracked: Tracked, state: dict[str, Any], image: Image | None) -> dict[str, Any]:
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
    if image is None:
        for shards, outline in sharded.values():
            shards.fill(outline, wanted=False)
        return {}

    encoder = Encoder()
    objects = {}
    for name, value in tracked.objects.items():
        if name in sharded:
            value.state = sharded[name][1]
        try:
            objects[name] = encode(name, value, tracked, encoder)
        finally:
            if name in sharded:
                value.state = sharded[name][0]
    data = {"objects": objects, "state": encoder.encode(state, "run.state")}
    views = image.lay_out(encoder.tensors)
    for key, tensor in encoder.tensors.items():
        if not tensor.is_meta:
            views[key].copy_(tensor)
    # An outline's tensors have no memory, so their storage objects are what tells them apart.
    places = {_torch.storage_id(t): views[k] for k, t in encoder.tensors.items() if t.is_meta}
    for shards, outline in sharded.values():
        _fill(shards, outline, places)
    return data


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
                state[key] = place = torch.view_as_complex(place) if tensor.is_complex() else place
                if not tensor.is_contiguous():
                    state[key] = torch.empty_like(tensor, device="cpu")
                    reordered.append((place, state[key]))
    shards.fill(outline)
    for place, tensor in reordered:
        place.copy_(tensor)
