"""Writes one model's weights from a checkpoint, a tensor at a time."""

import json
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch
from torch import nn

from samestep.base import compat
from samestep.base.codec import DTYPES
from samestep.base.digests import bytes_of, digest
from samestep.base.errors import SamestepError
from samestep.checkpoint import contents, entries, tensor_file

SHARD_BYTES = 5 * 10**9


def configs_of(objects: Mapping[str, Any]) -> dict[str, dict[str, str]]:
    """For a checkpoint: what `from_pretrained` reads besides the weights, by the files' names."""
    found = {}
    for name, model in objects.items():
        kinds = [each.__name__ for each in type(model).__mro__]
        if isinstance(model, nn.Module) and "PreTrainedModel" in kinds:
            own: Any = model
            config = json.loads(own.config.to_json_string())
            config |= {"architectures": kinds[:1], "dtype": str(own.dtype).removeprefix("torch.")}
            found[name] = {"config.json": json.dumps(config, indent=2)}
            if generation := getattr(model, "generation_config", None):
                found[name]["generation_config.json"] = generation.to_json_string()
    return found


@contextmanager
def _replacing(target: Path) -> Iterator[Path]:
    unfinished = target.with_name(f".{target.name}.unfinished")
    try:
        yield unfinished
        unfinished.replace(target)
    except (OSError, RuntimeError) as error:
        unfinished.unlink(missing_ok=True)
        raise SamestepError(f"Can't write {target}: {error}") from None


def _outline(weights: contents.Weights, model: str) -> dict[str, torch.Tensor]:
    outline = {}
    for name in weights:
        value = weights.outline(name)
        if not isinstance(value, torch.Tensor) or value.dtype not in (*DTYPES, torch.complex64):
            raise SamestepError(f"{model} has state that isn't a tensor. Export it as .pth.")
        outline[name] = torch.empty(value.shape, dtype=value.dtype, device="meta")
    return outline


def _write(weights: contents.Weights, outline: dict[str, torch.Tensor], target: Path) -> None:
    head, spans = tensor_file.header(outline, format="pt")
    with _replacing(target) as unfinished, unfinished.open("wb") as file:
        file.write(head)
        for name in spans:
            file.write(bytes_of(weights[name].to_dense()))


def _write_folder(
    checkpoint: contents.Checkpoint, weights: contents.Weights, model: str, target: Path
) -> None:
    if not (configs := checkpoint.state.get("configs", {}).get(model)):
        raise SamestepError(
            f"{target} names a Hugging Face folder, and {model!r} wasn't saved as a model of "
            "transformers. A file's name must end in .safetensors or .pth. For a PEFT model's "
            "adapter, call samestep.load(run, model) and then model.save_pretrained(folder)."
        )
    shards: list[dict[str, torch.Tensor]] = []
    seen, size, total = set(), SHARD_BYTES, 0
    for name, tensor in _outline(weights, model).items():
        if (key := weights.encoded[name].get("key", name)) not in seen:  # the model ties them again
            if size + tensor.nbytes > SHARD_BYTES or not shards:
                shards.append({})
                size = 0
            shards[-1][name], size, total = tensor, size + tensor.nbytes, total + tensor.nbytes
            seen.add(key)
    names = [f"model-{n + 1:05d}-of-{len(shards):05d}.safetensors" for n in range(len(shards))]
    where = {key: name for name, shard in zip(names, shards, strict=True) for key in shard}
    index = {"metadata": {"total_size": total}, "weight_map": where}
    if (target / "model.safetensors").exists():
        raise SamestepError(
            f"{target} has a model.safetensors, which from_pretrained would take in place of the "
            "export. Remove it, or name another folder."
        )
    with _replacing(target / "config.json") as config:
        target.mkdir(parents=True, exist_ok=True)
        for name, shard in zip(names, shards, strict=True):
            _write(weights, shard, target / name)
        (target / "model.safetensors.index.json").write_text(json.dumps(index, indent=2))
        if generation := configs.get("generation_config.json"):
            (target / "generation_config.json").write_text(generation)
        config.write_text(configs["config.json"])


def write(checkpoint: contents.Checkpoint, model: str, target: Path) -> str:
    """It returns the weights' digest. In a file, each name of a tied weight gets its own copy."""
    if target.suffix in (".pth", ".pt"):
        with _replacing(target) as unfinished:
            whole = entries.renamed(checkpoint.weights(model), compat.plain_name)
            torch.save(whole, unfinished)
        return digest(whole)
    weights = contents.Weights(checkpoint, model, compat.plain_name)
    if target.suffix == ".safetensors":
        _write(weights, _outline(weights, model), target)
    else:
        _write_folder(checkpoint, weights, model, target)
    # This reads them again, since a digest goes by name and a file has the widest dtype first.
    return digest(weights)
