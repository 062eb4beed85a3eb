"""The two methods of every LightningModule that have to know of lanes."""

from collections.abc import Callable
from typing import Any

import torch
from lightning.pytorch import LightningModule

from samestep.base import patches
from samestep.integrations.front import Front, current
from samestep.integrations.front.lazy import lazy_ones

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
