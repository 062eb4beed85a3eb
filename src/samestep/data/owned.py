"""One lane's own shards of a stream, and the parts that it reads from them."""

import copy
import os
import random
import sys
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any, NamedTuple

import numpy as np
from torch.utils.data import IterableDataset

from samestep import _torch, seeds
from samestep.data.iterable import Cursor, can_seek, with_own_steps
from samestep.data.reachable import Seeder
from samestep.data.reader import as_in_a_worker
from samestep.errors import SamestepError
from samestep.lanes.lane import Lane, current
from samestep.lanes.process_group import View
from samestep.lanes.world import lanes_as_ranks


class Place(NamedTuple):
    """How many parts a lane has read; and the dataset's state then, if it can seek."""

    parts: int = 0
    state: Any = None
    has_ended: bool = False


class Part(NamedTuple):
    """`size` is 0 after the lane's last."""

    size: int
    values: Any
    after: Place


class Plan(NamedTuple):
    """What all lanes of a pass have in common."""

    dataset: Any
    lanes: int
    rows: int
    drop_last: bool
    collate: Callable[[Any], Any]
    key: int
    number: int


class Turns(IterableDataset[Part]):
    """These lanes' parts in turn, until each has ended. It runs in a worker, or in the process."""

    def __init__(self, plan: Plan, places: Sequence[tuple[int, Place]]) -> None:
        self._plan, self._places = plan, places

    def __iter__(self) -> Iterator[Part]:
        readers = deque(_parts(self._plan, lane, place) for lane, place in self._places)
        while readers:
            part = next(reader := readers.popleft())
            if part.size:
                readers.append(reader)
            yield part


def _parts(plan: Plan, lane: int, place: Place) -> Iterator[Part]:
    seeder = Seeder(plan.collate)
    with _reading_as(lane, plan.lanes):
        dataset, steps, sharers = _shards_of(plan.dataset, lane, plan.lanes, plan.key)
        state = place.state if place.parts else None
        if state is None and can_seek(dataset, steps):
            state = copy.deepcopy(dataset.state_dict())
    key = seeds.derive(plan.key, -5, sharers[0])  # lanes that take turns must draw alike
    cursor = Cursor(dataset, key, plan.number, state, opening_key=plan.key)
    maps_batches = any(getattr(step, "batched", False) for step in steps)
    while not place.has_ended:
        with _reading_as(lane, plan.lanes):
            read = cursor.read(place.parts, plan.rows * len(sharers), maps_batches)
            samples = read[sharers.index(lane) :: len(sharers)]
            if len(samples) < (plan.rows if plan.drop_last else 1):
                break
            with seeds.preserved(), seeder.reading(key):
                seed = seeds.derive(key, -1, place.parts, lane)
                values = seeder.call("collate", seed, plan.collate, samples)
        has_ended = len(read) < plan.rows * len(sharers)
        place = Place(place.parts + 1, None if cursor.has_drawn else cursor.state, has_ended)
        yield Part(len(samples), values, place)
    yield Part(0, None, place)


@contextmanager
def _reading_as(lane: int, lanes: int) -> Iterator[None]:
    """A dataset sees the lane as its rank, wherever it looks, and sees no worker."""
    before = {name: os.environ.get(name) for name in ("RANK", "WORLD_SIZE")}
    os.environ.update(RANK=str(lane), WORLD_SIZE=str(lanes))
    current.reading, view = Lane(lane, lanes, 0, 0), View(lane, lanes, lanes, seeds.CPU)
    try:
        with lanes_as_ranks(view), _torch.outside_a_worker(), as_in_a_worker():
            yield
    finally:
        current.reading = None
        for name, value in before.items():
            os.environ.pop(name)
            os.environ.update({} if value is None else {name: value})


def _shards_of(dataset: Any, lane: int, lanes: int, key: int) -> tuple[Any, list[Any], range]:
    """The lane's copy, that one's Hugging Face steps, and the lanes that take turns at it.

    Those are several only where there are fewer shards than lanes.
    """
    if hasattr(dataset, "_ex_iterable"):
        groups = min(lanes, dataset.num_shards)
        own, steps = with_own_steps(dataset.shard(groups, lane % groups, contiguous=False))
        return own, steps, range(lane % groups, lanes, groups)
    library = sys.modules.get("webdataset")
    if library and isinstance(dataset, library.DataPipeline):
        return _of_a_webdataset(library, dataset, lane, lanes, key)
    held = getattr(dataset, "__dict__", {}).values()
    shared = {id(each): each for each in held if isinstance(each, np.memmap)}
    try:
        return copy.deepcopy(dataset, shared), [], range(lane, lane + 1)
    except TypeError as error:
        raise SamestepError(
            f"With split='lanes' each lane reads a copy of the dataset, and {error}. Open files "
            "and connections in __iter__."
        ) from error


def _of_a_webdataset(
    library: Any, dataset: Any, lane: int, lanes: int, key: int
) -> tuple[Any, list[Any], range]:
    """Its own splitters go, and its shuffles get a seed in place of the time."""
    own, (source, *stages) = copy.copy(dataset), dataset.pipeline
    source, groups = copy.copy(source), lanes
    if isinstance(source, library.SimpleShardList):
        groups = min(lanes, len(source.urls))
        source.urls = source.urls[lane % groups :: groups]
        key = seeds.derive(key, -6, lane % groups)
        source.seed = None if source.seed is None else key
    elif isinstance(source, library.ResampledShards):
        key = seeds.derive(key, -6, lane)
        source.deterministic, source.seed, source.worker_seed = True, key, int
    else:
        raise SamestepError(
            f"split='lanes' needs a WebDataset of a list of shards, not a {type(source).__name__}."
        )
    lists = library.shardlists
    splitters = [lists.single_node_only, lists.split_by_node, lists.split_by_worker]
    splitters.append(library.compat.check_empty)  # a lane's shards may be empty
    own.pipeline = [source]
    for stage in (copy.copy(each) for each in stages if each not in splitters):
        seed = seeds.derive(key, len(own.pipeline))
        if hasattr(stage, "epoch") and hasattr(stage, "seed"):
            stage.seed = seed
        elif getattr(getattr(stage, "f", None), "__name__", "") == "_shuffle":
            stage.kw = {**stage.kw, "seed": None, "rng": random.Random(seed)}
        own.pipeline.append(stage)
    return own, [], range(lane % groups, lanes, groups)
