"""Finds each of a model's tensors among those of the `weights=` of `run.shard`."""

import re
import sys
from collections.abc import Callable, Mapping
from itertools import chain

import torch
from torch import nn

from samestep.base.errors import SamestepError, notice
from samestep.parallel.sharded.shards import READER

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
