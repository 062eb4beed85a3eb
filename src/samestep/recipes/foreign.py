"""`--resume` with the .pth file of a hand-written training script."""

import pickle
import re
from pathlib import Path
from typing import Any

import torch
from torch import nn

from samestep import Run, SamestepError
from samestep.recipes.terminal import harmless

_RATES = "lr", "peak_lr"
# What DistributedDataParallel and torch.compile put into a state dict's keys.
_WRAPPERS = re.compile(r"^(module\.|_orig_mod\.)+|(?<=\.)_orig_mod\.")


def checkpoint_in(path: str | None) -> str | None:
    """`path` if `Run` can resume from it, which it does for folders."""
    return None if path is None or Path(path).is_file() else path


def adopt(
    run: Run,
    path: str | None,
    model: nn.Module,
    optimizer: torch.optim.Optimizer,
    per_epoch: int,
    keeps_rate: bool,
) -> int:
    """Loads a .pth file into a new run, and returns how many batches that file has behind it.

    With `keeps_rate`, the optimizer's learning rate wins over the file's.
    """
    if path is not None and Path(path).is_file():
        if "adopted" not in run.state:
            if run.steps:
                raise SamestepError(f"{run.dir} holds another run. Give {path} a new --out.")
            built = [{k: v for k, v in e.items() if k in _RATES} for e in optimizer.param_groups]
            run.state["adopted"] = _load(run, path, model, optimizer, per_epoch)
            ours, theirs = built[0]["lr"], optimizer.param_groups[0]["lr"]
            for group, rates in zip(optimizer.param_groups, built, strict=True):
                group.update(rates if keeps_rate else rates | group)
            if ours != theirs:
                choice = f"--lr {ours} wins" if keeps_rate else "it stays unless you give --lr"
                run.print(f"{path} has the learning rate {theirs}; {choice}")
        else:
            run.print(
                f"this run has already taken over {path}, and goes on from its own checkpoint"
            )
    return int(run.state.get("adopted", 0))


def _load(
    run: Run, path: str, model: nn.Module, optimizer: torch.optim.Optimizer, per_epoch: int
) -> int:
    saved = _read(path)
    try:
        weights = {_WRAPPERS.sub("", k): v for k, v in saved["model_state_dict"].items()}
        model.load_state_dict(weights)
        if "optimizer_state_dict" in saved:
            groups = saved["optimizer_state_dict"]["param_groups"]
            if any("momentum" not in group or "alpha" in group for group in groups):
                raise ValueError("its optimizer isn't SGD")
            optimizer.load_state_dict(saved["optimizer_state_dict"])
        epoch, step = int(saved.get("epoch", 0)), saved.get("step")
        done = 0 if step is None else int(step)
    except (RuntimeError, ValueError, TypeError, KeyError, AttributeError) as error:
        reason = harmless(" ".join(str(error).split()))
        raise SamestepError(
            f"{path} doesn't fit this model and optimizer. Check --model and --data. ({reason})"
        ) from None
    if step is None:
        run.print(f"{path} has no step, so epoch {epoch} starts again from its beginning")
    else:
        # A step beyond one epoch counts from the start of training.
        done = done if done <= per_epoch else done % per_epoch
        run.print(f"{path}: going on in epoch {epoch}, after batch {done} of {per_epoch}")
    return epoch * per_epoch + done


def _read(path: str) -> dict[str, Any]:
    try:
        saved = torch.load(path, map_location="cpu", weights_only=True)
    except pickle.UnpicklingError:
        raise SamestepError(
            f"{path} is damaged, or holds objects besides tensors and plain values, which could "
            "run code when loaded. Save it again as a dict of state dicts and numbers."
        ) from None
    except Exception as error:  # a damaged file fails in many ways
        raise SamestepError(f"{path} can't be read as a .pth file ({error!r:.120}).") from None
    if not isinstance(saved, dict) or "model_state_dict" not in saved:
        raise SamestepError(
            f"{path} must hold a dict with epoch, model_state_dict and optimizer_state_dict."
        )
    return saved
