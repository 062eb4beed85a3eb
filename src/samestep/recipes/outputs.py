"""How every recipe opens its run, what it prints first, and what it leaves behind."""

import argparse
from pathlib import Path

from safetensors.torch import save_file
from torch import nn

import samestep
from samestep.recipes import settings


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
    settings.write(run, options)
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
