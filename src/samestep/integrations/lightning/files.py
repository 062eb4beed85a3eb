"""Where Lightning's checkpoints go, and how they get there without harm to an earlier one."""

import io
import os
import re
from collections.abc import Callable
from functools import cache
from itertools import count
from pathlib import Path
from typing import Any

import torch
from lightning.fabric.utilities.cloud_io import get_filesystem
from lightning.pytorch.callbacks import ModelCheckpoint
from lightning.pytorch.plugins.io import TorchCheckpointIO

from samestep.base import patches
from samestep.base.errors import SamestepError
from samestep.checkpoint import files, stores
from samestep.integrations.front import Front
from samestep.integrations.front.folders import Folders


def is_remote(path: Any) -> bool:
    return stores.is_url(path) and not str(path).lower().startswith("file:")


def file_system_of(url: Any) -> Any:
    if "://" not in str(url):
        raise SamestepError(f"{url} is a URL that has been through pathlib. Pass it as text.")
    return get_filesystem(url)


class CheckpointFiles(TorchCheckpointIO):
    """Lightning's own writes in TMPDIR, and may then copy over the target, or through a link."""

    def __init__(self, folders: Callable[[], Folders | None]) -> None:
        self._folders = folders

    def save_checkpoint(self, checkpoint: Any, path: Any, storage_options: Any = None) -> None:
        folders = self._folders() or Folders()
        if is_remote(path) and (lease := folders.lease_for(str(path))) and not storage_options:
            torch.save(checkpoint, data := io.BytesIO())
            lease.put(str(path), data.getvalue())
        elif storage_options is not None or (is_remote(path) and file_system_of(path)):
            super().save_checkpoint(checkpoint, path, storage_options)
        else:
            _save_beside(checkpoint, stores.place(path), folders)

    def remove_checkpoint(self, path: Any) -> None:
        if folders := self._folders():
            folders.require_held()
        if not is_remote(path):
            super().remove_checkpoint(path)
        elif (store := file_system_of(path)).exists(path):
            store.rm_file(path)  # `rm` would take the name for a pattern


def _save_beside(checkpoint: Any, path: Path, folders: Folders) -> None:
    files.make(path.parent)
    unfinished = path.with_name(f".{os.getpid()}.unfinished")
    try:
        with unfinished.open("wb") as file:
            torch.save(checkpoint, file)
        files.sync(unfinished)
        folders.require_held()
        unfinished.replace(path)
    finally:
        unfinished.unlink(missing_ok=True)
    files.sync(path.parent)


def claim(front: Front, folder: Any) -> None:
    """Every process calls this."""
    front.claim(str(folder), file_system_of(folder) if is_remote(folder) else None)
    if front.rank == 0 and not is_remote(folder):
        for left_by_a_kill in stores.place(folder).glob(".*.unfinished"):
            left_by_a_kill.unlink()


def folders_in_use(trainer: Any) -> list[Any]:
    savers = (each for each in trainer.checkpoint_callbacks if isinstance(each, ModelCheckpoint))
    return [each.dirpath for each in savers if each.save_top_k or each.save_last]


def folders_of_the_trace(trainer: Any) -> tuple[Path | None, Path | None]:
    """This fit's, and that of the checkpoint which it resumes. A URL has none."""

    def beside(checkpoints: Any) -> Path | None:
        if not checkpoints or is_remote(checkpoints):
            return None
        folder = stores.place(checkpoints)
        return folder.parent if folder.name == "checkpoints" else folder

    resumed = trainer.ckpt_path and os.path.dirname(trainer.ckpt_path)
    own = next(iter(folders_in_use(trainer)), None)
    return beside(own), beside("." if resumed == "" else resumed)


def folder_for_a_stop(trainer: Any) -> str:
    return str(getattr(trainer.checkpoint_callback, "dirpath", None) or trainer.default_root_dir)


def path_for_a_stop(trainer: Any) -> str:
    """This run's `last.ckpt`. As in Lightning, one that another run has left gives way to a -v1."""
    saver, folder = trainer.checkpoint_callback, folder_for_a_stop(trainer)
    names = saver if isinstance(saver, ModelCheckpoint) else ModelCheckpoint
    stem, suffix = os.path.join(folder, names.CHECKPOINT_NAME_LAST), names.FILE_EXTENSION
    if "{" in names.CHECKPOINT_NAME_LAST:
        stem = os.path.join(folder, ModelCheckpoint.CHECKPOINT_NAME_LAST)
    store, resumed = get_filesystem(folder), str(trainer.ckpt_path or "")
    if resumed and not is_remote(resumed):  # the file itself may be a link
        resumed = str(Path(resumed).parent.resolve() / Path(resumed).name)
    for own in (resumed, getattr(saver, "last_model_path", "")):
        if re.fullmatch(rf"{re.escape(stem)}(-v\d+)?{re.escape(suffix)}", own):
            return str(own)
    if not getattr(saver, "_enable_version_counter", False):
        return f"{stem}{suffix}"
    versions = (f"{stem}{f'-v{n}' * bool(n)}{suffix}" for n in count())
    return next(each for each in versions if not store.exists(each))


@cache
def find_last_in_stores() -> None:
    plain = patches.FIND_LAST.original()

    def find(saver: Any, trainer: Any) -> Any:
        folder = saver._ModelCheckpoint__resolve_ckpt_dir(trainer)
        if getattr(trainer.strategy, "strategy_name", "") != "samestep" or not is_remote(folder):
            return plain(saver, trainer)
        store = file_system_of(folder)
        store.invalidate_cache()
        listed = store.ls(folder, detail=False) if store.exists(folder) else []
        last = rf"{re.escape(saver.CHECKPOINT_NAME_LAST)}(-v\d+)?{re.escape(saver.FILE_EXTENSION)}"
        names = (each.rpartition("/")[2] for each in listed)
        return {os.path.join(folder, name) for name in names if re.fullmatch(last, name)}

    patches.FIND_LAST.apply(find)
