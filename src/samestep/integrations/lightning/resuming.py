"""Goes on exactly where a checkpoint was written, with what Lightning still had to do there.

A checkpoint is written by a callback, in the middle of Lightning's loops. Lightning's own restart
drops the rest of that batch or epoch: a validation, the module's hooks, a plateau scheduler's step.
So the loops' counts are set here as they were, the rest is run, and the loops simply go on.
"""

import copy
import dataclasses
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

from lightning.pytorch import Callback, LightningDataModule, LightningModule, Trainer
from lightning.pytorch.core.optimizer import LightningOptimizer
from lightning.pytorch.loggers import Logger
from lightning.pytorch.loops.fit_loop import RestartStage
from lightning.pytorch.profilers import Profiler
from lightning.pytorch.trainer import call
from lightning.pytorch.utilities.combined_loader import CombinedLoader
from lightning.pytorch.utilities.data import sized_len
from torch.utils import _pytree

from samestep.integrations.front import Feed, Framework, Front, Script, by_class

FRAMEWORK = Framework(
    packages=frozenset({"lightning", "lightning_utilities"}),
    closed=(Trainer, Logger, LightningOptimizer, Profiler),
    shared=(Callback, LightningDataModule),
    owner="strategy",
    loop="training",
    above="before trainer.fit()",
    for_an_iterator="Keep a list and an index in its place, or go by trainer.global_step.",
)

# All that a module has before its own `__init__` adds to it.
_LIGHTNING_S_OWN = frozenset(vars(LightningModule())) | {
    "_hparams",
    "_hparams_initial",
    "_hparams_name",
}

_META = "prog_bar", "logger", "on_step", "on_epoch", "add_dataloader_idx", "metric_attribute"


def feeds_of(trainer: Any) -> list[Feed]:
    loader: CombinedLoader | None = trainer.fit_loop._combined_loader
    return list(loader.flattened) if loader is not None else []


def roots(trainer: Any) -> dict[str, dict[str, Any]]:
    """What Lightning holds for the script."""
    held = {"datamodule": (data := trainer.datamodule), **by_class(trainer.callbacks)}
    for name, each in (("hparams", trainer.lightning_module), ("datamodule.hparams", data)):
        held[name] = getattr(each, "hparams", None)
    held["train_dataloaders"] = trainer.fit_loop._data_source.instance
    return {"what Lightning holds": held}


class Loading:
    """A resume asks for the training loaders as they were last asked for.

    Lightning would ask in the epoch of the resume, and count its reloads from there.
    """

    def __init__(self, script: Script) -> None:
        self._script = script
        # The epoch; and after a reload the script's variables just before it.
        self.saved: dict[str, Any] = {}

    def begin(self, fit: Any, saved: dict[str, Any] | None) -> None:
        """Before the loop's first `setup_data`."""
        self.saved = saved or {}

        def load() -> None:
            if fit._combined_loader is None:  # `estimated_stepping_batches` has asked already
                self._load(fit)
            fit._last_train_dl_reload_epoch = self.saved["epoch"]

        if saved:
            once(fit, "setup_data", load)

    def _load(self, fit: Any) -> None:
        progress, epoch = fit.epoch_progress, self.saved["epoch"]
        now = progress.current
        progress.current = type(now)(**dict.fromkeys(dataclasses.asdict(now), epoch))
        try:
            type(fit).setup_data(fit)
        finally:
            progress.current = now

    def reload(self, fit: Any) -> None:
        """In a resume, once the script's variables can be put back."""
        if "variables" in self.saved:
            self._script.put_back(copy.deepcopy(self.saved["variables"]))
            fit._last_train_dl_reload_epoch = float("-inf")
            self._load(fit)

    @contextmanager
    def noting_reloads(self, fit: Any) -> Iterator[None]:
        def load() -> None:
            if fit._should_reload_train_dl:
                epoch = fit.trainer.current_epoch
                self.saved = {"epoch": epoch, "variables": self._script.small_changes()}
            type(fit).setup_data(fit)

        self.saved = self.saved or {"epoch": fit._last_train_dl_reload_epoch}
        fit.setup_data = load
        try:
            yield
        finally:
            del fit.setup_data


def capture(front: Front, trainer: Any, outputs: Any) -> dict[str, Any]:
    """`outputs` are those of the last training step."""
    loop, modules = trainer.fit_loop.epoch_loop, front.module_states("model")
    extra = modules["model"]
    extra["written"] = [e for e in extra.get("written", []) if e[1][0] not in _LIGHTNING_S_OWN]
    if not loop._should_accumulate():
        extra["gradients"] = {}  # Lightning zeroes them only in the next step
    if trainer.validating:
        extra["evaluating"] = [k for k, mode in loop.val_loop._module_mode.mode.items() if not mode]
        for each in loop.val_loop._results.values():  # Lightning is about to reset these
            extra.get("metrics", {}).pop(each.meta.metric_attribute, None)
    in_validation = trainer.validating and not loop.val_loop.batch_progress.is_last_batch
    return {
        "modules": modules,
        "feeds": [each.saved() for each in feeds_of(trainer)],
        "has validated": trainer.validating and not in_validation,
        "accumulation": trainer.accumulate_grad_batches,
        "outputs": outputs,
        "logs": [_log_state(each) for each in loop._results.values() if not each.has_reset],
        "callback metrics": dict(trainer._logger_connector._callback_metrics),
    }


def _log_state(result: Any) -> dict[str, Any]:
    """The epoch's sum so far of one name given to `self.log`."""
    meta, names = result.meta, ("value", "cumulated_batch_size") * result.is_tensor
    return {
        "fx": meta.fx,
        "name": meta.name,
        "options": {key: getattr(meta, key) for key in (*_META, "enable_graph")},
        "reduce_fx": meta.reduce_fx.__name__,
        "rank_zero_only": meta.sync.rank_zero_only,
        "sums": {name: getattr(result, name) for name in names if hasattr(result, name)},
    }


def _restore_logs(trainer: Any, saved: dict[str, Any]) -> None:
    results, module = trainer.fit_loop.epoch_loop._results, trainer.lightning_module
    for each in saved["logs"]:
        options, sums = each["options"], each["sums"]
        value = sums["value"] if sums else module.get_submodule(options["metric_attribute"])
        options |= {key: each[key] for key in ("reduce_fx", "rank_zero_only")}
        sync = {"sync_dist": True, "sync_dist_fn": trainer.strategy.reduce}
        results.log(each["fx"], each["name"], value, batch_size=1, **options, **sync)
        vars(results[f"{each['fx']}.{each['name']}"]).update(sums)
    trainer._logger_connector._callback_metrics.update(saved["callback metrics"])


def _set_counts(tracker: Any, count: int, **others: int) -> None:
    for field in dataclasses.fields(tracker):
        setattr(tracker, field.name, others.get(field.name, count))


def once(owner: Any, name: str, method: Callable[..., None]) -> None:
    def instead(*arguments: Any) -> None:
        delattr(owner, name)
        method(*arguments)

    setattr(owner, name, instead)


def go_on(trainer: Any, saved: dict[str, Any], loops: dict[str, Any]) -> None:
    """Just before the first epoch."""
    fit, loop, feeds = trainer.fit_loop, trainer.fit_loop.epoch_loop, feeds_of(trainer)
    fit.load_state_dict(loops)  # as saved: Lightning's restart has changed them since
    for each in (fit, loop, loop.val_loop, loop.automatic_optimization):
        each.on_iteration_done()
    epochs, batches = fit.epoch_progress, loop.batch_progress
    number, done = saved["feeds"][0]["trained"][0], batches.current.processed
    is_in_batch = batches.total.completed < batches.total.processed
    is_whole = batches.is_last_batch or done >= trainer.num_training_batches
    has_ended = is_whole and epochs.total.processed > number
    has_left = epochs.total.completed > number and (is_whole or epochs.total.ready > number + 1)
    _set_counts(batches.current, done)
    _set_counts(batches.total, batches.total.processed)
    trainer.accumulate_grad_batches = saved["accumulation"]
    for feed, state in zip(feeds, saved["feeds"], strict=False):
        feed.restore(state, in_mid_pass=not (is_whole or has_left))
    _restore_logs(trainer, saved)

    if has_ended or has_left:
        for tracker in (epochs.total, epochs.current):
            _set_counts(tracker, number + 1, processed=number + 1, completed=number)
        if not has_left:
            loop.update_lr_schedulers("epoch", update_plateau_schedulers=True)
            loop._batches_that_stepped -= 1  # an epoch's row has the step of its last batch
            trainer._logger_connector.update_train_epoch_metrics()
            loop._batches_that_stepped += 1
        epochs.increment_completed()
        return

    def take_up(fetcher: Any) -> None:
        if is_in_batch and done:
            batch = _batch_at(fit._combined_loader, done - 1)
            arguments = saved["outputs"], batch, done - 1
            trainer._logger_connector.on_batch_start(batch)
            call._call_lightning_module_hook(trainer, "on_train_batch_end", *arguments)
            trainer._logger_connector.on_batch_end()
        if saved["has validated"]:
            call._call_lightning_module_hook(trainer, "on_validation_end")
        _seek(feeds, done)
        iter(fetcher)
        fetcher.fetched += done
        fetcher._start_profiler = loop._on_before_fetch
        fetcher._stop_profiler = loop._on_after_fetch
        # Or the epoch's sums would be taken for those of the last one.
        trainer._logger_connector._first_loop_iter = False if done else None
        if is_in_batch or saved["has validated"]:
            loop._skip_next_val = saved["has validated"]
            loop.on_advance_end(fetcher)

    for tracker in (epochs.total, epochs.current):
        _set_counts(tracker, number, ready=number + 1, started=number + 1)
    fit._restart_stage = RestartStage.RESTARTED_MID_EPOCH
    once(loop, "reset", lambda: None)
    once(loop, "on_run_start", take_up)


def _seek(feeds: list[Feed], index: int) -> None:
    """A shorter one of several loaders has begun again."""
    for feed in feeds:
        length = sized_len(feed) if len(feeds) > 1 else None
        feed.start = index % length if length else index


def _batch_at(loader: CombinedLoader, index: int) -> Any:
    """For a hook. A stream would have to be read up to there, so it gives none."""
    if not all(each.can_jump for each in loader.flattened):
        return None
    _seek(loader.flattened, index)
    return _pytree.tree_unflatten([next(iter(e)) for e in loader.flattened], loader._spec)
