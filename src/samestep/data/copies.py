"""A lane's copy of a stream for one pass, set up to read that lane's shards."""

import copy
import random
import sys
import threading
import zlib
from collections.abc import Callable, Sequence
from functools import partial
from multiprocessing.sharedctypes import Synchronized
from pathlib import PurePath
from typing import Any, NamedTuple

import numpy as np

from samestep.base import generators, seeds
from samestep.base.errors import SamestepError
from samestep.data.iterable import with_own_steps
from samestep.data.reachable import reachable


class PassSettings(NamedTuple):
    """What all lanes of a pass have in common."""

    dataset: Any
    lanes: int
    rows: int
    drop_last: bool
    collate: Callable[[Any], Any]
    key: int
    number: int


class LaneCopy(NamedTuple):
    dataset: Any
    # The lanes that take turns at it. They are several if there are fewer shards than lanes.
    sharers: range
    steps: Sequence[Any] = ()  # Hugging Face's
    # Whether it picks its shards itself, by its rank.
    chooses: bool = False


def copy_for(plan: PassSettings, lane: int) -> LaneCopy:
    dataset, lanes = plan.dataset, plan.lanes
    if hasattr(dataset, "_ex_iterable"):
        groups = min(lanes, dataset.num_shards)
        own, steps = with_own_steps(dataset.shard(groups, lane % groups, contiguous=False))
        return LaneCopy(own, range(lane % groups, lanes, groups), steps)
    own = _deep_copy(dataset, plan.number)
    is_web = _is_web(own, "DataPipeline")
    groups = _deal_shards(own.pipeline[0], plan, lane) if is_web else lanes
    held = {id(each): each for each in reachable([own])}.values()
    for number, pipeline in enumerate(each for each in held if _is_web(each, "DataPipeline")):
        _seed_stages(pipeline, seeds.derive(plan.key, -6, lane % groups, number))
    for each in held:
        _set_rank(each, plan, lane)
    return LaneCopy(own, range(lane % groups, lanes, groups), chooses=not is_web)


def _deep_copy(dataset: Any, number: int) -> Any:
    mapped = [e for e in getattr(dataset, "__dict__", {}).values() if isinstance(e, np.memmap)]
    values = {id(e): _HeldValue(e) for e in reachable([dataset]) if isinstance(e, Synchronized)}
    try:
        own = copy.deepcopy(dataset, {id(each): each for each in mapped} | values)
    except (TypeError, RuntimeError) as error:
        raise SamestepError(
            f"With split='lanes' each lane reads a copy of the dataset, and that failed: {error}. "
            "Open files and connections in __iter__, and take the pass's number in set_epoch."
        ) from error
    if values and callable(set_epoch := getattr(own, "set_epoch", None)):
        set_epoch(number)
    for each in values.values():
        each.is_fixed = True
    return own


class _HeldValue:
    """Stands for a `multiprocessing.Value`, with one value for the whole pass.

    If it were shared, what a lane reads would depend on how far ahead its worker is.
    """

    def __init__(self, shared: "Synchronized[Any]") -> None:
        self._shared: Synchronized[Any] | None = shared
        self._value, self._lock, self.is_fixed = shared.value, threading.RLock(), False

    def get_lock(self) -> Any:
        return self._lock

    @property
    def value(self) -> Any:
        if self._shared is not None and self._shared.value != self._value:
            raise _changed_in_a_pass("The script", self._value, self._shared.value)
        return self._value

    @value.setter
    def value(self, new: Any) -> None:
        if self.is_fixed and new != self._value:
            raise _changed_in_a_pass("The dataset", self._value, new)
        self._value, self._shared = new, None


def _changed_in_a_pass(who: str, old: Any, new: Any) -> SamestepError:
    return SamestepError(
        f"{who} changed a multiprocessing.Value from {old} to {new} while the dataset was being "
        "read, so its effect would depend on the workers. With split='lanes', set it between "
        "passes or in set_epoch(number). Or run the script on real ranks: `samestep run --ranks`."
    )


def _set_rank(reader: Any, plan: PassSettings, lane: int) -> None:
    """timm's and litdata's readers have kept the process's rank, from their constructors."""
    packages = {kind.__module__.partition(".")[0] for kind in type(reader).__mro__}
    if "timm" in packages and hasattr(reader, "dist_rank"):
        reader.dist_rank = reader.global_worker_id = lane
        reader.dist_num_replicas = reader.global_num_workers = plan.lanes
    elif "litdata" in packages and hasattr(reader, "distributed_env"):
        reader.distributed_env = type(reader.distributed_env)(plan.lanes, lane, 1)
        # Its own default depends on the number of processes.
        reader.set_drop_last(plan.drop_last)
        reader.set_batch_size(plan.rows)


# WebDataset. open_clip and timm have their own forms of some of its stages.


def _is_web(value: Any, name: str) -> bool:
    return isinstance(value, getattr(sys.modules.get("webdataset"), name, ()))


def _resamples(stage: Any) -> bool:
    return _is_web(stage, "ResampledShards") or type(stage).__name__ == "ResampledShards2"


def _deal_shards(source: Any, plan: PassSettings, lane: int) -> int:
    """Leaves the lane's shards in `source`, and says among how many groups they were dealt."""
    if _resamples(source):
        return plan.lanes
    if not (_is_web(source, "SimpleShardList") or type(source).__name__ == "RepeatedShardList"):
        raise SamestepError(
            f"split='lanes' needs a WebDataset of a list of shards, not a {type(source).__name__}."
        )
    groups = min(plan.lanes, len(source.urls))
    source.urls = source.urls[lane % groups :: groups]
    source.seed = source.seed and seeds.derive(plan.key, -6)
    return groups


def _seed_stages(dataset: Any, key: int) -> None:
    """WebDataset seeds its shuffles from the time. It also refuses a lane without samples."""
    dataset.pipeline = [e for e in dataset.pipeline if getattr(e, "__name__", "") != "check_empty"]
    for number, stage in enumerate(dataset.pipeline):
        seed = seeds.derive(key, number)
        if _is_web(stage, "ResampledShards"):
            stage.deterministic, stage.seed, stage.worker_seed = True, seed, int
        elif _resamples(stage):
            stage.deterministic, stage.worker_seed = True, partial(int, seed)
        elif _is_web(stage, "detshuffle"):
            stage.seed = seed
        elif getattr(getattr(stage, "f", None), "__name__", "") == "_shuffle":
            stage.kw = {**stage.kw, "seed": None, "rng": random.Random(seed)}


def order_of(dataset: Any) -> str:
    """A checksum of what fixes the order of a library's shards, which the lanes then divide."""
    held = [each for step in with_own_steps(dataset)[1] for each in vars(step).values()]
    found = [generators.get_state(each) for each in held if generators.is_own(each)]
    if _is_web(dataset, "DataPipeline"):
        found += [PurePath(each).name for each in getattr(dataset.pipeline[0], "urls", ())]
    return f"{zlib.crc32(repr(found).encode()):08x}"
