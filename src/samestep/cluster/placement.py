"""Reads this process's place from the variables that its launcher set."""

import os
from collections.abc import Mapping
from dataclasses import dataclass

import torch.distributed as dist

from samestep.errors import SamestepError


@dataclass(frozen=True)
class Placement:
    launcher: str = "none"
    rank: int = 0
    size: int = 1
    local_rank: int = 0
    local_size: int = 1

    @property
    def one_host(self) -> bool:
        return self.local_size == self.size


def detect(environ: Mapping[str, str] = os.environ) -> Placement:
    if dist.is_initialized():
        launcher, rank, size = "an existing process group", dist.get_rank(), dist.get_world_size()
    elif "RANK" in environ and "WORLD_SIZE" in environ:
        launcher = "samestep run" if "SAMESTEP_LAUNCHER" in environ else "torchrun"
        rank, size = number(environ, "RANK", 0), number(environ, "WORLD_SIZE", 1)
    else:
        return Placement()
    if not 0 <= rank < size:
        raise SamestepError(
            f"RANK is {rank} but WORLD_SIZE is {size}. Unset both to run alone, or start the "
            "script with `samestep run -n N`."
        )
    local_rank = number(environ, "LOCAL_RANK", 0)
    return Placement(launcher, rank, size, local_rank, number(environ, "LOCAL_WORLD_SIZE", 1))


def number(environ: Mapping[str, str], name: str, default: int) -> int:
    text = environ.get(name)
    try:
        return int(text) if text else default
    except ValueError:
        raise SamestepError(f"The variable {name} must be a whole number, not {text!r}.") from None
