"""Gives a sharded model that was built on the meta device its first values, a module at a time."""

from collections.abc import Iterator
from contextlib import ExitStack

import torch
from torch import nn

from samestep.base import compat, seeds
from samestep.base.errors import SamestepError
from samestep.parallel.sharded.gatherer import Gatherer
from samestep.parallel.sharded.shards import Shard, shard_of


def initialise(
    model: nn.Module, gatherer: Gatherer, shards: set[Shard], buffers: list[torch.Tensor], key: int
) -> None:
    """Every process calls this, and draws all that it keeps a share of.

    Modules come after their children, as in `Module.apply`. Each is seeded from its name, and gets
    its `reset_parameters` and then the `_init_weights` of the nearest module that has one. Values
    are kept for `shards` and `buffers` alone.
    """
    device, blank, wanted = gatherer.comm.device, set(shards), set(map(id, buffers))
    versions = {id(each): compat.version(each) for each in buffers}
    loaded = [(each, each.clone()) for each in model.buffers() if id(each) not in wanted]
    ordinary = [(p, p.detach().clone()) for p in model.parameters() if not shard_of(p)]
    unset: set[Shard] = set(shards)

    def keep(shard: Shard) -> None:
        if shard in shards:
            shard.take(values := shard.parameter.detach())
            (unset.add if values.isnan().any() else unset.discard)(shard)
        shard.release()

    def on_use(shard: Shard) -> None:
        if not shard.users:
            is_known = shard in shards and shard not in blank
            shard.materialize(shard.gather() if is_known else shard.empty().fill_(torch.nan))
            blank.discard(shard)
            used.callback(keep, shard)

    gatherer.on_use = on_use
    try:
        with torch.no_grad(), seeds.preserved(device):
            for name, module, owner in _children_first(model, "", None, set()):
                lacks = any(shard_of(each) in shards for each in module.parameters())
                if lacks or any(id(each) in wanted for each in module.buffers()):
                    seeds.seed_all(seeds.named(key, name), device)
                    with ExitStack() as used:
                        _reset(module, owner)
            for tensor, values in (*loaded, *ordinary):
                tensor.copy_(values)
    finally:
        gatherer.on_use = None

    lacking = sorted(each.name for each in unset) + [
        name
        for name, each in model.named_buffers()
        if id(each) in wanted
        if (
            each.isnan().any()
            if each.is_floating_point()
            else compat.version(each) == versions[id(each)]
        )
    ]
    if lacking:
        raise SamestepError(
            f"Nothing gives {', '.join(lacking[:4])} first values. What a constructor does is lost "
            "on the meta device, so set them in a reset_parameters method of their module, or "
            "pass weights= to run.shard."
        )


def _reset(module: nn.Module, owner: nn.Module | None) -> None:
    for name in ("reset_parameters", compat.RESET_ATTENTION):
        if hasattr(module, name):
            getattr(module, name)()
    if owner is not None:
        getattr(owner, _INIT_WEIGHTS)(module)


# The method of Hugging Face's, timm's and nanoGPT's models that is applied to each module.
_INIT_WEIGHTS = "_init_weights"


def _children_first(
    module: nn.Module, name: str, owner: nn.Module | None, seen: set[nn.Module]
) -> Iterator[tuple[str, nn.Module, nn.Module | None]]:
    if module not in seen:
        seen.add(module)
        owner = module if hasattr(type(module), _INIT_WEIGHTS) else owner
        for key, child in module.named_children():
            yield from _children_first(child, f"{name}.{key}", owner, seen)
        yield name, module, owner
