"""Adds to each `checkpoint-N` what an exact resume needs, and stops there on a signal."""

import json
import re
from pathlib import Path
from typing import Any

from safetensors.torch import load_file, save_file
from transformers import TrainerCallback
from transformers.trainer import OPTIMIZER_NAME, TRAINER_STATE_NAME
from transformers.trainer_callback import ExportableState
from transformers.trainer_utils import PREFIX_CHECKPOINT_DIR, has_length

from samestep.errors import SamestepError
from samestep.front import Feed, Front

# Trainer's methods aren't typed, so to mypy a mixin's base is anything.
Base: Any = object
_TEXT, _TENSORS = "samestep.json", "samestep.safetensors"


def last_whole(folder: str) -> str | None:
    """Trainer writes its state last, so a checkpoint without one was cut short by a kill."""
    pattern = re.compile(rf"{PREFIX_CHECKPOINT_DIR}-(\d+)")
    steps = {int(m[1]): p for p in Path(folder).glob("*") if (m := pattern.fullmatch(p.name))}
    for step in sorted(steps, reverse=True):
        try:
            json.loads((steps[step] / TRAINER_STATE_NAME).read_bytes())
        except (OSError, ValueError):
            continue
        return str(steps[step])
    return None


class _Events(TrainerCallback):
    """It comes before the script's callbacks."""

    def __init__(self, trainer: "Resuming") -> None:
        self._trainer = trainer

    def on_train_begin(self, *_: Any, **__: Any) -> None:
        self._trainer._restore_loss()

    def on_epoch_begin(self, *_: Any, **__: Any) -> None:
        self._trainer._begin_epoch()

    def on_epoch_end(self, *_: Any, **__: Any) -> None:
        self._trainer._epoch_is_over = True


class Resuming(Base):
    _front: Front
    _feed: Feed
    _tr_loss: Any
    # What the checkpoint has, until training begins.
    _saved: Any = None

    def _listen(self) -> None:
        self.callback_handler.callbacks.insert(0, _Events(self))

    def _checkpoint_for(self, asked: Any) -> Any:
        if self._front.scratch:
            return last_whole(self.args.output_dir)
        return (last_whole(self.args.output_dir) or asked) if asked is True else asked

    def _resume(self, checkpoint: str | None) -> None:
        """After Trainer has loaded the weights, the optimizer and its own state."""
        front, feed, self._saved = self._front, self._feed, None
        self._in_stream = 0, 0
        batches = self.state.global_step * self.args.gradient_accumulation_steps
        if checkpoint and not Path(checkpoint, OPTIMIZER_NAME).exists():
            raise SamestepError(
                f"{checkpoint} has no optimizer state, as after save_only_model=True, so a resume "
                "can't be exact. To start anew from its weights, load it with from_pretrained."
            )
        if not checkpoint or not Path(checkpoint, _TEXT).exists():
            front.start_at(batches)
            return
        text, tensors = Path(checkpoint, _TEXT).read_text(), load_file(Path(checkpoint, _TENSORS))
        self.__dict__["_saved"] = saved = front.load_state_dict(text, tensors)
        if saved["accumulation"] != self.args.gradient_accumulation_steps:
            raise SamestepError(
                f"gradient_accumulation_steps was {saved['accumulation']} and is now "
                f"{self.args.gradient_accumulation_steps}, so the place in the data is lost. Set "
                "it back: here it needn't change with the number of processes."
            )
        # Trainer finds its place from the step, which holds only for the same batches.
        feed.restore(saved["feed"], in_mid_pass=True)
        if not has_length(feed):  # and it takes a stream for one long epoch
            self._in_stream = feed.trained

    def get_resumed_dataloader(self, dataloader: Feed, num_batches: int) -> Feed:
        dataloader.start = num_batches
        return dataloader

    def _restore_loss(self) -> None:
        # Sums of 32-bit losses are exact in 64 bits, and so is their mean over the processes.
        self._tr_loss = self._tr_loss.double()
        if self._saved:
            self._tr_loss += self._saved["loss since the log"]
            self._total_loss_scalar -= self._saved["loss since the log"]
            self._globalstep_last_logged = self._saved["logged at"]
        self._epoch = self.state.global_step // self._steps_in_epoch

    def _begin_epoch(self) -> None:
        self._feed.set_epoch(self._epoch + self._in_stream[0])
        self._epoch, self._epoch_is_over = self._epoch + 1, False

    def _run_epoch(self, **arguments: Any) -> None:
        if self.state.global_step >= self.state.max_steps:  # or a finished run would take a step
            self.control.should_training_stop = True
            return
        passes, batches = self._in_stream
        if batches:
            arguments["epoch"] += passes
            arguments |= {"epochs_trained": passes, "steps_trained_in_current_epoch": batches}
        super()._run_epoch(**arguments)

    def _evaluate(self, trial: Any, ignore_keys: Any, skip_scheduler: bool = False) -> Any:
        """`eval_on_start` has had its turn, and early stopping would count a second one."""
        if skip_scheduler and self._saved:
            return {}
        return super()._evaluate(trial, ignore_keys, skip_scheduler)

    def _load_rng_state(self, checkpoint: str | None) -> None:
        """The generators are seeded from the place in the run."""

    def _save_rng_state(self, output_dir: str) -> None:
        if self.args.should_save:
            own = {"logged at": self._globalstep_last_logged, "modules": self._modules_to_save}
            own["loss since the log"] = self._tr_loss.item()
            own["accumulation"] = self.args.gradient_accumulation_steps
            text, tensors = self._front.state_dict(feed=self._feed.saved(), **own)
            save_file(tensors, Path(output_dir, _TENSORS))
            Path(output_dir, _TEXT).write_text(text)

    def _load_callback_state(self) -> None:
        """Without its count of bad evaluations, early stopping would come later after a resume."""
        super()._load_callback_state()
        for callback in self.callback_handler.callbacks:
            saved = self.state.stateful_callbacks.get(type(callback).__name__)
            if isinstance(callback, ExportableState) and isinstance(saved, dict):
                vars(callback).update(saved.get("attributes", {}))

    def _save_checkpoint(self, model: Any, trial: Any) -> None:
        self.__dict__["_modules_to_save"] = self._front.module_states()
        super()._save_checkpoint(model, trial)
        self._saved_step = self.state.global_step
        self._front.barrier("a checkpoint")

    def _maybe_log_save_evaluate(
        self, tr_loss: Any, grad_norm: Any, model: Any, trial: Any, *others: Any, **options: Any
    ) -> None:
        self._saved_step = None
        super()._maybe_log_save_evaluate(tr_loss, grad_norm, model, trial, *others, **options)
        # An epoch's own evaluation is about to come, and a resume would leave it out.
        ends_epoch = self.state.global_step % self._steps_in_epoch == 0
        is_over = self.control.should_training_stop
        if self._front.signal and not is_over and (self._epoch_is_over or not ends_epoch):

            def save() -> None:
                if self._saved_step is None:
                    self._save_checkpoint(model, trial)
                    self.callback_handler.on_save(self.args, self.state, self.control)

            self._front.stop(save, self.state.global_step, "resume_from_checkpoint=True")
