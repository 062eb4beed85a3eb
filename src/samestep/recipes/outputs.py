"""How every recipe opens its run, what it prints first, and what it leaves behind."""

import argparse
import json
import os
import re
from pathlib import Path

from safetensors.torch import save_file
from torch import nn

import samestep


def open_run(
    options: argparse.Namespace, default_lanes: int, resume: str | None, log_every: int | None
) -> samestep.Run:
    run = samestep.Run(
        options.out,
        seed=options.seed,
        lanes=options.lanes,
        default_lanes=default_lanes,
        threads=options.threads,
        save_every=options.save_every,
        resume=resume,
        device=options.device,
        transport=options.transport,
        precision=options.precision,
        compress=options.compress,
        on_change=options.on_change,
        log_every=log_every,
        loss_name="train/loss",
        tensorboard=options.tensorboard,
    )
    # `samestep check` sends a run to a folder of its own, and the recipe's files must follow.
    if run.dir != Path(options.out).expanduser().absolute() or options.out.startswith("~"):
        options.out = str(run.dir)
    return run


def keep_flags(run: samestep.Run, options: argparse.Namespace, *names: str) -> None:
    """Refuses a change to flags that a resume would otherwise overrule or mix up in silence."""
    saved = run.state.setdefault("flags", {})
    for name in names:
        now = getattr(options, name)
        if saved.setdefault(name, now) != now:
            raise samestep.SamestepError(
                f"{options.out} holds a run whose --{name.replace('_', '-')} was {saved[name]}, "
                f"and it is now {now}. Change it back to resume, or choose another --out."
            )


def introduce(run: samestep.Run, options: argparse.Namespace, name: str, model: nn.Module) -> None:
    """Call it after `run.track`, so that a resume that is refused leaves settings.toml alone."""
    write(run, options)
    run.print(f"model: {name}, {sum(p.numel() for p in model.parameters()):,} parameters")
    run.print(
        f"device: {run.device.type}, processes: {run.world_size}, lanes: {run.lanes}, "
        f"transport: {run.transport}"
    )


def save_weights(run: samestep.Run, model: nn.Module, out: Path) -> None:
    path, weights = out / "model.safetensors", model.state_dict()
    if run.is_main:
        unfinished = path.with_suffix(".partial")
        save_file({k: v.contiguous().clone() for k, v in weights.items()}, unfinished)
        unfinished.replace(path)
    run.print(f"weights: {path}")
    run.print(f"digest: {samestep.digest(weights)}")


# settings.toml in a run's folder: all of a recipe's flags, in the form that `--config` takes.


FILE = "settings.toml"
# Control characters, and the stand-ins for a path's bytes that aren't UTF-8.
_UNWRITABLE = re.compile("[\x00-\x1f\x7f\ud800-\udfff]")


def write(run: samestep.Run, options: argparse.Namespace) -> None:
    """The flags as the recipe has resolved them."""
    if run.is_main and run.dir:
        values = {**vars(options), "lanes": run.lanes, "threads": run.threads}
        lines = [
            f"# samestep train {options.recipe} --config {FILE}",
            f"# Relative paths start from {_UNWRITABLE.sub('?', os.getcwd())}",
            *(_line(key, values[key], meaning) for key, meaning in options.settings.items()),
        ]
        unfinished = run.dir / ".settings.partial"
        unfinished.write_text("\n".join(lines) + "\n", encoding="utf-8")
        unfinished.replace(run.dir / FILE)


def _line(key: str, value: object, meaning: str) -> str:
    if value is None:
        return f"# {key} is not set: {meaning}"
    if _UNWRITABLE.search(str(value)):
        return f"# {key} needs its flag: {value!a}"
    return f"{key} = {json.dumps(value, ensure_ascii=False)}"
