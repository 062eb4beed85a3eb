"""Encodes all that is tracked. The main process copies what isn't dealt out in shares."""

from typing import Any

import torch
from torch import nn
from torch.optim import Optimizer

from samestep.base import compat
from samestep.base.codec import DTYPES, Encoder
from samestep.checkpoint import entries, shares
from samestep.checkpoint.tensor_file import Image
from samestep.comm import values
from samestep.parallel.state import ShardedState, WholeState, sharded_state
from samestep.position.loader import Loader
from samestep.state.tracked import Tracked, state_checksum


def take(
    tracked: Tracked,
    own: dict[str, Any],
    image: Image | None,
    encoder: Encoder,
    lanes: int,
) -> tuple[dict[str, Any], shares.Shares | None]:
    """Every process calls this. The one with an `image` gets the JSON, and the tensors in there.

    That is all but those of the plan, of which each process writes its own share.
    An object whose state is spread over the processes collects it in its own `gather_state()`.
    """
    sharded: dict[str, tuple[ShardedState, WholeState]] = {}
    for name, value in tracked.objects.items():
        if hasattr(value, "gather_state"):
            value.gather_state()
        if (shards := sharded_state(value)) is not None:
            sharded[name] = shards, shards.outline("meta")
    by_process = _by_process(tracked)
    plan = shares.plan(tracked, {name: outline for name, (_, outline) in sharded.items()}, lanes)
    gathered = [each for name, each in sharded.items() if not (plan and name in plan.spread)]
    if image is None:
        for shards, outline in gathered:
            shards.fill(outline, wanted=False)
        return {}, plan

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
    kept, data["spread"] = {}, {}
    for key, tensor in encoder.tensors.items():
        if source := plan and plan.sources.get(shares.identity(tensor)):
            form = {
                "dtype": DTYPES[tensor.dtype],
                "shape": tensor.shape,
                "strides": tensor.stride(),
            }
            data["spread"][key] = {"source": source, **form}
        else:
            kept[key] = tensor
    views = image.lay_out(kept)
    for key, tensor in kept.items():
        if not tensor.is_meta:
            views[key].copy_(tensor)
    # An outline's tensors have no memory, so their storage objects are what tells them apart.
    places = {compat.storage_id(t): views[k] for k, t in kept.items() if t.is_meta}
    for shards, outline in gathered:
        _fill(shards, outline, places)
    return data, plan


def plain_objects(tracked: Tracked) -> list[str]:
    """Those that nothing keeps equal across the processes after `track`."""
    return [
        name
        for name, value in tracked.objects.items()
        if not isinstance(value, nn.Module | Optimizer | Loader)
        and not hasattr(value, "gather_state")
        and not type(value).__module__.startswith(("samestep.", "torch.optim."))
    ]


def _by_process(tracked: Tracked) -> dict[str, list[Any]]:
    """Every process's state, of the objects in which they differ."""
    states = {name: tracked.objects[name].state_dict() for name in plain_objects(tracked)}
    if not states:
        return {}
    mine = {name: state_checksum(v) for name, v in states.items()}
    everyone = tracked.comm.payloads("save", mine)
    differing = [k for k in states if any(e[k] != everyone[0][k] for e in everyone)]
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
                place = places[compat.storage_id(tensor)]
                state[key] = place
                # A complex tensor's place is that of its real parts, and may not be aligned for it.
                if tensor.is_complex() or not tensor.is_contiguous():
                    state[key] = torch.empty_like(tensor, device="cpu")
                    reordered.append((place, state[key]))
    shards.fill(outline)
    for place, tensor in reordered:
        place.copy_(torch.view_as_real(tensor) if tensor.is_complex() else tensor)
