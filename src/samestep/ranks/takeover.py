"""Makes torch.distributed build samestep's groups, whichever backend the script names."""

import inspect
import os
from typing import Any

import torch.distributed as dist

from samestep.base import compat, patches
from samestep.base.errors import SamestepError
from samestep.comm import devices
from samestep.ranks.backend import Backend
from samestep.ranks.group import NAME, RankGroup

_kept: list[object] = []


def install(backend: Backend) -> None:
    """For the life of the process."""
    original = patches.MAKE_GROUP.original()
    # The group that torch is about to ask the registered backend for.
    made: list[RankGroup | None] = [None]
    dist.Backend.register_backend(NAME, lambda *_: made[0], devices=["cpu"])

    def make_group(*arguments: Any, **options: Any) -> Any:
        given = inspect.signature(original).bind(*arguments, **options).arguments
        asked, ranks = given["backend"], given["global_ranks_in_group"]
        if asked == "fake" or os.getpid() != backend.pid:  # a child's groups are its own affair
            return original(**given)
        members = _members(backend, given)
        if backend.rank in members:
            names = str(given["group_name"]), _for_this_device(asked)
            made[0] = RankGroup(backend, members, *names, given["timeout"])
        given.update(backend=dist.Backend(NAME), device_id=None)
        group, store = original(**given)
        if isinstance(group, RankGroup) and group is made[0]:
            compat.set_backend_name(group, asked)
            # Scripts rely on it that gloo waits here for all members. NCCL doesn't.
            if not ranks or group.name() == "gloo":
                group.barrier(name="new_group" if ranks else "init_process_group").wait()
        return group, store

    patches.MAKE_GROUP.apply(make_group)
    _kept.append(compat.reroute_operators(RankGroup, {"cpu", devices.accelerator()[0]}))


def _for_this_device(asked: str) -> str:
    kind = devices.accelerator()[0]
    if asked == "undefined":
        return str(dist.Backend.default_device_backend_map.get(kind, "gloo"))
    by_device = dict(each.partition(":")[::2] for each in asked.split(","))
    return by_device.get(kind) or next(iter(by_device.values())) or asked


def _members(backend: Backend, given: dict[str, Any]) -> list[int]:
    """The launcher's ranks of the new group."""
    if ranks := given["global_ranks_in_group"]:
        return list(ranks) if dist.get_world_size() > 1 else [backend.rank]
    rank, size = given["group_rank"], given["group_size"]
    if size == 1:
        return [backend.rank]
    # MPI leaves both to the launcher.
    if (rank, size) not in ((backend.rank, backend.size), (-1, -1)):
        raise SamestepError(
            f"init_process_group was given rank {rank} of {size}, but this is rank {backend.rank} "
            f"of {backend.size}. Leave rank and world_size out, or take them from the variables "
            "RANK and WORLD_SIZE. LOCAL_RANK counts only within a node."
        )
    return list(range(backend.size))
