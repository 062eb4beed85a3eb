"""`samestep inspect` and `samestep export`."""

from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError
from safetensors.torch import save_file

from samestep.checkpoint import files, folder
from samestep.digests import digest
from samestep.errors import SamestepError


def inspect(path: Path) -> list[dict[str, Any]]:
    """Verifies and describes each checkpoint, oldest first."""
    rows: list[dict[str, Any]] = []
    best = None
    for each in folder.find(path):
        problem = files.damage(each)
        rows.append({"name": each.name, "path": str(each), "ok": not problem, "problem": problem})
        if not problem:
            checkpoint = files.Checkpoint(each)
            state = checkpoint.state
            best = state["best"] and state["best"]["name"]
            rows[-1] |= {
                "step": state["clock"]["steps"],
                "epochs": state["clock"]["epochs"],
                "bytes": sum(file.stat().st_size for file in each.iterdir()),
                "saved_at": state["saved_at"],
                "settings": state["settings"],
                "digests": {name: digest(checkpoint.weights(name)) for name in checkpoint.models()},
            }
    return [{**row, "best": row["name"] == best} for row in rows]


def export(path: Path, target: Path, model: str | None, best: bool) -> tuple[Path, str]:
    """Writes one model's weights, and returns their checkpoint and their digest."""
    if target.suffix not in (".safetensors", ".pth", ".pt"):
        raise SamestepError(f"{target} must end in .safetensors or .pth.")
    checkpoint = files.Checkpoint(folder.newest_whole(folder.find(path)))
    if best:
        if not checkpoint.state["best"]:
            raise SamestepError(f"{path} has no best checkpoint. Train with Run(..., best=...).")
        source = checkpoint.folder.with_name(checkpoint.state["best"]["name"])
        checkpoint = files.Checkpoint(folder.newest_whole([source]))
    models = checkpoint.models()
    model = model or (models[0] if len(models) == 1 else "model")
    if model not in models:
        raise SamestepError(
            f"Choose a model with --model. The checkpoint has: {', '.join(models) or 'none'}."
        )
    # Each name of a tied weight gets its own copy, so plain load_state_dict finds them all.
    weights = checkpoint.weights(model)
    unfinished = target.with_name(f".{target.name}.unfinished")
    try:
        if target.suffix != ".safetensors":
            torch.save(weights, unfinished)
        elif all(isinstance(value, torch.Tensor) for value in weights.values()):
            dense = {name: each.to_dense().contiguous() for name, each in weights.items()}
            save_file(dense, unfinished, {"format": "pt"})
        else:
            raise SamestepError(f"{model} has state that isn't a tensor. Export it as .pth.")
        unfinished.replace(target)
    except (OSError, RuntimeError, SafetensorError) as error:
        unfinished.unlink(missing_ok=True)
        raise SamestepError(f"Can't write {target}: {error}") from None
    return checkpoint.folder, digest(weights)
