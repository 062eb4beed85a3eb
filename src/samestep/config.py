"""`Run`'s arguments, and the settings that the bits depend on."""

import functools
import os
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import torch

from samestep.base.errors import SamestepError, notice, require_count
from samestep.comm.communicator import Communicator
from samestep.comm.connect import TRANSPORTS
from samestep.comm.devices import usable_cores
from samestep.comm.placement import Placement, number
from samestep.comm.values import differences


@dataclass(frozen=True)
class Settings:
    seed: int
    lanes: int
    threads: int


@dataclass(frozen=True)
class Options:
    """As the script gave them. `Run` says what each means."""

    folder: Path | None
    # Where the checkpoints lie: the folder, or a URL of which that is the local copy.
    store: Path | None
    seed: int | None
    lanes: int | None
    threads: int | str | None
    save_every: int | None
    keep: int | str
    best: tuple[str, str] | None
    resume: Path | None
    default_lanes: int | None
    device: str
    transport: str
    precision: str
    skip_nonfinite: bool
    timeout_s: float
    deterministic: bool | str
    progress: bool
    log_every: int | None
    loss_name: str
    tensorboard: bool
    hyperparameters: str | None
    compress: str | None
    on_change: str
    audit_every: int | None

    def __post_init__(self) -> None:
        if self.seed is not None:
            require_count("seed", self.seed, minimum=0)
        for name in ("lanes", "default_lanes", "save_every", "audit_every"):
            if getattr(self, name) is not None:
                require_count(name, getattr(self, name))
        if self.threads not in (None, "auto"):
            require_count("threads, if not 'auto',", self.threads)
        if self.keep != "all":
            require_count("keep, if not 'all',", self.keep)
        if self.log_every is not None:
            require_count("log_every, if not None,", self.log_every)
        if not self.timeout_s > 0:
            raise SamestepError(f"timeout_s must be above 0, not {self.timeout_s}.")
        if self.transport not in TRANSPORTS:
            raise SamestepError(
                f"transport must be one of {', '.join(TRANSPORTS)}, not {self.transport!r}."
            )
        if self.hyperparameters not in (None, "checkpoint", "script"):
            raise SamestepError(
                f"hyperparameters must be 'checkpoint' or 'script', not {self.hyperparameters!r}."
            )
        if self.deterministic not in (True, False, "warn"):
            raise SamestepError(
                f"deterministic must be True, False or 'warn', not {self.deterministic!r}."
            )
        if self.compress not in (None, "bf16"):
            raise SamestepError(f"compress must be 'bf16' or None, not {self.compress!r}.")
        if self.on_change not in ("stop", "continue"):
            raise SamestepError(
                "on_change, or SAMESTEP_ON_CHANGE, must be 'stop' or 'continue', not "
                f"{self.on_change!r}."
            )
        if self.audit_every and not self.deterministic:
            raise SamestepError("audit_every compares bits, so it needs deterministic=True.")
        if not self.folder and (self.save_every or self.resume or self.best or self.tensorboard):
            what = "tensorboard needs" if self.tensorboard else "save_every, best and resume need"
            raise SamestepError(f"{what} a folder, as in samestep.Run('runs/name', ...).")

    def promises_bits(self, device: torch.device) -> bool:
        is_deterministic = self.deterministic is True or (
            self.deterministic and device.type == "cpu"
        )
        return bool(is_deterministic) and self.transport != "backend"

    def require_same(self, comm: Communicator) -> None:
        """Every process calls this."""
        names = "seed", "lanes", "threads", "default_lanes", "save_every", "skip_nonfinite"
        others = "compress", "hyperparameters", "on_change", "audit_every"
        mine = {name: str(getattr(self, name)) for name in (*names, *others)}
        mine["best"] = str(self.best and [*self.best])
        mine["has_folder"] = str(self.folder is not None)
        mine["--lanes"] = os.environ.get("SAMESTEP_LANES", "not given")
        for name, rank, first, other in differences(comm, "Run()", mine):
            raise SamestepError(
                f"The processes differ in {name}: {first} on process 0 and {other} on process "
                f"{rank}. Give Run the same arguments everywhere; each lane gets random numbers "
                "of its own by itself."
            )


def settle(options: Options, seed: int, saved: dict[str, Any], comm: Communicator) -> Settings:
    """Every process calls this. `saved` has the checkpoint's settings, if there is one."""
    flag = number(os.environ, "SAMESTEP_LANES", 0)
    if flag and options.lanes and flag != options.lanes and comm.rank == 0:
        notice(f"the script sets lanes={options.lanes}, so --lanes {flag} has no effect.")
    lanes = options.lanes or flag or saved.get("lanes") or options.default_lanes
    if lanes is None and comm.size > 1:
        raise SamestepError(
            f"There are {comm.size} processes, but the run has no lane count. The result "
            "depends on it, so it is never derived from the process count. Pass the most "
            "processes that you will ever use, as in samestep.Run(..., lanes=8) or "
            "`samestep run --lanes 8`."
        )
    lanes = int(lanes or 1)
    if comm.size > lanes:
        raise SamestepError(
            f"There are {comm.size} processes but only {lanes} lane(s) for them. Start at "
            f"most {lanes}, or raise lanes to {comm.size} or more, which changes the bits."
        )
    threads = options.threads
    if threads is None or threads == "auto":
        cores = min(comm.payloads("Run()", usable_cores()))
        threads = saved.get("threads") or (max(1, cores // lanes) if threads else 1)
    return Settings(seed, lanes, int(threads))


def mention_idle_cores(settings: Settings, processes: int, device: torch.device) -> None:
    cores = usable_cores()
    if device.type == "cpu" and 2 * processes * settings.threads <= cores:
        more = min(settings.lanes, cores // settings.threads)
        advice = (
            f"`samestep run -n {more}` gives the same bits sooner"
            if more > processes
            else "for more, raise lanes and the process count, or pass threads='auto' to Run"
        )
        _say_once(f"this run uses {processes * settings.threads} of {cores} cores; {advice}.")


@functools.cache
def _say_once(text: str) -> None:
    """A script may make many runs, as one for each trainer."""
    notice(text)


def without_surplus(place: Placement, options: Options) -> Placement:
    """`-n auto` can't know the script's lanes, so processes that get none leave here."""
    flag = number(os.environ, "SAMESTEP_LANES", 0)
    lanes = options.lanes or flag or options.default_lanes
    if not os.environ.get("SAMESTEP_AUTO") or not lanes or place.size <= lanes:
        return place
    if place.rank >= lanes:
        raise SystemExit(0)
    on_this_host = min(place.local_size, lanes - (place.rank - place.local_rank))
    return replace(place, size=lanes, local_size=on_this_host)
