"""One lane's own shards of a stream, and the parts that it reads from them."""

import copy
import os
import random
import sys
import zlib
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from pathlib import PurePath
from typing import Any, NamedTuple

import numpy as np
from torch.utils.data import IterableDataset

from samestep.base import compat, generators, seeds
from samestep.base.digests import checksum
from samestep.base.errors import SamestepError
from samestep.data.iterable import Cursor, can_seek, maps_batches, with_own_steps
from samestep.data.reachable import Seeder, reachable
from samestep.data.reader import as_in_a_worker
from samestep.lanes.lane import Lane, current
from samestep.lanes.process_group import View
from samestep.lanes.world import lanes_as_ranks


class Place(NamedTuple):
    """How many parts a lane has read; and the dataset's state then, if it can seek."""

    parts: int = 0
    state: Any = None
    has_ended: bool = False


class LanePart(NamedTuple):
    """`size` is 0 after the lane's last."""

    size: int
    values: Any
    after: Place
    # The first sample's checksum, from a dataset that should choose its shards and hasn't asked.
    suspect: int = 0


class PassSettings(NamedTuple):
    """What all lanes of a pass have in common."""

    dataset: Any
    lanes: int
    rows: int
    drop_last: bool
    collate: Callable[[Any], Any]
    key: int
    number: int


class Turns(IterableDataset[LanePart]):
    """These lanes' parts in turn, until each has ended. It runs in a worker, or in the process."""

    def __init__(self, plan: PassSettings, places: Sequence[tuple[int, Place]]) -> None:
        self._plan, self._places = plan, places

    def __iter__(self) -> Iterator[LanePart]:
        readers = deque(_parts(self._plan, lane, place) for lane, place in self._places)
        while readers:
            part = next(reader := readers.popleft())
            if part.size:
                readers.append(reader)
            yield part


class _Own(NamedTuple):
    """A lane's copy of the dataset."""

    dataset: Any
    # The lanes that take turns at it. They are several if there are fewer shards than lanes.
    sharers: range
    steps: Sequence[Any] = ()  # Hugging Face's
    chooses: bool = False


def _parts(plan: PassSettings, lane: int, place: Place) -> Iterator[LanePart]:
    seeder, (dataset, sharers, steps, chooses) = Seeder(plan.collate), _own(plan, lane)
    key, count = seeds.derive(plan.key, -5, sharers[0]), plan.rows * len(sharers)
    reading = partial(_reading_as, lane, plan.lanes, is_rank=chooses)

    def opened(copied: Any, state: Any) -> Cursor:
        if state is None and can_seek(copied, steps):
            state = copy.deepcopy(copied.state_dict())
        return Cursor(copied, key, plan.number, state, opening_key=plan.key)

    def seeks_wrongly() -> bool:
        """It does if it draws an order for the pass, and its state leaves that out."""
        unbroken, resumed = (opened(_own(plan, lane).dataset, e) for e in (None, cursor.state))
        unbroken.read(0, count)
        return checksum(unbroken.read(1, count)) != checksum(resumed.read(1, count))

    with reading():
        cursor = opened(dataset, place.state)
    notes_draws = maps_batches(steps)
    while not place.has_ended:
        with reading():
            read, suspect = cursor.read(place.parts, count, notes_draws), 0
            if chooses and not place.parts:
                suspect = 0 if current.has_asked else checksum(read[:1])
                if cursor.state is not None and cursor.drew_at_opening:
                    cursor.has_drawn = seeks_wrongly()
            samples = read[sharers.index(lane) :: len(sharers)]
            if len(samples) < (plan.rows if plan.drop_last else 1):
                break
            with seeds.preserved(), seeder.reading(key):
                seed = seeds.derive(key, -1, place.parts, lane)
                values = seeder.call("collate", seed, plan.collate, samples)
        place = Place(
            place.parts + 1, None if cursor.has_drawn else cursor.state, len(read) < count
        )
        yield LanePart(len(samples), values, place, suspect)
    yield LanePart(0, None, place)


@contextmanager
def _reading_as(lane: int, lanes: int, is_rank: bool) -> Iterator[None]:
    """Wherever it looks, a dataset sees no worker; and the lane as its rank, or a single rank."""
    rank, size = (lane, lanes) if is_rank else (0, 1)
    before = {name: os.environ.get(name) for name in ("RANK", "WORLD_SIZE")}
    os.environ.update(RANK=str(rank), WORLD_SIZE=str(size))
    current.reading, current.has_asked = Lane(lane, lanes, 0, 0), False
    try:
        with (
            lanes_as_ranks(View(rank, size, size, seeds.CPU)),
            compat.outside_a_worker(),
            as_in_a_worker(),
        ):
            yield
    finally:
        current.reading = None
        for name, value in before.items():
            os.environ.pop(name)
            os.environ.update({} if value is None else {name: value})


def _own(plan: PassSettings, lane: int) -> _Own:
    dataset, lanes = plan.dataset, plan.lanes
    if hasattr(dataset, "_ex_iterable"):
        groups = min(lanes, dataset.num_shards)
        own, steps = with_own_steps(dataset.shard(groups, lane % groups, contiguous=False))
        return _Own(own, range(lane % groups, lanes, groups), steps)
    held = getattr(dataset, "__dict__", {}).values()
    try:
        own = copy.deepcopy(dataset, {id(e): e for e in held if isinstance(e, np.memmap)})
    except (TypeError, RuntimeError) as error:
        raise SamestepError(
            f"With split='lanes' each lane reads a copy of the dataset, and that failed: {error}. "
            "Open files and connections in __iter__, and take the pass's number in set_epoch."
        ) from error
    groups, is_web = lanes, _is_web(own, "DataPipeline")
    if is_web and _is_web(source := own.pipeline[0], "SimpleShardList"):
        groups = min(lanes, len(source.urls))
        source.urls = source.urls[lane % groups :: groups]
        source.seed = source.seed and seeds.derive(plan.key, -6)
    elif is_web and not _is_web(source, "ResampledShards"):
        raise SamestepError(
            f"split='lanes' needs a WebDataset of a list of shards, not a {type(source).__name__}."
        )
    pipelines = {id(each): each for each in reachable([own]) if _is_web(each, "DataPipeline")}
    for number, each in enumerate(pipelines.values()):
        _seed_stages(each, seeds.derive(plan.key, -6, lane % groups, number))
    return _Own(own, range(lane % groups, lanes, groups), chooses=not is_web)


def _is_web(value: Any, name: str) -> bool:
    return isinstance(value, getattr(sys.modules.get("webdataset"), name, ()))


def _seed_stages(dataset: Any, key: int) -> None:
    """WebDataset seeds its shuffles from the time. It also refuses a lane without samples."""
    dataset.pipeline = [e for e in dataset.pipeline if getattr(e, "__name__", "") != "check_empty"]
    for number, stage in enumerate(dataset.pipeline):
        seed = seeds.derive(key, number)
        if _is_web(stage, "ResampledShards"):
            stage.deterministic, stage.seed, stage.worker_seed = True, seed, int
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
