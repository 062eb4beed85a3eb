"""The settings that the bits depend on, and where each comes from."""

import os
from dataclasses import asdict, dataclass
from typing import Any

import torch

from samestep.comm import Communicator
from samestep.comm.devices import usable_cores
from samestep.comm.placement import number
from samestep.errors import SamestepError, notice, require_count


@dataclass(frozen=True)
class Settings:
    seed: int
    lanes: int
    threads: int


@dataclass(frozen=True)
class Asked:
    """The script's arguments to `Run`."""

    seed: int
    lanes: int | None
    threads: int | str | None
    default_lanes: int | None
    save_every: int | None
    has_folder: bool

    def check(self) -> None:
        require_count("seed", self.seed, minimum=0)
        for name in ("lanes", "default_lanes", "save_every"):
            if getattr(self, name) is not None:
                require_count(name, getattr(self, name))
        if self.threads not in (None, "auto"):
            require_count("threads, if not 'auto',", self.threads)

    def require_same(self, transport: Communicator) -> None:
        """Every process calls this."""
        mine = {name: str(value) for name, value in asdict(self).items()}
        mine["--lanes"] = os.environ.get("SAMESTEP_LANES", "not given")
        notes = [message.payload for message in transport.all_gather("Run()", mine)]
        for name, first in notes[0].items():
            for rank, payload in enumerate(notes):
                if payload[name] != first:
                    raise SamestepError(
                        f"The processes differ in {name}: {first} on process 0 and {payload[name]} "
                        f"on process {rank}. Give Run the same arguments everywhere; each lane "
                        "gets random numbers of its own by itself."
                    )


def settle(asked: Asked, saved: dict[str, Any], transport: Communicator) -> Settings:
    """Every process calls this. `saved` has the checkpoint's settings, if there is one."""
    flag = number(os.environ, "SAMESTEP_LANES", 0)
    if flag and asked.lanes and flag != asked.lanes and transport.rank == 0:
        notice(f"the script sets lanes={asked.lanes}, so --lanes {flag} has no effect.")
    lanes = asked.lanes or flag or saved.get("lanes") or asked.default_lanes
    if lanes is None and transport.size > 1:
        raise SamestepError(
            f"There are {transport.size} processes, but the run has no lane count. The result "
            "depends on it, so it is never derived from the process count. Pass the most "
            "processes that you will ever use, as in samestep.Run(..., lanes=8) or "
            "`samestep run --lanes 8`."
        )
    lanes = int(lanes or 1)
    if transport.size > lanes:
        raise SamestepError(
            f"There are {transport.size} processes but only {lanes} lane(s) for them. Start at "
            f"most {lanes}, or raise lanes to {transport.size} or more, which changes the bits."
        )
    threads = asked.threads
    if threads is None or threads == "auto":
        cores = min(message.payload for message in transport.all_gather("Run()", usable_cores()))
        threads = saved.get("threads") or (max(1, cores // lanes) if threads else 1)
    return Settings(int(asked.seed), lanes, int(threads))


def mention_idle_cores(settings: Settings, processes: int, device: torch.device) -> None:
    cores = usable_cores()
    if device.type == "cpu" and 2 * processes * settings.threads <= cores:
        more = min(settings.lanes, cores // settings.threads)
        advice = (
            f"`samestep run -n {more}` gives the same bits sooner"
            if more > processes
            else "for more, raise lanes and the process count, or pass threads='auto' to Run"
        )
        notice(f"this run uses {processes * settings.threads} of {cores} cores; {advice}.")
