"""Adds to each `checkpoint-N` what an exact resume needs, and stops there on a signal."""

from collections.abc import Callable
from contextlib import AbstractContextManager
from functools import partial
from pathlib import Path
from typing import Any

import torch
from accelerate.optimizer import AcceleratedOptimizer
from safetensors.torch import load_file, save_file
from transformers import PreTrainedTokenizerBase, Trainer, TrainerCallback, TrainingArguments
from transformers.trainer import OPTIMIZER_NAME
from transformers.trainer_callback import EarlyStoppingCallback, ExportableState
from transformers.trainer_utils import has_length

from samestep.base import compat, limits, patches
from samestep.base.digests import entries_of
from samestep.base.errors import PeerError, SamestepError
from samestep.integrations.front import Feed, Framework, Front, Script, by_class, checksums
from samestep.integrations.hf import weights
from samestep.integrations.hf.saving import AFTER_SAVE, TENSORS, TEXT, Saving

_UNCHECKED = f"To take the checkpoint as it is, move {TEXT} and {TENSORS} out of it."
FRAMEWORK = Framework(
    packages=frozenset({"transformers", "accelerate"}),
    closed=(TrainingArguments, AcceleratedOptimizer, PreTrainedTokenizerBase),
    shared=(Trainer, TrainerCallback),
    added=frozenset({"_kept", "_saved", "_counts", "_written", "_recognizer", "_saves_for_a_stop"}),
    owner="trainer",
    loop="training",
    above="before trainer.train()",
    for_an_iterator="Keep a list and an index in its place, or go by state.global_step.",
)
# What Trainer holds for the script, besides the callbacks.
_GIVEN = "compute_loss_func", "compute_metrics", "preprocess_logits_for_metrics", "data_collator"


class _Events(TrainerCallback):
    """It comes before the script's callbacks."""

    def __init__(self, trainer: "Resuming") -> None:
        self._trainer = trainer

    def on_epoch_begin(self, *_: Any, **__: Any) -> None:
        self._trainer._begin_epoch()

    def on_epoch_end(self, *_: Any, **__: Any) -> None:
        self._trainer._epoch_is_over = True


class Resuming(Saving):
    _front: Front
    _feed: Feed
    _script: Script
    _tr_loss: Any
    control: Any
    # What the checkpoint has, until training begins.
    _saved: Any = None
    # The gradient's norm and the learning rate, for the row of the log at an epoch's end.
    _last_step: tuple[Any, Any] = None, None
    _epoch_is_over = True
    _stored: weights.KeptTensors
    _recognizer: Any

    def _listen(self) -> None:
        handler = self.callback_handler
        handler.callbacks.insert(0, _Events(self))
        handler.on_train_begin = partial(self._begin_training, handler.on_train_begin)
        handler.on_save = partial(self._after_save, handler.on_save)

    def _read_own(self, checkpoint: str | None) -> Any:
        if not (checkpoint and (path := Path(checkpoint, TEXT)).exists()):
            return None
        with path.open("rb") as file:
            text = limits.read(file, path, limits.STATE_BYTES)
        saved = self._front.decode(text, load_file(path.with_name(TENSORS)))
        if (later := path.with_name(AFTER_SAVE)).exists():
            tensors = load_file(later)
            saved |= self._front.decode(tensors.pop(TEXT).numpy().tobytes(), tensors)
        return saved

    def _converting(self, checkpoint: str) -> AbstractContextManager[None]:
        plain = self.accelerator.unwrap_model(self.model, keep_torch_compile=False)
        return weights.converting(self.model, plain, checkpoint)

    def _load_from_checkpoint(self, checkpoint: str, *others: Any, **options: Any) -> None:
        self._stored = weights.KeptTensors(self.model)
        if saved := self._read_own(checkpoint):
            self._front.load_buffers(self.model, saved["modules"].get("model", {}))
        with self._converting(checkpoint):
            super()._load_from_checkpoint(checkpoint, *others, **options)

    def _load_best_model(self) -> None:
        with self._converting(checkpoint := self.state.best_model_checkpoint):
            super()._load_best_model()
        if (saved := self._read_own(checkpoint)) and "checksums" in saved:
            expected = saved["checksums"]["weights"] | saved["checksums"]["weights as written"]
            self._finish_weights(checkpoint, saved, expected)
        self._front.barrier("the best model")  # before the main process deletes checkpoints

    def _finish_weights(self, checkpoint: str, saved: Any, expected: checksums.Checksums) -> bool:
        """After Trainer's load. It gives whether the weights still have their dtypes and shapes."""
        if saved["beside adapters"]:
            self.model.load_state_dict(saved["beside adapters"], strict=False)
        entries = entries_of(self.model).items()
        now = checksums.of({k: v for k, v in entries if compat.plain_name(k) in expected})
        weights.refuse_other_forms(expected.keys() - now.keys(), self.model, checkpoint)
        # A script may have removed a part of the model since.
        present = {name: each for name, each in expected.items() if name in now}
        self._refuse(checksums.differing(present, now), checkpoint)
        self._front.mention_recast(recast := checksums.recast(expected, now))
        return not recast

    def _refuse(self, names: list[str], checkpoint: str) -> None:
        everyone = (name for theirs in self._front.run.gather(names) for name in theirs)
        checksums.refuse(list(dict.fromkeys(everyone)), checkpoint, _UNCHECKED)

    def _optimizer_checksums(self) -> checksums.Checksums:
        """Under sharding each process has some of the state."""
        parts = self._front.gather(checksums.of_optimizers([self._plain_optimizer]))
        return {name: each for part in parts for name, each in part.items()}

    def _init_training_state(
        self, max_steps: int, steps_in_epoch: int, epochs: int, checkpoint: str | None, trial: Any
    ) -> tuple[int, int]:
        """After an epoch's last step Trainer would go on with the next, and leave out its end."""
        self.__dict__["_saved"] = saved = self._read_own(checkpoint)
        self._steps_in_epoch = steps_in_epoch
        given = max_steps, steps_in_epoch, epochs, checkpoint, trial
        self._epoch, batches = super()._init_training_state(*given)
        if saved and "epoch" in saved and has_length(self._feed):
            # Trainer divides the step by an epoch's length, but an epoch may have ended early.
            self._epoch, batches = saved["feed"]["trained"]
            is_over = saved["epoch"] == "ended" or saved.get("epoch is stopped")
            if is_over or batches >= len(self._feed):
                self._epoch, batches = self._epoch + 1, 0
        is_open = saved and saved.get("epoch") == "open"
        self._owes_epoch_end = bool(is_open and self._epoch and not batches)
        self._epoch -= self._owes_epoch_end
        # Trainer begins an epoch even if it has no step left, as it always does with a stream.
        self._has_stopped_early = bool(saved) and self._is_out_of_patience()
        is_over = self.state.global_step >= max_steps or self._has_stopped_early
        is_idle = is_over and self._epoch < epochs
        self._is_in_epoch = bool(batches) or self._owes_epoch_end or is_idle
        return self._epoch, batches

    def _is_out_of_patience(self) -> bool:
        """Trainer would train on until the next evaluation, or further if that is a good one."""
        return any(
            each.early_stopping_patience_counter >= max(1, each.early_stopping_patience)
            for each in self.callback_handler.callbacks
            if isinstance(each, EarlyStoppingCallback)
        )

    def _load_optimizer_and_scheduler(self, checkpoint: str | None) -> None:
        saved = self._saved
        if checkpoint and not Path(checkpoint, OPTIMIZER_NAME).exists():
            raise SamestepError(
                f"{checkpoint} has no optimizer state, as after save_only_model=True, so a resume "
                "can't be exact. To start anew from its weights, load it with from_pretrained."
            )
        expected = saved and saved.get("checksums")
        if not (
            checkpoint and expected and self._finish_weights(checkpoint, saved, expected["weights"])
        ):
            super()._load_optimizer_and_scheduler(checkpoint)
            return
        with checksums.keeping_dtypes([self._plain_optimizer]):
            super()._load_optimizer_and_scheduler(checkpoint)
        now = self._optimizer_checksums()
        self._refuse(checksums.differing(expected["optimizer"], now), checkpoint)

    def _resume(self, checkpoint: str | None) -> None:
        """After Trainer has loaded the weights, the optimizer and its own state."""
        front, feed, saved = self._front, self._feed, self._saved
        self._in_stream = 0, 0
        self.__dict__["_recognizer"] = feed.recognizer(saved.get("data") if saved else None)
        if not checkpoint:
            self._stored = weights.KeptTensors(self.model)
        if not saved:
            front.start_at(self.state.global_step * self.args.gradient_accumulation_steps)
            return
        front.load_state_dict(saved)
        if saved["accumulation"] != self.args.gradient_accumulation_steps:
            raise SamestepError(
                f"gradient_accumulation_steps was {saved['accumulation']} and is now "
                f"{self.args.gradient_accumulation_steps}, so the place in the data is lost. Set "
                "it back: here it needn't change with the number of processes."
            )
        if lost := saved.get("lost in on_save"):
            raise SamestepError(
                f"{checkpoint} lacks something that on_save changed. {lost} To resume without "
                f"those changes, move {AFTER_SAVE} out of it."
            )
        if saved.get("lacks a gradient"):
            raise SamestepError(
                f"{checkpoint} was saved when an epoch had ended between two updates, and lacks "
                "the gradient so far. Resume from a checkpoint of save_strategy='steps'. From "
                "transformers 5.27 on, an epoch whose data runs out ends with an update."
            )
        # Trainer finds its place from the step, which holds only for the same batches.
        feed.restore(saved["feed"], in_mid_pass=True)
        if self._recognizer.has_changed:
            front.trace.refuse_other_data()
        if not has_length(feed):  # and it takes a stream for one long epoch
            self._in_stream = feed.trained
            if saved.get("epoch") == "ended":
                self._in_stream, self._is_in_epoch = (feed.trained[0] + 1, 0), False

    def get_resumed_dataloader(self, dataloader: Feed, num_batches: int) -> Feed:
        dataloader.start = num_batches
        return dataloader

    def _begin_training(self, plain: Callable[..., Any], *arguments: Any) -> Any:
        callbacks = [e for e in self.callback_handler.callbacks if not isinstance(e, _Events)]
        given = {name: getattr(self, name) for name in _GIVEN}
        held = {"trainer": self, **given, **by_class(callbacks)}
        roots = {"what Trainer holds": held, "Trainer's attributes": self._kept.values}
        saves = self.args.save_strategy != "no" and not self.args.save_only_model
        self._restore_loss()
        self._script.begin(self._front, roots, [self._feed], bool(self._saved), saves)
        control = plain(*arguments)
        self._script.started()
        if not self._is_in_epoch:
            self._restore_script()
        return control

    def _restore_script(self) -> None:
        """After on_train_begin, and in mid-epoch after on_epoch_begin: a resume repeats those."""
        if self._saved and "modules" in self._saved:
            self._front.load_module_states(self._saved.pop("modules"))
            self._script.restore(self._saved.pop("script", None))

    def _restore_loss(self) -> None:
        # Sums of 32-bit losses are exact in 64 bits, and so is their mean over the processes.
        self._tr_loss = self._tr_loss.double()
        if self._saved:
            self._tr_loss += self._saved["loss since the log"]
            self._total_loss_scalar -= self._saved["loss since the log"]
            self._globalstep_last_logged = self._saved["logged at"]

    def _begin_epoch(self) -> None:
        self._feed.set_epoch(self._epoch + self._in_stream[0])
        self._epoch, self._epoch_is_over = self._epoch + 1, False

    def _run_epoch(self, **arguments: Any) -> None:
        is_first = self._saved and "modules" in self._saved
        self._restore_script()
        if is_finished := self.state.global_step >= self.state.max_steps or self._has_stopped_early:
            self.control.should_training_stop = True
        if (
            is_first
            and self._saved.get("epoch") == "open"
            and (self._owes_epoch_end or is_finished)
        ):
            self._end_epoch(**arguments)
            return
        if is_finished:  # or it would take a step
            return
        passes, batches = self._in_stream
        if passes or batches:
            arguments["epoch"] += passes
            arguments |= {"epochs_trained": passes, "steps_trained_in_current_epoch": batches}
        with patches.SKIP_BATCHES.apply(self.get_resumed_dataloader):
            super()._run_epoch(**arguments)

    def _end_epoch(
        self,
        model: Any,
        trial: Any,
        epoch: int,
        ignore_keys_for_eval: Any,
        start_time: float,
        **_: Any,
    ) -> None:
        """What Trainer still had to do when it saved, after the epoch's last step."""
        self.control = self.callback_handler.on_epoch_end(self.args, self.state, self.control)
        grad_norm, rate = self._saved["last step"]
        others = model, trial, epoch, ignore_keys_for_eval, start_time
        self._maybe_log_save_evaluate(self._tr_loss, grad_norm, *others, learning_rate=rate)

    def _evaluate(self, trial: Any, ignore_keys: Any, skip_scheduler: bool = False) -> Any:
        """`eval_on_start` has had its turn, and early stopping would count a second one."""
        if skip_scheduler and self._saved:
            return {}
        return super()._evaluate(trial, ignore_keys, skip_scheduler)

    def _load_rng_state(self, checkpoint: str | None) -> None:
        """The generators are seeded from the place in the run."""

    def _save_rng_state(self, output_dir: str) -> None:
        """See `_load_rng_state`."""

    def _own_files(self) -> Callable[[Path], None]:
        """Every process calls this before Trainer saves. It gives what writes them afterwards."""
        rest, keeps_optimizer = self._stored.beside_adapters(), not self.args.save_only_model
        live = checksums.of(self._stored.in_files() | rest)
        optimizer = self._optimizer_checksums() if keeps_optimizer else {}
        is_stopping = self.control.should_training_stop
        own = {
            "logged at": self._globalstep_last_logged,
            **(self._script_state() if keeps_optimizer else {"modules": {}, "script": None}),
            "epoch": "open" if not self._epoch_is_over else "cut" if is_stopping else "ended",
            "epoch is stopped": self.control.should_epoch_stop,
            "lacks a gradient": not self.accelerator.sync_gradients,
            "last step": self._last_step,
            "loss since the log": self._tr_loss.item(),
            "accumulation": self.args.gradient_accumulation_steps,
            "feed": self._feed.saved(),
            "data": self._recognizer.saved(is_end=is_stopping),
            "beside adapters": rest,
        }
        self.__dict__["_written"] = written = checksums.Checksums()

        def write(folder: Path) -> None:
            others = {name: each for name, each in written.items() if live.get(name) != each}
            sums = {"weights": live, "weights as written": others, "optimizer": optimizer}
            text, tensors = self._front.state_dict(**own, checksums=sums)
            save_file(tensors, folder / TENSORS)
            (folder / TEXT).write_text(text)

        return write

    def _script_state(self) -> dict[str, Any]:
        modules, saved = self._front.module_states("model", "trainer"), self._script.saved()
        if saved and self.args.save_on_each_node:
            saved["variables"] = self._front.run.broadcast(saved["variables"])
        return {"modules": modules, "script": saved}

    def _after_save(self, plain: Callable[..., Any], *arguments: Any, **options: Any) -> Any:
        """`on_save` needs the checkpoint in its place, so what it changes is added afterwards."""
        hooks = {type(each).on_save for each in self.callback_handler.callbacks}
        if self.args.save_only_model or all(
            e.__module__.startswith("transformers.") for e in hooks
        ):
            return plain(*arguments, **options)

        def encoded() -> dict[str, torch.Tensor]:
            try:
                state = self._script_state()
            except PeerError:
                raise
            except SamestepError as error:  # the checkpoint is written, and the run may be over
                state = {"lost in on_save": str(error)}
            text, tensors = self._front.state_dict(**state)
            return tensors | {TEXT: torch.frombuffer(bytearray(text.encode()), dtype=torch.uint8)}

        before = checksums.of(encoded())
        control = plain(*arguments, **options)
        if checksums.of(after := encoded()) != before:
            self._add_file(AFTER_SAVE, partial(save_file, after))
        self._front.barrier("on_save")
        return control

    def _save(self, output_dir: str | None = None, state_dict: Any = None) -> None:
        """A subclass may save other weights than it trains, such as their average."""
        if self.is_in_train and self.args.load_best_model_at_end and "_written" in self.__dict__:
            self._written.update(checksums.of(self._stored.in_files(state_dict)))
        super()._save(output_dir, state_dict)

    def _load_callback_state(self) -> None:
        """Without its count of bad evaluations, early stopping would come later after a resume."""
        super()._load_callback_state()
        for callback in self.callback_handler.callbacks:
            saved = self.state.stateful_callbacks.get(type(callback).__name__)
            if isinstance(callback, ExportableState) and isinstance(saved, dict):
                vars(callback).update(saved.get("attributes", {}))

    def _save_checkpoint(self, model: Any, trial: Any) -> None:
        super()._save_checkpoint(model, trial)
        self._saved_step = self.state.global_step

    def _maybe_log_save_evaluate(
        self, tr_loss: Any, grad_norm: Any, model: Any, trial: Any, *others: Any, **options: Any
    ) -> None:
        self._saved_step, self._last_step = None, (grad_norm, options.get("learning_rate"))
        self._script.after_step()
        super()._maybe_log_save_evaluate(tr_loss, grad_norm, model, trial, *others, **options)
        # An epoch's own evaluation is about to come, and a resume would leave it out.
        ends_epoch = self.state.global_step % self._steps_in_epoch == 0
        is_used_up = self._epoch_is_over and self.state.global_step >= self.state.max_steps
        # After the last step it saves too: the script's own save_model won't be reached.
        can_resume = is_used_up or not self.control.should_training_stop

        def save() -> None:
            if self._saved_step is None:
                self._save_for_a_stop(model, trial)
                self.callback_handler.on_save(self.args, self.state, self.control)

        if self._front.has_lost and is_used_up:
            save()  # the restart follows when training has ended
        elif self._front.signal and can_resume and (self._epoch_is_over or not ends_epoch):
            is_last = self._epoch_is_over or self.control.should_epoch_stop
            step, how = self.state.global_step, "resume_from_checkpoint=True"
            self._front.stop(save, step, how, in_mid_epoch=not is_last)
