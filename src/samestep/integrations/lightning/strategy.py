"""Lightning keeps its loops, which see one global batch. The module's steps run for each lane."""

import copy
import os
import signal
from collections.abc import Callable, Mapping
from contextlib import ExitStack
from dataclasses import dataclass, field
from functools import partial
from multiprocessing.util import Finalize
from pathlib import Path
from typing import Any

import torch
from lightning.pytorch.loggers.logger import DummyLogger
from lightning.pytorch.overrides.distributed import _IndexBatchSamplerWrapper
from lightning.pytorch.plugins.io.wrapper import _WrappingCheckpointIO
from lightning.pytorch.strategies import ParallelStrategy
from lightning.pytorch.trainer.states import TrainerFn
from lightning.pytorch.utilities.signature_utils import is_param_in_hook_signature
from torch.utils.data import DataLoader

from samestep.base.errors import SamestepError
from samestep.integrations.front import (
    LARGEST_CHOSEN_SEED,
    Feed,
    Front,
    Gradients,
    Script,
    add_to_grad,
    as_processes,
    by_class,
    checksums,
    declare,
    is_meter,
    least_processes,
    restarts,
)
from samestep.integrations.front.driver import check_options
from samestep.integrations.front.feeds import iterates_itself
from samestep.integrations.front.folders import Folders
from samestep.integrations.front.lazy import lazy_ones
from samestep.integrations.front.outputs import Readings
from samestep.integrations.lightning import (
    callbacks,
    files,
    hooks,
    logs,
    meters,
    order,
    resuming,
    savers,
    saves,
    sources,
)
from samestep.integrations.lightning.ranks import Ranks, count_lanes_as_devices
from samestep.integrations.lightning.steps import ModuleStep
from samestep.metrics import Mean, Sum
from samestep.nn import convert_sync_batchnorm

_KEY = "samestep"
_UNCHECKED = f"To take the checkpoint as it is, delete its key {_KEY!r}."


class _Silent(DummyLogger):
    """It takes any call, also to its `experiment`."""

    def __init__(self, folder: Path) -> None:
        super().__init__()
        self._folder = str(folder)

    save_dir = log_dir = property(lambda self: self._folder)


@dataclass
class _Loaded:
    """The checkpoint that `fit` goes on from, until training begins."""

    path: Any
    own: dict[str, Any]
    loops: dict[str, Any]
    # Weights that weren't as saved just after the load. A hook may yet bring them back.
    in_doubt: list[str] = field(default_factory=list)
    is_recast: bool = False


class Strategy(Ranks):
    """Lightning with the same bits on any number of processes.

    Args:
        lanes: It stands where the number of GPUs stood. A loader's batch size is a lane's.
        start_method: How Lightning starts the processes for `devices=N`, as for its DDP.
        run_options: `threads`, `timeout_s`, `deterministic`, `transport`, `skip_nonfinite` and
            `compress`, as for `samestep.Run`. With `no_sync=True`, accumulated gradients are
            exchanged once an update.
    """

    strategy_name = "samestep"
    is_distributed = True
    _checkpoint_io: Any

    def __init__(
        self, lanes: int | None = None, *, start_method: str = "popen", **run_options: Any
    ) -> None:
        check_options(run_options)
        super().__init__(lanes, start_method)
        self._run_options = run_options
        self._listening, self._fitting = ExitStack(), ExitStack()
        self._gradients: Gradients = []
        self._outputs: Any = None
        self._error: BaseException | None = None
        self._loaded: _Loaded | None = None
        self._readings: Readings = {}
        # The names that the training step reads.
        self._read = frozenset[str]()
        self._unfinished, self._is_training, self._has_begun_batch = (
            saves.Unfinished(),
            False,
            False,
        )
        self._adds_sampler: bool | None = None
        # The keys of the savers that Lightning gives a folder, and their files in an earlier one.
        self._unplaced, self._inherited = set[str](), set[str]()
        self._script = Script(resuming.FRAMEWORK)
        # By their keys in a checkpoint.
        self._loadings = {
            "loading": resuming.Loading(self._script, "train"),
            "validation loading": resuming.Loading(self._script, "val"),
        }
        files.find_last_in_stores()

    def track(self, **objects: Any) -> None:
        """Keeps these equal across processes, saves them, and restores them in a resume."""
        self._script.track(objects)

    def ignore(self, *names_or_objects: Any) -> None:
        """Leaves these out of checkpoints: an object, or any variable or attribute of a name."""
        self._script.ignore(names_or_objects)

    def __getstate__(self) -> dict[str, Any]:
        """For `spawn`, and for a callback that copies the trainer."""
        stacks = {"_listening": ExitStack(), "_fitting": ExitStack()}
        return {**super().__getstate__(), "_front": None, "_hooks": hooks.Hooks(), **stacks}

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)
        files.find_last_in_stores()
        count_lanes_as_devices()

    # Set-up.

    def setup_distributed(self) -> None:
        super().setup_distributed()
        if self._front is None:
            chosen = int(os.environ.get("PL_GLOBAL_SEED") or torch.initial_seed())
            seed = chosen if chosen < LARGEST_CHOSEN_SEED else 0
            with as_processes():
                self._front = Front(self._lanes, seed, self.root_device.type, self._run_options)
            if seed != chosen:
                self._front.mention_no_seed("lightning.seed_everything(0)")
            if self._start_method != "popen":  # such a child runs no exit handlers
                Finalize(None, lambda: self._front.close(self._error), exitpriority=0)
        trainer = self.lightning_module.trainer
        self._front.set_up("hooks", partial(self._install, trainer))
        self._hooks.splits.clear()
        self._hooks.stored.find_sizes(trainer)
        self._unplaced |= savers.without_a_folder(trainer)
        if self._front.scratch:
            self._confine(trainer, self._front.scratch)
        elif trainer.state.fn == TrainerFn.FITTING and least_processes():
            resuming.follow_a_restart(self._front, trainer)
        # Here, since the `setup` hook may ask for the loaders.
        connector, self._loaders, self._has_ddp_order = trainer._accelerator_connector, 0, True
        if self._adds_sampler is None:
            self._adds_sampler = connector.use_distributed_sampler
        connector.use_distributed_sampler = False

    def _install(self, trainer: Any) -> None:
        logs.install(self._front)
        meters.install(self._front)
        self._hooks.install(self._front, lambda: trainer.profiler, self._figure)

    def _figure(self, name: str) -> int:
        return self.global_rank if name == sources.RANK else self.world_size

    def _confine(self, trainer: Any, scratch: Path) -> None:
        """Under `samestep check` nothing is written among the script's own files."""
        trainer._default_root_dir = str(scratch)
        trainer.loggers = [_Silent(scratch) for _ in trainer.loggers]
        for each in trainer.checkpoint_callbacks:
            each.dirpath = str(scratch / "checkpoints")
        connector, stopped = trainer._checkpoint_connector, Path(files.folder_for_a_stop(trainer))
        if trainer.state.fn == TrainerFn.FITTING:
            restore = connector._restore_modules_and_callbacks
            newest = max(stopped.glob("last*.ckpt"), key=os.path.getmtime, default=None)
            path = newest and str(newest)
            resuming.once(
                connector, "_restore_modules_and_callbacks", lambda _, *rest: restore(path, *rest)
            )

    def setup(self, trainer: Any) -> None:
        module, is_fit = self.lightning_module, trainer.state.fn == TrainerFn.FITTING
        _refuse_breaking(trainer, module, is_fit)
        for folder in files.folders_in_use(trainer) * is_fit:
            files.claim(self._front, folder)
        self._has_sigterm = False
        trainer._signal_connector._sigterm_notifier_fn = self._note_sigterm
        for loop in (trainer.validate_loop, trainer.test_loop, trainer.predict_loop):
            loop.inference_mode = False  # as Lightning has it under gloo, and so on every count
        self.accelerator.setup(trainer)
        if is_fit and self._layer_sync:
            convert_sync_batchnorm(module)
        self.precision_plugin.convert_module(module)
        self.model_to_device()
        if is_fit:
            self.setup_optimizers(trainer)
        self.setup_precision_plugin()
        module._metric_attributes = {id(m): k for k, m in module.named_modules() if is_meter(m)}
        others = [*self.optimizers, *(each.scheduler for each in self.lr_scheduler_configs)]
        named = {
            f"{type(each).__name__} {index}": each for index, each in enumerate(others * is_fit)
        }
        self._front.track(model=module, **named, **self._script.tracked)
        self._script.show(self._front, lambda: by_class(trainer.callbacks))
        if is_fit:
            loaded, has_saver = self._loaded, bool(trainer.checkpoint_callbacks)
            self._script.begin(self._front, resuming.roots(trainer), [], bool(loaded), has_saver)
            for key, each in self._loadings.items():
                saved = loaded.own.get(key) if loaded else None
                self._fitting.enter_context(each.watching(trainer, saved))

    def process_dataloader(self, dataloader: Any) -> Any:
        trainer, front = self.lightning_module.trainer, self._front
        while isinstance(dataloader, Feed):  # Lightning puts feeds into the script's CombinedLoader
            dataloader = dataloader.given
        splits = self._hooks.splits
        split = splits.get(f"{trainer.state.stage.dataloader_prefix}_dataloader")
        if split := split or (trainer.training and splits.get("setup")):
            order.refuse_a_share(dataloader, split, bool(self._adds_sampler))
        if trainer.training:
            feed = self._training_feed(dataloader, trainer)
        elif isinstance(getattr(dataloader, "batch_sampler", None), _IndexBatchSamplerWrapper):
            feed = _recording_feed(front, dataloader)
        else:
            feed = front.feed(dataloader, "evaluation")
        feed.given = dataloader
        feed.sampler = feed  # that is where Lightning looks for `set_epoch`
        return feed

    def _training_feed(self, loader: Any, trainer: Any) -> Any:
        """After a reload it has the name and the place of the feed that it replaces."""
        before = resuming.feeds_of(trainer)
        index, self._loaders = self._loaders % (len(before) or 1 << 30), self._loaders + 1
        if self._has_ddp_order:
            adds, shuffles = bool(self._adds_sampler), not trainer.overfit_batches
            loader = order.as_under_ddp(loader, self._front.lanes, adds, shuffles)
        elif isinstance(loader, DataLoader) and iterates_itself(loader):
            self._front.say(
                "a loader's own __iter__",
                f"the release that began this run never called {type(loader).__name__}.__iter__, "
                "and this one does. So the bits may differ from those of an unbroken run.",
            )
        feed = self._front.feed(loader, f"train {index}")
        feed.trained = before[index].trained if before else feed.trained
        return feed

    def batch_to_device(self, batch: Any, device: Any = None, dataloader_idx: int = 0) -> Any:
        self._loader_index = dataloader_idx
        return batch if lazy_ones(batch) else super().batch_to_device(batch, device, dataloader_idx)

    # Steps.

    def training_step(self, batch: Any, *others: Any) -> Any:
        """It has the gradient too. Lightning zeroes `.grad` next, and then calls `backward`."""
        module, plain = self.lightning_module, super().training_step
        scaler = getattr(self.precision_plugin, "scaler", None)
        times = module.trainer.accumulate_grad_batches

        def train(part: Any) -> Any:
            output = plain(part, *others)
            loss: Any = output.get("loss") if isinstance(output, Mapping) else output
            if isinstance(value := loss, Mean | Sum):
                value = declare(loss)
            if not (output is None or torch.is_tensor(value)):
                raise SamestepError(
                    "training_step must return a loss, a dict with 'loss', or None."
                )
            if value is not None:
                value = value / times if times > 1 else value
                value = scaler.scale(value) if scaler else value
                module.backward(value)
            return (
                {k: v for k, v in output.items() if k != "loss"}
                if isinstance(output, Mapping)
                else None
            )

        if module.trainer.fit_loop.epoch_loop.batch_idx % times == 0:
            self._front.begin_update()
        step, self._gradients = ModuleStep(self._front, module, batch, "train", 0), []
        with self._front.dealing(step.deal):
            result = self._front.train(
                lambda part: step.in_lane(part, train, self._read),
                step.lead,
                scaler,
                self._gradients.extend,
                accumulates=module.trainer.fit_loop._should_accumulate(),
            )
        extras = step.finish(result.metrics, self._readings) or {}
        loss = torch.tensor(result.loss, device=self.root_device)
        self._outputs = {"loss": loss, **extras}
        return {"loss": loss * times, **extras}

    def backward(self, closure_loss: torch.Tensor, *_: Any, **__: Any) -> Any:
        self.precision_plugin.pre_backward(closure_loss, self.lightning_module)
        add_to_grad(self._gradients)
        self._gradients = []
        return self.precision_plugin.post_backward(closure_loss, self.lightning_module)

    def _evaluate(self, stage: str, plain: Callable[..., Any], batch: Any, *others: Any) -> Any:
        step = ModuleStep(self._front, self.lightning_module, batch, stage, self._loader_index)
        with self._front.dealing(step.deal):
            scores = self._front.score(
                lambda part: step.in_lane(part, lambda each: plain(each, *others)), step.lead
            )
        return step.finish(scores, self._readings)

    def validation_step(self, *arguments: Any) -> Any:
        return self._evaluate("validation", super().validation_step, *arguments)

    def test_step(self, *arguments: Any) -> Any:
        return self._evaluate("test", super().test_step, *arguments)

    def predict_step(self, *arguments: Any) -> Any:
        return self._evaluate("predict", super().predict_step, *arguments)

    # Checkpoints and signals.

    @property
    def checkpoint_io(self) -> Any:
        if self._checkpoint_io is None:
            self._checkpoint_io = files.CheckpointFiles(self._folders)
        elif isinstance(self._checkpoint_io, _WrappingCheckpointIO):  # it takes one if it has none
            self._checkpoint_io.checkpoint_io = files.CheckpointFiles(self._folders)
        return self._checkpoint_io

    @checkpoint_io.setter
    def checkpoint_io(self, given: Any) -> None:
        self._checkpoint_io = given

    def _folders(self) -> Folders | None:
        return self._front.folders if self._front else None

    def save_checkpoint(
        self, checkpoint: dict[str, Any], filepath: Any, storage_options: Any = None
    ) -> None:
        module, hook = self.lightning_module, self._hooks.running
        own: dict[str, Any] = {}
        if checkpoint.get("optimizer_states") and self._front and resuming.feeds_of(module.trainer):
            own = resuming.capture(self._front, module.trainer, self._outputs)
            own |= {key: each.saved for key, each in self._loadings.items()}
            own |= {"script": self._script.saved(), "has DDP's order": self._has_ddp_order}
            own |= {"readings": self._readings, "has begun a batch": self._has_begun_batch}
            own["stored"] = self._hooks.stored.saved(module.trainer)
            if hook and self._is_training and saves.is_unfinished(module.trainer, hook):
                own["in"] = None if saves.can_be_resumed(hook) else hook.name
            own["pruning"] = callbacks.pruning_state(module.trainer)
            own["savers"] = savers.schedules(module.trainer, hook)
            # A hook may have left weights out of the checkpoint, or put in an average.
            weights = {**module.state_dict(), **checkpoint.get("state_dict", {})}
            if self.is_global_zero:
                own["checksums"] = {
                    "weights": checksums.of(weights),
                    "optimizer": checksums.of_optimizers(self.optimizers),
                }
                checkpoint[_KEY] = self._front.state_dict(**own)
        is_in_fit = bool(own and least_processes()) and self._is_training and not own.get("in")
        if not (is_for_a_restart := is_in_fit and saves.ends_as_unbroken(module.trainer)):
            restarts.forget(str(filepath))
        super().save_checkpoint(checkpoint, filepath, storage_options)
        if is_for_a_restart:
            self._front.barrier("a checkpoint")
            restarts.note_saved(module.trainer.global_step, str(filepath))
        if "in" in own:
            self._unfinished.note(module.trainer, filepath, storage_options)

    def remove_checkpoint(self, filepath: Any) -> None:
        if filepath not in self._inherited:  # Lightning spares another folder's only on a disk
            super().remove_checkpoint(filepath)

    def load_checkpoint(self, checkpoint_path: Any, *others: Any, **options: Any) -> Any:
        checkpoint = super().load_checkpoint(checkpoint_path, *others, **options)
        trainer, self._loaded = self.lightning_module.trainer, None
        if trainer.state.fn == TrainerFn.FITTING and _KEY in checkpoint:
            own = self._front.decode(*checkpoint[_KEY])
            if own.get("in"):
                saves.refuse_unfinished(checkpoint_path, own["in"], _UNCHECKED)
            self._loaded = _Loaded(checkpoint_path, own, checkpoint["loops"]["fit_loop"])
            self._has_ddp_order = own.get("has DDP's order", False)
            if not self._has_ddp_order:  # a run that 0.2.0 began keeps its order
                trainer.fit_loop._combined_loader, self._loaders = None, 0
            self._inherited |= savers.keep_scores(trainer, checkpoint, self._unplaced)
            trainer.should_stop |= callbacks.is_out_of_patience(trainer, checkpoint)
            resuming.finish_the_last_epoch(trainer, checkpoint)
        return checkpoint

    def load_model_state_dict(self, checkpoint: Any, *others: Any, **options: Any) -> None:
        # Or 64 bits would pass through 32.
        self.precision_plugin.convert_module(self.lightning_module)
        if self._loaded:
            self._front.load_buffers(self.lightning_module, self._loaded.own["modules"]["model"])
        pruning = self._loaded.own.get("pruning", []) if self._loaded else []
        weights = callbacks.unpruned(self.lightning_module, checkpoint["state_dict"], pruning)
        super().load_model_state_dict({**checkpoint, "state_dict": weights}, *others, **options)
        if (loaded := self._loaded) and "checksums" in loaded.own:
            saved = loaded.own["checksums"]["weights"]
            now = checksums.of(self.lightning_module.state_dict())
            # Whether the names may differ is for Lightning's strict_loading to say.
            loaded.in_doubt = [name for name in checksums.differing(saved, now) if name in now]
            self._front.mention_recast(recast := checksums.recast(saved, now))
            loaded.is_recast = bool(recast)

    def load_optimizer_state_dict(self, checkpoint: Mapping[str, Any]) -> None:
        loaded = self._loaded
        if not (loaded and "checksums" in loaded.own):
            super().load_optimizer_state_dict(checkpoint)
            return
        with checksums.keeping_dtypes([] if loaded.is_recast else self.optimizers):
            super().load_optimizer_state_dict(checkpoint)
        saved = loaded.own["checksums"]
        expected = {name: saved["weights"][name] for name in loaded.in_doubt} | saved["optimizer"]
        now = checksums.of_optimizers(self.optimizers)
        now |= checksums.of(self.lightning_module.state_dict()) if loaded.in_doubt else {}
        checksums.refuse(checksums.differing(expected, now), loaded.path, _UNCHECKED)

    def _note_sigterm(self, number: int, _: object) -> None:
        """Lightning's own handler broadcasts, and hangs unless all processes are in it at once."""
        trainer = self.lightning_module.trainer
        if self.launcher and not self._has_sigterm:
            self.launcher.kill(number)
        self._has_sigterm = True
        # A fit takes it up in `on_train_start`, and stops after its first batch.
        trainer._signal_connector.received_sigterm = trainer.state.fn != TrainerFn.FITTING

    def on_validation_start(self) -> None:
        if self.lightning_module.trainer.sanity_checking:
            # A resume skips the check, so what its hooks write on the module has to be saved.
            engine = self._front.run.engine
            engine.tracked.written.begin_loop(engine.settle_for_a_save)

    def on_train_start(self) -> None:
        trainer, loaded, self._loaded = self.lightning_module.trainer, self._loaded, None
        loop = trainer.fit_loop.epoch_loop
        self._front.trace.place(*files.folders_of_the_trace(trainer), lambda: trainer.global_step)
        self._listening.enter_context(self._front.training())
        if self._has_sigterm:
            signal.raise_signal(signal.SIGTERM)
        loop._broadcast_sigterm_tensor = lambda: None  # a signal travels with the step
        loop.on_advance_end = partial(self._after_batch, loop.on_advance_end)
        for name in ("_broadcast_sigterm_tensor", "on_advance_end"):
            self._listening.callback(delattr, loop, name)
        self._script.started()
        self._read = sources.read_in_training(self.lightning_module)
        self._unfinished, self._is_training = saves.Unfinished(), True
        self._listening.callback(setattr, self, "_is_training", False)
        fit = trainer.fit_loop
        fit.on_advance_end = partial(self._after_epoch, fit.on_advance_end)
        self._listening.callback(delattr, fit, "on_advance_end")
        if loaded:
            self._restore(trainer, loaded.own, trains_on=True)
            resuming.go_on(trainer, loaded.own, loaded.loops)
        elif trainer.fit_loop.is_resuming or not loop.batch_progress.total.processed:
            self._front.start_at(loop.batch_progress.total.processed)

    def _restore(self, trainer: Any, saved: dict[str, Any], trains_on: bool) -> None:
        self._front.load_state_dict(saved)
        self._readings = saved.get("readings", {})
        savers.restore_schedules(trainer, saved.get("savers", {}))
        callbacks.take_up_averaging(trainer)
        callbacks.prune_again(trainer, saved.get("pruning", []))
        self._front.load_module_states(saved["modules"])
        for each in sorted(self._loadings.values(), key=lambda e: e.saved.get("epoch", 0)):
            if trains_on:
                each.catch_up(trainer)
        self._script.restore(saved.get("script"))
        self._hooks.stored.restore(trainer, saved.get("stored", []))

    def on_train_batch_start(self, batch: Any, batch_idx: int) -> None:
        self._has_begun_batch = True
        try:
            self._unfinished.finish(self._front, self.lightning_module.trainer)
        finally:
            self._has_begun_batch = False

    def _after_epoch(self, plain: Callable[[], None]) -> None:
        plain()
        self._unfinished.finish(self._front, trainer := self.lightning_module.trainer)
        if self._front.has_lost and not trainer.should_stop:
            self._stop(trainer, in_mid_epoch=False, only_saves=saves.is_used_up(trainer))

    def _after_batch(self, plain: Callable[[Any], None], fetcher: Any) -> None:
        plain(fetcher)
        self._script.after_step()
        front, trainer = self._front, self.lightning_module.trainer
        self._unfinished.finish(front, trainer)
        if not front.signal or trainer.should_stop:
            return
        if front.signal == signal.SIGUSR1 and getattr(
            self.cluster_environment, "auto_requeue", False
        ):
            front.pass_signal_on()  # Lightning's own, which saves and requeues the Slurm job
            return
        is_last = trainer.is_last_batch or 0 <= trainer.max_steps <= trainer.global_step
        if not (is_last and front.has_lost):  # which can wait for the epoch's end
            self._stop(trainer, in_mid_epoch=not is_last)

    def _stop(self, trainer: Any, in_mid_epoch: bool, only_saves: bool = False) -> None:
        files.claim(front := self._front, files.folder_for_a_stop(trainer))
        path = front.from_main("the file for a stop", lambda: files.path_for_a_stop(trainer))

        def save() -> None:
            if hasattr(saver := trainer.checkpoint_callback, "last_model_path"):
                saver.last_model_path = path  # or a resume would begin a last-v1.ckpt
            is_ours = isinstance(self.checkpoint_io, files.CheckpointFiles)
            if self.is_global_zero and not is_ours and os.path.islink(path):
                os.unlink(path)  # the script's own plugin might write through it
            trainer.save_checkpoint(path)
            self.checkpoint_io.teardown()  # one that writes in the background finishes

        if only_saves:
            save()
        else:
            front.stop(save, trainer.global_step, f"ckpt_path={path!r}", in_mid_epoch)

    def on_train_end(self) -> None:
        self._script.end()
        self._listening.close()

    def on_exception(self, exception: BaseException) -> None:
        self._error = exception
        self._listening.__exit__(type(exception), exception, exception.__traceback__)

    def teardown(self) -> None:
        # Not DDP's, which takes from the environment what a later trainer's run needs.
        try:
            trainer, loaded, self._loaded = self.lightning_module.trainer, self._loaded, None
            if loaded and not trainer.interrupted:  # a finished run, which doesn't start again
                self._script.started()
                self._restore(trainer, loaded.own, trains_on=False)
                callbacks.finish(trainer)
                restarts.end()
                self._script.end()
            super(ParallelStrategy, self).teardown()
        finally:
            self._fitting.close()
            if self._front:
                self._front.folders.release()


def _recording_feed(front: Front, loader: Any) -> Any:
    """A prediction writer reads the batches' indices from the batch sampler."""
    recorder, twin = loader.batch_sampler, copy.copy(loader)
    vars(twin)["batch_sampler"] = recorder._batch_sampler
    feed: Any = front.feed(twin, "evaluation")
    feed.batch_sampler = recorder
    feed.samples = recorder.seen_batch_indices = []
    return feed


def _refuse_breaking(trainer: Any, module: Any, is_fit: bool) -> None:
    steps = [
        getattr(module, f"{each}_step") for each in ("training", "validation", "test", "predict")
    ]
    refused = {
        "automatic_optimization = False": (
            is_fit and not module.automatic_optimization,
            "A process runs training_step once for each of its lanes, so no optimizer can step "
            "inside it. Write the loop with run.parts, or return one loss.",
        ),
        "dataloader_iter": (
            any(
                is_param_in_hook_signature(each, "dataloader_iter", explicit=True) for each in steps
            ),
            "A lane gets its part of one batch. Take `batch` in the step.",
        ),
        "a val_check_interval in time": (
            is_fit and trainer._val_check_time_interval is not None,
            "The processes would validate after different steps. Give a number of batches.",
        ),
    }
    for name, (is_set, why) in refused.items():
        if is_set:
            raise SamestepError(
                f"samestep.lightning can't keep its promise with {name}. {why} {sources.RANKS}"
            )
