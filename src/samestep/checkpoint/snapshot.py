"""Copies everything that is tracked into the main process's memory, ready to be written."""

from typing import Any

import torch
from torch.optim import Optimizer

from samestep.checkpoint import entries
from samestep.checkpoint.tensors import Image
from samestep.checkpoint.tracked import Tracked
from samestep.codec import Encoder
from samestep.parallel.optimizer import shards_of
from samestep.parallel.state import Shards, WholeState


def take(tracked: Tracked, state: dict[str, Any], image: Image | None) -> dict[str, Any]:
    """Every process calls this. The one with an `image` gets the JSON, and the tensors in there.

    Sharded optimizer state goes straight into the image, so the whole is copied only once.
    An object whose state is spread over the processes collects it in its own `gather_state()`.
    """
    sharded: dict[str, tuple[Shards, WholeState]] = {}
    for name, value in tracked.objects.items():
        if hasattr(value, "gather_state"):
            value.gather_state()
        if isinstance(value, Optimizer) and (shards := shards_of(value)) is not None:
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
    places = {t.untyped_storage()._cdata: views[k] for k, t in encoder.tensors.items() if t.is_meta}
    for shards, outline in sharded.values():
        _fill(shards, outline, places)
    return data


def is_sharded(value: Any) -> bool:
    return isinstance(value, Optimizer) and shards_of(value) is not None


def encode(name: str, value: Any, tracked: Tracked, encoder: Encoder) -> dict[str, Any]:
    return {
        part: encoder.encode(content, name if part == "state" else f"{name}:{part}")
        for part, content in entries.capture(value, tracked).items()
    }


def _fill(shards: Shards, outline: WholeState, places: dict[int, torch.Tensor]) -> None:
    reordered = []
    for state in outline.values():
        for key, tensor in state.items():
            if isinstance(tensor, torch.Tensor) and tensor.is_meta:
                place = places[tensor.untyped_storage()._cdata]
                state[key] = place = torch.view_as_complex(place) if tensor.is_complex() else place
                if not tensor.is_contiguous():
                    state[key] = torch.empty_like(tensor, device="cpu")
                    reordered.append((place, state[key]))
    shards.fill(outline)
    for place, tensor in reordered:
        place.copy_(tensor)
