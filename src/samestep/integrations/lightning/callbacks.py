"""What Lightning's callbacks for pruning, averaging and early stopping leave out of a resume."""

import copy
import dataclasses
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from lightning.pytorch.callbacks import (
    EarlyStopping,
    ModelPruning,
    StochasticWeightAveraging,
    WeightAveraging,
)
from torch import nn
from torch.nn.utils import prune

from samestep.base import compat

# For each pruned tensor: its module's name, its own, its values and its mask.
Pruned = list[dict[str, Any]]


def _first_values(trainer: Any, layer: nn.Module, name: str) -> list[torch.Tensor]:
    """What ModelPruning keeps of a tensor for the lottery ticket."""
    pruners = (each for each in trainer.callbacks if isinstance(each, ModelPruning))
    kept = ((each._original_layers or {}).get(id(layer)) for each in pruners)
    return [getattr(each["data"], name) for each in kept if each]


def pruning_state(trainer: Any) -> Pruned:
    """In the order of the parameters, which pruning changes."""
    found = []
    for path, layer in trainer.lightning_module.named_modules():
        for key, values in layer.named_parameters(recurse=False):
            name = key.removesuffix("_orig")
            if name != key and (mask := layer._buffers.get(f"{name}_mask")) is not None:
                # Going back to them leaves the first values and the weight as one tensor.
                firsts = _first_values(trainer, layer, name)
                shares = [each.is_set_to(values) for each in firsts]
                found.append(
                    {"path": path, "name": name, "values": values, "mask": mask, "shares": shares}
                )
    return found


def unpruned(module: nn.Module, weights: dict[str, Any], pruned: Pruned) -> dict[str, Any]:
    """A state dict that fits the module as it is built. Its optimizer has to be made from that."""
    weights, own = copy.copy(weights), dict(module.named_parameters(remove_duplicate=False))
    for each in pruned:
        key = f"{each['path']}.{each['name']}".lstrip(".")
        if key in own and f"{key}_orig" in weights:
            weights[key] = weights.pop(f"{key}_orig") * weights.pop(f"{key}_mask")
    return weights


def prune_again(trainer: Any, pruned: Pruned) -> None:
    for each in pruned:
        layer, name = trainer.lightning_module.get_submodule(each["path"]), each["name"]
        if not hasattr(layer, f"{name}_orig"):
            prune.identity(layer, name)
        values = getattr(layer, f"{name}_orig")
        values.detach().copy_(each["values"])
        getattr(layer, f"{name}_mask").copy_(each["mask"])
        setattr(layer, name, values * getattr(layer, f"{name}_mask"))
        for first, shares in zip(_first_values(trainer, layer, name), each["shares"], strict=False):
            if shares:
                first.data = values.data


@contextmanager
def in_epoch(trainer: Any, epoch: int) -> Iterator[None]:
    """In this block `trainer.current_epoch` is an earlier one."""
    progress = trainer.fit_loop.epoch_progress
    now = progress.current
    progress.current = type(now)(**dict.fromkeys(dataclasses.asdict(now), epoch))
    try:
        yield
    finally:
        progress.current = now


def _stochastic_averages(trainer: Any) -> list[Any]:
    return [each for each in trainer.callbacks if isinstance(each, StochasticWeightAveraging)]


def take_up_averaging(trainer: Any) -> None:
    """The callback sets itself up at an epoch's start, which a resume may have passed."""
    module = trainer.lightning_module
    for each in _stochastic_averages(trainer):
        norms = (layer for layer in module.modules() if isinstance(layer, compat.BatchNorm))
        each.momenta = {layer: layer.momentum for layer in norms}
        each._accumulate_grad_batches = trainer.accumulate_grad_batches
        if each._scheduler_state is None:
            continue
        groups = trainer.optimizers[0].param_groups
        rates = [group["lr"] for group in groups]
        with in_epoch(trainer, each._latest_update_epoch):  # so it adds no weights again
            each.on_train_epoch_start(trainer, module)
        for group, rate in zip(groups, rates, strict=True):
            group["lr"] = rate


def take_up_statistics(trainer: Any) -> None:
    """In mid-epoch. After the last average comes an epoch that only measures for batch norm."""
    if any(trainer.current_epoch == each.swa_end + 1 for each in _stochastic_averages(trainer)):
        trainer.fit_loop.max_batches += 1
        trainer.fit_loop._skip_backward = True


def measures_next(trainer: Any) -> bool:
    """Whether that epoch is the next. It ends with an update from the gradients that it finds."""
    return any(trainer.current_epoch >= each.swa_end for each in _stochastic_averages(trainer))


def is_out_of_patience(trainer: Any, checkpoint: dict[str, Any]) -> bool:
    """Lightning would train on. It is asked before the saved patience replaces the script's."""
    saved = checkpoint.get("callbacks", {})
    return any(
        saved.get(each.state_key, {}).get("wait_count", 0) >= max(1, each.patience)
        for each in trainer.callbacks
        if isinstance(each, EarlyStopping)
    )


def finish(trainer: Any) -> None:
    """For a finished run. Its last checkpoint came before the average or the masks were put in."""
    for each in trainer.callbacks:
        if isinstance(each, ModelPruning | StochasticWeightAveraging | WeightAveraging):
            each.on_train_end(trainer, trainer.lightning_module)
