"""Checkpoints that a hook of the script's writes, with `trainer.save_checkpoint`.

A resume can't go on from the middle of a hook, and to repeat the hook would do its work twice. So
such a file is written again at the next place from which a resume can go on. The weights must still
be those that the script has saved.
"""

from functools import partial
from typing import Any

from lightning.fabric.utilities.cloud_io import get_filesystem

from samestep.base.errors import SamestepError
from samestep.integrations.front import Front, checksums
from samestep.integrations.lightning.hooks import Hook
from samestep.integrations.lightning.sources import RANKS

# A resume does what follows the callbacks of these: see `resuming.go_on`.
_ENDS = "on_train_batch_end", "on_validation_end", "on_train_epoch_end"


def is_unfinished(trainer: Any, hook: Hook) -> bool:
    savers = {f"[Callback]{each.state_key}" for each in trainer.checkpoint_callbacks}
    return hook.name != "on_exception" and not (hook.name in _ENDS and hook.owner in savers)


def can_be_resumed(hook: Hook) -> bool:
    """Even if it stays unfinished, as it does if a callback saves and then uploads."""
    return hook.name in _ENDS and hook.owner.startswith("[Callback]")


def ends_as_unbroken(trainer: Any) -> bool:
    """Whether a resume from here does what this fit still will.

    It would train on after an early stop, and calls no hooks once the last epoch has ended.
    """
    epochs, owners = trainer.fit_loop.epoch_progress, (*trainer.callbacks, trainer.lightning_module)
    is_in_epoch = epochs.current.processed < epochs.current.started
    if trainer.should_stop or is_in_epoch or not is_used_up(trainer):
        return not trainer.should_stop
    return all(e.on_train_end.__module__.startswith("lightning.") for e in owners)


def is_used_up(trainer: Any) -> bool:
    epochs = trainer.fit_loop.epoch_progress.current.processed
    return bool(0 <= trainer.max_steps <= trainer.global_step or 0 <= trainer.max_epochs <= epochs)


class Unfinished:
    def __init__(self) -> None:
        # By path: the storage options, and how the file and the weights were after the save.
        self._files: dict[Any, tuple[Any, Any]] = {}

    def note(self, trainer: Any, path: Any, storage_options: Any) -> None:
        self._files[path] = storage_options, trainer.is_global_zero and _signs(trainer, path)

    def finish(self, front: Front, trainer: Any) -> None:
        """Every process calls this. The script may have moved or edited a file since."""
        files, self._files = self._files, {}
        for path, (options, signs) in files.items():
            if front.from_main("a hook's checkpoint", partial(_is_as_saved, trainer, path, signs)):
                trainer.save_checkpoint(path, storage_options=options)


def _is_as_saved(trainer: Any, path: Any, signs: Any) -> bool:
    return bool(signs == _signs(trainer, path))


def _signs(trainer: Any, path: Any) -> tuple[Any, checksums.Checksums]:
    """Of the trained weights alone, since a hook may still have to update a teacher from them."""
    groups = [group for each in trainer.optimizers for group in each.param_groups]
    trained = [each for group in groups for each in group["params"] if each.requires_grad]
    store = get_filesystem(path)
    return store.exists(str(path)) and store.ukey(str(path)), checksums.of(trained)


def refuse_unfinished(path: Any, hook: str, fix: str) -> None:
    raise SamestepError(
        f"{path} was written in the middle of {hook}, from where a resume can't go on exactly. "
        "samestep writes such a file again before the next step, but by then the file was moved, "
        "the weights had changed or the run had ended. Use another checkpoint, and save with "
        f"ModelCheckpoint. {fix} {RANKS}"
    )
