"""Goes on exactly where a checkpoint was written, with what Lightning still had to do there.

A checkpoint is written by a callback, in the middle of Lightning's loops. Lightning's own restart
drops the rest of that batch or epoch: a validation, the module's hooks, a plateau scheduler's step.
So the loops' counts are set here as they were, the rest is run, and the loops simply go on.
"""

import copy
import dataclasses
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from functools import partial
from typing import Any

from lightning.fabric.utilities.cloud_io import get_filesystem
from lightning.pytorch import Callback, LightningDataModule, LightningModule, Trainer
from lightning.pytorch.core.optimizer import LightningOptimizer
from lightning.pytorch.loggers import Logger
from lightning.pytorch.loops.fetchers import _DataFetcher
from lightning.pytorch.loops.fit_loop import RestartStage
from lightning.pytorch.profilers import Profiler
from lightning.pytorch.trainer import call
from lightning.pytorch.utilities.combined_loader import CombinedLoader
from lightning.pytorch.utilities.data import sized_len
from torch.utils import _pytree

from samestep.base import seeds
from samestep.integrations.front import Feed, Framework, Front, Script, by_class
from samestep.integrations.lightning import callbacks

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

_BUFFERS = {"_buffers", "_non_persistent_buffers_set"}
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


def draws_of(trainer: Any) -> dict[str, Any]:
    """The global generators, from which hooks may draw."""
    device = trainer.strategy.root_device
    return {device.type: seeds.RandomState(device).state_dict()}


def put_back_draws(trainer: Any, saved: dict[str, Any]) -> None:
    device = trainer.strategy.root_device
    if found := saved.get("draws", {}).get(device.type):
        (state := seeds.RandomState(device)).load_state_dict(found)
        state.restore()


class Loading:
    """A resume asks for the training or validation loaders as they were last asked for.

    Lightning would ask in the epoch of the resume, and count its reloads from there.
    """

    def __init__(self, script: Script, kind: str) -> None:
        """`kind` is "train" or "val", as in Lightning's names."""
        self._script, self._kind = script, kind
        self._last = f"_last_{kind}_dl_reload_epoch"
        # The epoch and the generators; for a reload also the script's and the module's variables.
        self.saved: dict[str, Any] = {}

    def _loop(self, trainer: Any) -> Any:
        return trainer.fit_loop if self._kind == "train" else trainer.fit_loop.epoch_loop.val_loop

    @contextmanager
    def watching(self, trainer: Any, saved: dict[str, Any] | None) -> Iterator[None]:
        """Around a fit. `saved` is the checkpoint's."""
        loop = self._loop(trainer)
        self.saved, self._is_behind = saved or {}, bool(saved)
        if not saved and loop._combined_loader is not None:
            self.saved = {"epoch": getattr(loop, self._last)}
        loop.setup_data = partial(self._set_up, trainer, loop)
        try:
            yield
        finally:
            del loop.setup_data

    def _set_up(self, trainer: Any, loop: Any) -> None:
        before = loop._combined_loader
        if self._is_behind:
            if before is None:
                self._load_again(trainer, loop)
            return
        if before is not None and not getattr(loop, f"_should_reload_{self._kind}_dl"):
            return
        noted = {"draws": draws_of(trainer), "asked in": trainer.current_epoch}
        if before is not None:
            noted["variables"] = self._script.small_changes()
            noted["module"] = plain_attributes(trainer.lightning_module)
        type(loop).setup_data(loop)
        if loop._combined_loader is not None:
            self.saved = noted | {"epoch": getattr(loop, self._last)}

    def _load_again(self, trainer: Any, loop: Any) -> None:
        stage, module = trainer.state.stage, trainer.lightning_module
        now = plain_attributes(module) if "module" in self.saved else {}
        vars(module).update(self.saved.get("module", {}))
        setattr(loop, self._last, float("-inf"))
        setattr(trainer, "training" if self._kind == "train" else "validating", True)
        epoch = self.saved.get("asked in", max(0, self.saved["epoch"]))
        with callbacks.in_epoch(trainer, epoch), seeds.preserved(trainer.strategy.root_device):
            put_back_draws(trainer, self.saved)
            type(loop).setup_data(loop)
        trainer.state.stage = stage
        vars(module).update(now)

    def catch_up(self, trainer: Any) -> None:
        """In a resume, once the script's variables can be put back."""
        loop = self._loop(trainer)
        if "variables" in self.saved:
            self._script.put_back(copy.deepcopy(self.saved["variables"]))
        if self._is_behind and ("variables" in self.saved or loop._combined_loader is None):
            self._load_again(trainer, loop)
        if self._is_behind:
            setattr(loop, self._last, self.saved["epoch"])
        self._is_behind = False


def plain_attributes(module: Any) -> dict[str, Any]:
    """Its own numbers and texts, such as the stage of a curriculum."""
    own = ((k, v) for k, v in vars(module).items() if k not in _LIGHTNING_S_OWN)
    return {name: value for name, value in own if type(value) in (bool, int, float, str)}


def capture(front: Front, trainer: Any, outputs: Any) -> dict[str, Any]:
    """`outputs` are those of the last training step."""
    loop, modules = trainer.fit_loop.epoch_loop, front.module_states("model")
    extra = modules["model"]
    # A step may register a buffer. Pruning's masks come back in another way.
    theirs = _LIGHTNING_S_OWN - (set() if callbacks.pruning_state(trainer) else _BUFFERS)
    extra["written"] = [e for e in extra.get("written", []) if e[1][0] not in theirs]
    if not (loop._should_accumulate() or callbacks.measures_next(trainer)):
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
        "draws": draws_of(trainer),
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


def follow_a_restart(front: Front, trainer: Any) -> None:
    """Before Lightning loads the checkpoint that `fit` was given."""
    connector, folder = trainer._checkpoint_connector, trainer.default_root_dir

    def restore(asked: Any, *others: Any) -> None:
        path = front.checkpoint_of_a_restart(folder, asked, lambda e: get_filesystem(e).exists(e))
        connector._restore_modules_and_callbacks(path or asked, *others)

    once(connector, "_restore_modules_and_callbacks", restore)


def finish_the_last_epoch(trainer: Any, checkpoint: dict[str, Any]) -> None:
    """With no step left Lightning would skip its loop, and so the epoch's end and the fit's."""
    fit, epochs = trainer.fit_loop, checkpoint["loops"]["fit_loop"]["epoch_progress"]["current"]

    def run() -> None:
        fit.setup_data()
        if not fit.done or trainer.limit_train_batches == 0:
            fit.run()
            return
        fit.reset()
        fit.on_run_start()
        fit.on_advance_start()
        fit.advance()
        fit.on_advance_end()
        fit.on_iteration_done()
        fit.on_run_end()

    is_last = checkpoint["global_step"] == trainer.max_steps or trainer.should_stop
    if is_last and epochs["processed"] < epochs["started"]:
        once(fit, "run", run)


def go_on(trainer: Any, saved: dict[str, Any], loops: dict[str, Any]) -> None:
    """Just before the first epoch."""
    fit, loop, feeds = trainer.fit_loop, trainer.fit_loop.epoch_loop, feeds_of(trainer)
    fit.load_state_dict(loops)  # as saved: Lightning's restart has changed them since
    for each in (fit, loop, loop.val_loop, loop.automatic_optimization):
        each.on_iteration_done()
    epochs, batches = fit.epoch_progress, loop.batch_progress
    number, done = max(e["trained"][0] for e in saved["feeds"]), batches.current.processed
    if has_begun_batch := saved.get("has begun a batch"):
        number, batches.is_last_batch = epochs.total.processed, False
    is_in_batch = batches.total.completed < batches.total.processed and not has_begun_batch
    is_whole = batches.is_last_batch or done >= trainer.num_training_batches
    has_ended = is_whole and epochs.total.processed > number
    has_left = epochs.total.completed > number and (is_whole or epochs.total.ready > number + 1)
    _set_counts(batches.current, done)
    _set_counts(batches.total, batches.total.processed)
    trainer.accumulate_grad_batches = saved["accumulation"]
    for feed, state in zip(feeds, saved["feeds"], strict=False):
        feed.restore(state, in_mid_pass=bool(done) and not (is_whole or has_left))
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
        put_back_draws(trainer, saved)
        return

    def take_up(fetcher: Any) -> None:
        loader = fit._combined_loader
        _seek(feeds, number, done)
        for feed in feeds if has_begun_batch else ():
            feed.reopen()
        put_back_draws(trainer, saved)
        if is_in_batch and done:
            batch = _last_batch(loader, done)
            arguments = saved["outputs"], batch, done - 1
            trainer._logger_connector.on_batch_start(batch)
            call._call_lightning_module_hook(trainer, "on_train_batch_end", *arguments)
            trainer._logger_connector.on_batch_end()
        if saved["has validated"]:
            call._call_lightning_module_hook(trainer, "on_validation_end")
        with seeds.preserved(trainer.strategy.root_device):
            _start(fetcher, [each.start < done for each in feeds])
        fetcher.fetched += done
        fetcher._start_profiler = loop._on_before_fetch
        fetcher._stop_profiler = loop._on_after_fetch
        # Or the epoch's sums would be taken for those of the last one.
        trainer._logger_connector._first_loop_iter = False if done else None
        if is_in_batch or saved["has validated"]:
            loop._skip_next_val = saved["has validated"]
            loop.on_advance_end(fetcher)
        for each in (*trainer.callbacks, trainer.lightning_module) if has_begun_batch else ():
            if not each.on_train_batch_start.__module__.startswith("lightning."):
                once(each, "on_train_batch_start", lambda *_: None)

    for tracker in (epochs.total, epochs.current):
        _set_counts(tracker, number, ready=number + 1, started=number + 1)
    callbacks.take_up_statistics(trainer)
    fit._restart_stage = RestartStage.RESTARTED_MID_EPOCH
    once(loop, "reset", lambda: None)
    once(loop, "on_run_start", take_up)


def _seek(feeds: list[Feed], number: int, done: int) -> None:
    """A shorter one of several loaders has ended, or begun again."""
    for feed in feeds:
        length = sized_len(feed) if len(feeds) > 1 else None
        if done and len(feeds) > 1 and feed.trained > (number, 0):
            feed.start = feed.trained[1]
        else:  # 0.2.0 kept the place of the first alone
            feed.start = done % length if length else done


def _start(fetcher: Any, have_run_out: list[bool]) -> None:
    """`iter(fetcher)`. A cycling epoch ends when each loader has run out once."""
    ahead, fetcher.prefetch_batches = fetcher.prefetch_batches, 0
    iter(fetcher)
    fetcher.prefetch_batches = ahead
    fetcher.combined_loader._iterator._consumed = have_run_out
    if fetcher.length is None:
        with suppress(StopIteration):
            fetcher.batches.append(_DataFetcher.__next__(fetcher))


def _last_batch(loader: CombinedLoader, done: int) -> Any:
    """For a hook, after `_seek`."""
    batches = [
        None if loader._mode == "max_size" and each.start < done else each.look_back()
        for each in loader.flattened
    ]
    return _pytree.tree_unflatten(batches, loader._spec)
