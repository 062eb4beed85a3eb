"""Trainer's checkpoints: each appears whole or not at all, and a resume takes no other."""

import os
import re
import secrets
import shutil
import zipfile
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import Any

from safetensors import SafetensorError, safe_open
from transformers.trainer import OPTIMIZER_NAME, SCHEDULER_NAME, TRAINER_STATE_NAME
from transformers.trainer_utils import PREFIX_CHECKPOINT_DIR, rotate_checkpoints

from samestep.base import limits
from samestep.base.errors import SamestepError, notice
from samestep.checkpoint import files
from samestep.integrations.front import Front, restarts

# Trainer's methods aren't typed, so to mypy a mixin's base is anything.
Base: Any = object
TEXT, TENSORS = "samestep.json", "samestep.safetensors"
AFTER_SAVE = "samestep.after_save.safetensors"
# In one that only a stop has called for. An undisturbed run wouldn't have it, so it is never the
# best, and takes no other's place under `save_total_limit`.
_EXTRA = "samestep.for_a_stop"
_NAME = re.compile(rf"{PREFIX_CHECKPOINT_DIR}-(\d+)")
_WEIGHTS = re.compile(r"(?!samestep\.|training_args\.).*\.(safetensors|bin)")
# With a leading underscore, push_to_hub leaves these out.
_UNFINISHED, _REPLACED, _SET_ASIDE = "_unfinished", "replaced", "_set-aside"


def _damage(checkpoint: Path) -> str | None:
    """The stock trainer writes in place, and its state last. A kill may also cut a deletion."""
    name = TRAINER_STATE_NAME
    try:
        if not isinstance(limits.read_json(checkpoint / name, limits.STATE_BYTES), dict):
            return f"{name} isn't a trainer's state"
        if (checkpoint / TEXT).exists() or (checkpoint / TENSORS).exists():
            limits.read_json(checkpoint / (name := TEXT), limits.STATE_BYTES)
            (checkpoint / (name := TENSORS)).stat()
        for path in checkpoint.glob("*.safetensors"):
            name = path.name
            with safe_open(path, "numpy"):
                pass
        if not any(_WEIGHTS.fullmatch(each.name) for each in checkpoint.rglob("*")):
            return "it has no weights"
        pair = OPTIMIZER_NAME, SCHEDULER_NAME  # save_only_model leaves both out
        for name in pair if any((checkpoint / each).exists() for each in pair) else ():
            if not zipfile.is_zipfile(checkpoint / name):
                return f"{name} is missing or cut short"
    except limits.LimitError as error:
        return str(error)
    except FileNotFoundError:
        return f"it has no {name}"
    except (ValueError, SafetensorError):
        return f"{name} is cut short or damaged"
    except OSError as error:
        raise SamestepError(f"Can't read {checkpoint / name}: {error.strerror}.") from None
    return None


def _listed(run: Path) -> list[Path]:
    """Newest first."""
    steps = {int(m[1]): p for p in run.glob("*") if (m := _NAME.fullmatch(p.name)) and p.is_dir()}
    return [steps[step] for step in sorted(steps, reverse=True)]


def _is_regular(checkpoint: Path) -> bool:
    return checkpoint.exists() and not (checkpoint / _EXTRA).exists()


def _set_aside(checkpoint: Path) -> None:
    """There it counts neither for `save_total_limit` nor for `get_last_checkpoint`."""
    target = checkpoint.parent / _SET_ASIDE / f"{checkpoint.name}-{secrets.token_hex(3)}"
    target.parent.mkdir(exist_ok=True)
    checkpoint.rename(target)
    notice(f"moved {checkpoint.name} to {target}.")


def _clear_unfinished(run: Path) -> None:
    """A kill between the two renames of `_publish` has left the older checkpoint here."""
    for old in _listed(run / _UNFINISHED / _REPLACED):
        if not (run / old.name).exists():
            old.rename(run / old.name)
    shutil.rmtree(run / _UNFINISHED, ignore_errors=True)


def _remove_extras(run: Path, newest: Path) -> None:
    """By way of a rename, since one that a kill left without its mark would pass for regular."""
    for each in _listed(run):
        if each != newest and not _is_regular(each):
            (run / _UNFINISHED).mkdir(exist_ok=True)
            each.rename(run / _UNFINISHED / each.name)
    _clear_unfinished(run)


def _publish(staged: Path, target: Path) -> None:
    def copy_if_new(source: str, copy: str) -> None:
        if not os.path.lexists(copy) and Path(copy).name not in (AFTER_SAVE, _EXTRA):
            shutil.copy2(source, copy)

    if target.exists():  # it may hold files that the script has just put there
        shutil.copytree(target, staged, copy_function=copy_if_new, dirs_exist_ok=True)
        os.utime(staged)  # Trainer prunes by age
    for path in (*staged.rglob("*"), staged):
        if not path.is_symlink():
            files.sync(path)
    if target.exists():
        (staged.parent / _REPLACED).mkdir(exist_ok=True)
        target.rename(staged.parent / _REPLACED / target.name)
    staged.rename(target)
    files.sync(target.parent)
    _clear_unfinished(target.parent)


class Saving(Base):
    _front: Front
    # The run's damaged checkpoints that the resume has passed over.
    _passed_over: tuple[Path, ...] = ()
    _last_saved = ""
    _saves_for_a_stop = False

    def _claim(self, trial: Any) -> Path:
        """Every process calls this."""
        self._front.claim(run := self._get_output_dir(trial))
        return Path(run)

    def _checkpoint_for(self, asked: Any, trial: Any) -> str | None:
        """Every process calls this when training begins."""
        run, is_checked = Path(self._get_output_dir(trial)), bool(self._front.scratch)
        # A run that makes no checkpoints may share its folder, until a stop has to make one.
        if is_saving := self.args.save_strategy != "no":
            self._claim(trial)
        if trial is None:  # a search may draw other hyper-parameters in each start
            asked = self._front.checkpoint_of_a_restart(str(run), asked, os.path.isdir) or asked

        def choose() -> str | None:
            if is_saving:
                _clear_unfinished(run)
            if is_checked:  # `samestep check` decides whether the script resumes
                return self._newest_whole(True, run) if _listed(run) else None
            return self._newest_whole(asked, run) if asked else None

        self._passed_over = ()
        chosen: str | None = self._front.from_main("the checkpoint to resume from", choose)
        folders = run if is_saving else None, Path(chosen).parent if chosen else None
        self._front.trace.place(*folders, lambda: self.state.global_step)
        return chosen

    def _newest_whole(self, asked: Any, run: Path) -> str:
        if asked is True:
            candidates = _listed(run)
        elif not (named := Path(asked)).is_dir():
            raise SamestepError(
                f"resume_from_checkpoint={str(asked)!r} isn't a local folder. Name a checkpoint-N, "
                "or pass True for the newest in output_dir."
            )
        else:
            beside = _listed(named.parent)
            candidates = beside[beside.index(named) :] if named in beside else [named]
        damaged, chosen = {}, None
        for path in candidates:
            if not (problem := _damage(path)):
                chosen = path
                break
            damaged[path] = f"{path}: {problem}"
        own = (each for each in damaged if each.parent.resolve() == run.resolve())
        self._passed_over = tuple(each for each in own if _NAME.fullmatch(each.name))
        if chosen:
            for line in damaged.values():
                notice(f"passing over the damaged checkpoint {line}.")
            return str(chosen)
        for path in self._passed_over:
            _set_aside(path)
        found = "".join(f"\n  {line}" for line in list(damaged.values())[:10])
        raise SamestepError(
            f"There is no whole checkpoint in {run if asked is True else asked}.{found}\nTo train "
            "from the start, call train() without resume_from_checkpoint. A script that asks "
            "get_last_checkpoint only has to be run again."
        )

    def _save_for_a_stop(self, model: Any, trial: Any) -> None:
        """By a flag, since a subclass's `_save_checkpoint` takes no other argument."""
        self.__dict__["_saves_for_a_stop"] = True
        try:
            self._save_checkpoint(model, trial)
        finally:
            del self.__dict__["_saves_for_a_stop"]

    def _save_checkpoint(self, model: Any, trial: Any) -> None:
        """Trainer writes to another folder. What it does after its files is done after the move."""
        front, state, args, run = self._front, self.state, self.args, self._claim(trial)
        staged = run / _UNFINISHED / f"{PREFIX_CHECKPOINT_DIR}-{state.global_step}"
        target, pushes = run / staged.name, list[str]()
        self._last_saved, best_before = str(target), state.best_model_checkpoint
        is_extra = self._saves_for_a_stop and not _is_regular(target)
        if args.should_save:
            _clear_unfinished(run)
        savers = [rank for rank, saves in enumerate(front.gather(args.should_save)) if saves]
        write_own = self._own_files()
        redirected = {
            "_get_output_dir": lambda *_, **__: str(staged.parent),
            "_push_from_checkpoint": pushes.append,
        }
        self.__dict__.update(redirected)
        try:
            super()._save_checkpoint(model, trial)
        finally:
            for name in redirected:
                del self.__dict__[name]
        best = run / f"{PREFIX_CHECKPOINT_DIR}-{state.best_global_step}"
        if self._saves_for_a_stop:
            state.best_model_checkpoint = best_before
        elif args.save_strategy != "no" and (best == target or _is_regular(best)):
            state.best_model_checkpoint = os.path.join(self._get_output_dir(trial), best.name)
        if args.should_save:
            staged.mkdir(parents=True, exist_ok=True)
            write_own(staged)
            if is_extra:
                (staged / _EXTRA).touch()
            has_best = state.best_model_checkpoint or state.best_global_step
            if has_best and (staged / TRAINER_STATE_NAME).exists():
                state.save_to_json(str(staged / TRAINER_STATE_NAME))
        # With save_on_each_node there are several, which may or may not share the folder.
        for rank in savers:
            front.barrier("a checkpoint")
            if rank == front.rank and staged.exists():
                self._finish_checkpoint(staged, target)
        front.barrier("a checkpoint")
        self._note_for_a_restart(target)
        if pushes:
            self._push_from_checkpoint(str(target))

    def _note_for_a_restart(self, checkpoint: Path) -> None:
        """A resume would train on after an early stop."""
        step, is_whole = self.state.global_step, self.accelerator.sync_gradients
        stops_early = self.control.should_training_stop and step < self.state.max_steps
        if is_whole and not (stops_early or self.args.save_only_model):
            restarts.note_saved(step, str(checkpoint))

    def _add_file(self, name: str, write: Callable[[Path], None]) -> None:
        """To the checkpoint that was just saved, unless a callback has taken that away."""
        folder = Path(self._last_saved)
        if self.args.should_save and (folder / TEXT).exists():
            write(staged := folder / f"_{secrets.token_hex(3)}")
            files.sync(staged)
            staged.rename(folder / name)
            files.sync(folder)

    def _finish_checkpoint(self, staged: Path, target: Path) -> None:
        self._front.folders.require_held()
        if target in self._passed_over:
            _set_aside(target)
        _publish(staged, target)
        self._note_for_a_restart(target)  # before older ones are pruned
        for path in set(self._passed_over) - {target}:
            with suppress(FileNotFoundError):
                _set_aside(path)
        self._passed_over = ()
        limit, best = self.args.save_total_limit, self.state.best_model_checkpoint
        if limit and limit > 0:
            _remove_extras(target.parent, target)
        if not self._saves_for_a_stop:
            rotate_checkpoints(str(target.parent), limit, best, use_mtime=True)
