"""What a `ModelCheckpoint` forgets in a resume, after which it would keep other checkpoints."""

from typing import Any

from lightning.pytorch.callbacks import ModelCheckpoint

from samestep.integrations.front import restarts
from samestep.integrations.lightning.hooks import Hook

_SAVED_AT, _IS_DEFERRED = "_last_global_step_saved", "_defer_save_until_validation"


def _by_key(trainer: Any) -> dict[str, ModelCheckpoint]:
    return {e.state_key: e for e in trainer.checkpoint_callbacks if isinstance(e, ModelCheckpoint)}


def without_a_folder(trainer: Any) -> set[str]:
    """Before their `setup`, which gives each start the logger's next folder."""
    return {key for key, saver in _by_key(trainer).items() if saver.dirpath is None}


def keep_scores(trainer: Any, checkpoint: dict[str, Any], unplaced: set[str]) -> set[str]:
    """In another folder a saver would drop its scores, and take its next checkpoint for the best.

    A restart goes on in the folder that it had. Any other resume may be one of several from that
    checkpoint, so it stays in its own. It gives the earlier folder's files, which have to stay.
    """
    inherited = set[str]()
    for key, saver in _by_key(trainer).items():
        state = checkpoint.get("callbacks", {}).get(key)
        if not state or state["dirpath"] == saver.dirpath:
            continue
        if restarts.newest[0] is not None:
            saver.dirpath = state["dirpath"]
        elif key in unplaced:
            state |= {"dirpath": saver.dirpath, "last_model_path": saver.last_model_path}
            inherited |= {*state["best_k_models"], state["best_model_path"]}
    return inherited


def schedules(trainer: Any, hook: Hook | None) -> dict[str, dict[str, Any]]:
    """Whether each has saved this step, and whether it waits for a validation to save."""
    found = {}
    for key, saver in _by_key(trainer).items():
        found[key] = own = {name: getattr(saver, name) for name in (_SAVED_AT, _IS_DEFERRED)}
        if hook and hook.owner == f"[Callback]{key}":  # it notes this save only afterwards
            own[_SAVED_AT] = trainer.global_step
            own[_IS_DEFERRED] &= hook.name != "on_validation_end"
    return found


def restore_schedules(trainer: Any, saved: dict[str, dict[str, Any]]) -> None:
    for key, saver in _by_key(trainer).items():
        for name in (_SAVED_AT, _IS_DEFERRED) if key in saved else ():
            setattr(saver, name, saved[key][name])
