"""`self.log` in a step: the lanes' values become the whole batch's figure, which is logged once."""

from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from contextlib import ExitStack
from functools import cache, partial
from typing import Any

import torch
from lightning.pytorch import LightningModule

from samestep.base import patches
from samestep.base.errors import SamestepError
from samestep.integrations.front import Averaged, Front, current, is_meter, lane, with_targets
from samestep.integrations.front.lazy import lazy_ones
from samestep.integrations.lightning.meters import Recipe, States, Trace, whole_value
from samestep.metrics import Max, Mean, Min, Sum

_REDUCTIONS = {"sum": Sum, "max": Max, "min": Min}
# In a call's options, if its value comes from metrics alone: a text that says how.
_FORMULA = "its formula"
# Each call's name and options, by a key that is the same in every lane.
Calls = dict[str, tuple[str, dict[str, Any]]]


class Logs:
    """Takes one lane's calls, in a `with` block."""

    def __init__(self, module: Any, samples: int, averaged: Averaged) -> None:
        self._module, self._samples, self._averaged = module, samples, averaged
        self._times: Counter[str] = Counter()
        self.calls: Calls = {}
        self.figures: dict[str, Any] = {}
        self.recipes: dict[str, Recipe] = {}
        self._trace = Trace(module)
        self.states = self._trace.states

    def __enter__(self) -> "Logs":
        log_of[lane().index] = lambda *given: self._trace.unseen(partial(self._log, *given))
        self._following = self._trace.following(lane().index) if lane().count > 1 else ExitStack()
        return self

    def __exit__(self, *_: object) -> None:
        del log_of[lane().index]
        self._following.close()

    def _log(self, name: str, value: Any, options: dict[str, Any]) -> None:
        self._times[name] += 1
        key, how = f"{name} (log {self._times[name]})", options.get("reduce_fx", "mean")
        how, count = str(getattr(how, "__name__", how)).lower(), options.get("batch_size")
        options |= {"reduce_fx": how, "batch_size": int(count or self._samples)}
        options.pop("sync_dist_group", None)
        self.calls[key] = name, options
        if is_meter(value):
            options["metric_attribute"] = options.get("metric_attribute") or self._name_of(value)
        elif isinstance(value, Mapping) or (torch.is_tensor(value) and value.numel() != 1):
            plain_log(self._module, name, value)  # for Lightning's own error
        else:
            # A sum may be of a figure times the lane's samples, which is no formula of the batch.
            if (source := self._trace.source_of(value)) and (how == "mean" or source.is_direct):
                self.recipes[key], options[_FORMULA] = source.recipe, source.formula
            copy = value.detach().clone() if torch.is_tensor(value) else value
            count = self._targets(value, options["batch_size"])
            self.figures[key] = _REDUCTIONS[how](copy) if how in _REDUCTIONS else Mean(copy, count)

    def _targets(self, value: Any, otherwise: int) -> Any:
        """A cross entropy counts by its targets, or by their weights."""
        if isinstance(mean := with_targets(value), Mean):
            return mean.count
        return next((count() for loss, count in self._averaged if loss is value), otherwise)

    def _name_of(self, meter: Any) -> str:
        if name := self._module._metric_attributes.get(id(meter)):
            return str(name)
        raise SamestepError(
            f"The {type(meter).__name__} given to self.log isn't one of the module's attributes. "
            "Make it one in __init__ or setup."
        )


def log_once(
    front: Front,
    module: Any,
    lanes: Sequence[tuple[Calls, States]],
    figures: Mapping[str, Any],
    recipes: Mapping[str, Recipe],
) -> None:
    """`recipes` are those of this process's lanes."""
    values = cache(partial(whole_value, module, [states for _, states in lanes]))
    for key in dict.fromkeys(key for calls, _ in lanes for key in calls):
        given = [calls[key] for calls, _ in lanes if key in calls]
        (name, options), samples = given[0], sum(each["batch_size"] for _, each in given)
        formulas = {each.pop(_FORMULA, None) for _, each in given}
        if len(formulas) == 1 and None not in formulas:
            value = recipes[key](values) if key in recipes else None
            if len(given) < front.lanes:  # a process may have no lane that has logged it
                value = next(each for each in front.run.gather(value) if each is not None)
        elif key in figures:
            value = float(figures[key])
        else:
            value = module.get_submodule(options["metric_attribute"])
        log(module, name, value, **options | {"batch_size": samples})


# The two methods of every LightningModule that have to know of lanes.


# By running lane, what takes the name, the value and the options that it gives to `self.log`.
log_of: dict[int, Callable[[str, Any, dict[str, Any]], None]] = {}

plain_log: Callable[..., None] = LightningModule.log
plain_before_transfer: Callable[..., Any] = LightningModule._on_before_batch_transfer
_LOG_OPTIONS = (
    *("prog_bar", "logger", "on_step", "on_epoch", "reduce_fx", "enable_graph", "sync_dist"),
    *("sync_dist_group", "add_dataloader_idx", "batch_size", "metric_attribute", "rank_zero_only"),
)


@torch.compiler.disable  # type: ignore[untyped-decorator]
def log(module: Any, name: str, value: Any, *arguments: Any, **options: Any) -> None:
    options |= dict(zip(_LOG_OPTIONS, arguments, strict=False))
    if current.running:
        log_of[current.running.lane.index](name, value, options)
        return
    results = module._trainer and module._trainer._results
    if options.get("batch_size") is None and (
        batches := lazy_ones(getattr(results, "batch", None))
    ):
        options["batch_size"] = batches[0].samestep_batch.size
    # Every process has the whole figure, and Lightning needn't warn that it might not.
    plain_log(module, name, value, **options | {"sync_dist": True})


def _before_transfer(module: Any, batch: Any, dataloader_idx: int = 0) -> Any:
    """The lanes call it, each for its part."""
    return batch if lazy_ones(batch) else plain_before_transfer(module, batch, dataloader_idx)


def install(front: Front) -> None:
    if LightningModule.log is not log:
        front.on_close(patches.LIGHTNING_MODULE.apply(log, _before_transfer).undo)
