"""Loads all of a checkpoint's weights, where the stock trainer would skip some, and proves it."""

import copy
import re
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import load_file
from torch import nn
from transformers import PreTrainedModel
from transformers import core_model_loading as loading
from transformers.conversion_mapping import get_model_conversion_mapping

from samestep.base import compat
from samestep.base.digests import entries_of, word_sums
from samestep.base.errors import SamestepError
from samestep.checkpoint.pretrained import weight_files
from samestep.integrations.front import shard_of


@contextmanager
def converting(model: nn.Module, plain: nn.Module, checkpoint: str) -> Iterator[None]:
    """Around Trainer's load. `plain` is the model without a compiler's wrapper.

    `save_pretrained` gives weights the names and layouts that the architecture was first published
    with, and Trainer hands those to `load_state_dict` as they are.
    """
    paths = [each for each in weight_files(Path(checkpoint)) if each.exists()]
    rules = isinstance(plain, PreTrainedModel) and paths and _rules_of(plain)
    if not rules:
        yield
        return

    def replace(_: nn.Module, given: dict[str, Any], *__: Any) -> None:
        """The first call gets all, since one weight's pieces may lie in several files."""
        given.clear()
        stored = {name: each for path in paths for name, each in load_file(path).items()}
        given.update(_converted(stored, rules, model, plain))
        paths.clear()

    with model.register_load_state_dict_pre_hook(replace):
        yield


def _rules_of(model: Any) -> list[Any]:
    """Those that `save_pretrained` has run backwards."""
    if used := getattr(model, "_weight_conversions", None):
        return list(used)
    known = get_model_conversion_mapping(model, add_legacy=False)
    return [each for each in known if not isinstance(each, loading.PrefixChange)]


def _converted(
    stored: dict[str, torch.Tensor], rules: list[Any], model: nn.Module, plain: Any
) -> dict[str, torch.Tensor]:
    rules, own = copy.deepcopy(rules), entries_of(model)
    renamings = [each for each in rules if isinstance(each, loading.WeightRenaming)]
    converters = [each for each in rules if isinstance(each, loading.WeightConverter)]
    by_pattern = {pattern: each for each in converters for pattern in each.source_patterns}
    found, groups = {}, dict[str, Any]()
    for key in sorted(stored, key=loading.dot_natural_key):
        name, pattern = loading.rename_source_key(key, renamings, converters)
        if name not in own:
            found[key] = stored[key]
        elif pattern is None:
            found[name] = stored[key]
        else:
            if name not in groups:
                groups[name] = copy.deepcopy(by_pattern[pattern])
            groups[name].add_tensor(name, key, pattern, stored[key])
    for name, group in groups.items():
        for target, value in group.convert(name, model=plain, config=plain.config).items():
            found[target] = value[0] if isinstance(value, list) else value
    return found


class KeptTensors:
    """Which of a model's tensors a checkpoint has to bring back."""

    def __init__(self, model: Any) -> None:
        """Before training, and before a resume loads anything."""
        self._model = model
        self._adapters = set(getattr(model, "peft_config", ()))
        self._first_sums = self._buffer_sums() if self._adapters else {}

    def _buffer_sums(self) -> dict[str, int]:
        buffers = {k: v for k, v in self._model.named_buffers() if not v.is_meta}
        sums = word_sums(list(buffers.values()), torch.device("cpu")).tolist()
        return dict(zip(buffers, sums, strict=True))

    def _is_adapter(self, name: str) -> bool:
        return not self._adapters.isdisjoint(name.split("."))

    def beside_adapters(self) -> dict[str, torch.Tensor]:
        """Every process calls this. What training changes and PEFT doesn't save.

        Such are a layer that the script has unfrozen, and batch norm's statistics.
        """
        if not self._adapters:
            return {}
        changed = {k for k, v in self._buffer_sums().items() if v != self._first_sums.get(k)}
        changed |= {name for name, each in self._model.named_parameters() if each.requires_grad}
        return {
            name: shard.whole() if (shard := shard_of(each)) else each
            for name, each in entries_of(self._model).items()
            if name in changed and not self._is_adapter(name)
        }

    def in_files(self, state: dict[str, Any] | None = None) -> dict[str, Any]:
        """What `save_pretrained` keeps of `state` or the model: all but a PEFT model's base."""
        state = entries_of(self._model) if state is None else state
        return {k: v for k, v in state.items() if not self._adapters or self._is_adapter(k)}


def refuse_other_forms(absent: Iterable[str], model: nn.Module, checkpoint: str) -> None:
    """Of the saved names that the model lacks. Trainer would leave such a weight as built."""
    own = {compat.plain_name(name) for name, _ in model.named_parameters()}
    for name in sorted(absent):
        plain = re.sub(r"parametrizations\.(\w+)\.original\d*$", r"\1", name)
        if (plain := re.sub(r"_(orig|v)$", "", plain)) != name and plain in own:
            raise SamestepError(
                f"{plain} was pruned or reparametrised when {checkpoint} was saved, and isn't now, "
                "so it can't be loaded. Give it that form before trainer.train(), as with "
                "torch.nn.utils.prune.identity."
            )
