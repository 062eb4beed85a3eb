"""`samestep.load`, `samestep inspect` and `samestep export`. None of them changes a run."""

import os
from pathlib import Path
from typing import Any

from torch import nn

from samestep.base.digests import digest
from samestep.base.errors import SamestepError
from samestep.checkpoint import contents, entries, exporting, files, folder, stores
from samestep.parallel.sharded.model import sharded_names


def inspect(path: Path) -> list[dict[str, Any]]:
    """Verifies and describes each checkpoint, oldest first."""
    rows: list[dict[str, Any]] = []
    best = None
    with stores.explained(path):
        found = [(each, files.damage(each)) for each in folder.find(path)]
    for each, problem in found:
        rows.append({"name": each.name, "path": str(each), "ok": not problem, "problem": problem})
        if not problem:
            checkpoint = contents.Checkpoint(each)
            state = checkpoint.state
            best = state["best"] and state["best"]["name"]
            rows[-1] |= {
                "step": state["clock"]["steps"],
                "epochs": state["clock"]["epochs"],
                "bytes": sum(file.stat().st_size for file in each.iterdir() if file.is_file()),
                "saved_at": state["saved_at"],
                "settings": state["settings"],
                "resumable": not state.get("doubt"),
                "digests": {
                    name: digest(contents.Weights(checkpoint, name)) for name in checkpoint.models()
                },
            }
    return [{**row, "best": row["name"] == best} for row in rows]


def _open(path: Path, model: str | None, best: bool, flag: str) -> tuple[contents.Checkpoint, str]:
    with stores.explained(path):
        source = folder.newest_whole(folder.find(path))
        if best:
            if not (record := files.state_of(source)["best"]):
                raise SamestepError(
                    f"{path} has no best checkpoint. Train with Run(..., best=...)."
                )
            source = folder.newest_whole([source.with_name(record["name"])])
        checkpoint = contents.Checkpoint(source)
    models = checkpoint.models()
    model = model or (models[0] if len(models) == 1 else "model")
    if model not in models:
        raise SamestepError(
            f"Choose a model with {flag}. The checkpoint has: {', '.join(models) or 'none'}."
        )
    return checkpoint, model


def load(
    path: str | os.PathLike[str], model: nn.Module, *, best: bool = False, name: str | None = None
) -> int:
    """Loads a checkpoint's weights into `model`, and returns its step. It needs no `Run`.

    Args:
        path: A checkpoint, or a run's folder for its newest.
        best: Take the run's best checkpoint.
        name: The name under which the model was tracked, if there were several.
    """
    if not isinstance(model, nn.Module):
        raise SamestepError(
            f"samestep.load(path, model) needs a torch module, not a {type(model).__name__}."
        )
    checkpoint, name = _open(stores.place(path), name, best, "name=")
    try:
        entries.load_weights(
            name, model, checkpoint.weights(name, sharded_names(model)), resize=True
        )
    except entries.Mismatch as error:
        changes = str(error).rpartition("\n")[0]
        raise SamestepError(f"{changes}\nBuild the model as the run had it at that step.") from None
    return int(checkpoint.state["clock"]["steps"])


def export(path: Path, target: Path, model: str | None, best: bool) -> tuple[Path, str]:
    """Writes one model's weights, and returns their checkpoint and their digest."""
    if target.suffix not in ("", ".safetensors", ".pth", ".pt") and not target.is_dir():
        raise SamestepError(f"{target} must end in .safetensors or .pth, or be a folder.")
    checkpoint, model = _open(path, model, best, "--model")
    return checkpoint.folder, exporting.write(checkpoint, model, target)
