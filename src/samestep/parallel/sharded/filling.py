"""Gives a sharded model that was built on the meta device its first values, a module at a time."""

import re
import sys
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack
from itertools import chain

import torch
from torch import nn

from samestep.base import compat, seeds
from samestep.base.errors import SamestepError, notice
from samestep.parallel.sharded.gatherer import Gatherer
from samestep.parallel.sharded.shards import READER, Shard, shard_of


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


def require_no_lost_values(model: nn.Module) -> None:
    """A write to a meta tensor still counts in its version, so one too many can be seen."""
    is_blank = all(each.is_meta for each in chain(model.parameters(), model.buffers()))
    written = {name: compat.version(each) for name, each in model.named_parameters()}
    # transformers itself builds on the meta device, and relies on `_init_weights`.
    if not is_blank or not any(written.values()) or hasattr(model, "base_model_prefix"):
        return
    with torch.no_grad(), seeds.preserved(seeds.CPU):
        for _, module, owner in _children_first(model, "", None, set()):
            _reset(module, owner)
    again = {name: compat.version(each) - written[name] for name, each in model.named_parameters()}
    if lost := [name for name in written if written[name] > again[name] > 0]:
        raise SamestepError(
            f"What a constructor or the script wrote to {_some(lost)} is lost on the meta device. "
            "Move that into a reset_parameters method of the enclosing module, or build the model "
            "off the meta device."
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


# Finds each of a model's tensors among those of the `weights=` of `run.shard`.


# By name, tensors on the meta device that have a `READER`.
Stored = Mapping[str, torch.Tensor]

_LOAD_FIRST = (
    "load the model yourself, as with from_pretrained, which maps the file, and leave weights= out"
)


def match(
    model: nn.Module, stored: Stored, blocks: list[nn.Module], speaks: bool
) -> dict[str, torch.Tensor]:
    """By the name that `named_parameters` or `named_buffers` gives."""
    entries = {k: v for k, v in model.state_dict(keep_vars=True).items() if torch.is_tensor(v)}
    names = {id(v): k for k, v in chain(model.named_parameters(), model.named_buffers())}
    found: dict[str, torch.Tensor] = {}
    unused, rename = [], _renamer(model)
    prefix = f"{getattr(model, 'base_model_prefix', '')}."
    for key, source in stored.items():
        # A Hugging Face file may be that of the base model, or of one with a head.
        options = (e for k in (key, rename(key)) for e in (k, prefix + k, k.removeprefix(prefix)))
        own = next((each for each in options if each in entries), None)
        if own is None or id(entries[own]) not in names:
            unused.append(key)
        elif source.shape != entries[own].shape:
            raise SamestepError(
                f"{own} is {list(entries[own].shape)} in the model and {list(source.shape)} in "
                f"weights=. Build the model as it was saved. To resize it, {_LOAD_FIRST}."
            )
        elif _differ(found.setdefault(names[id(entries[own])], source), source):
            raise SamestepError(
                f"{own} is tied to another weight in the model, and differs from it in weights=. "
                "Build the model without the tie."
            )
    wanted = {names[id(each)]: each for each in entries.values() if id(each) in names}
    missing = [name for name in wanted if name not in found]
    inner = {names[id(each)] for block in blocks for each in block.parameters()}
    spare = {stored[key].shape for key in unused if stored[key].dim() > 1}
    # A new head is usual. One that the file seems to have under another name isn't.
    lacking = [name for name in missing if name in inner or wanted[name].shape in spare]
    if lacking or not found:
        others = f", and has {_some(unused)}, which the model lacks" * bool(unused)
        raise SamestepError(
            f"weights= has no {_some(lacking or missing)}{others}. If the model has adapters, or "
            f"its library converts the file's tensors, {_LOAD_FIRST}."
        )
    ignored = getattr(model, "_keys_to_ignore_on_load_unexpected", None) or ()
    unused = [key for key in unused if not any(re.search(each, key) for each in ignored)]
    if missing and speaks:
        notice(f"weights= has no {_some(missing)}, so those start untrained.")
    if unused and speaks:
        notice(f"the model has no place for {_some(unused)} of weights=, so those are left out.")
    return found


def _renamer(model: nn.Module) -> Callable[[str], str]:
    """transformers keeps a model's older names in its files."""
    loading = sys.modules.get("transformers.core_model_loading")
    if not loading or not hasattr(model, "base_model_prefix"):
        return str
    rules = sys.modules["transformers.conversion_mapping"].get_model_conversion_mapping(model)
    renamings = [each for each in rules if isinstance(each, loading.WeightRenaming)]
    return lambda key: str(loading.rename_source_key(key, renamings, [])[0])


def _differ(first: torch.Tensor, second: torch.Tensor) -> bool:
    return first is not second and _start(first) != _start(second)


def _start(source: torch.Tensor) -> str:
    return repr(getattr(source, READER)(0, min(64, source.numel())).tolist())


def _some(names: list[str]) -> str:
    return ", ".join(names[:3]) + f" and {len(names) - 3} more" * (len(names) > 3)
