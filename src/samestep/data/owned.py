"""One lane's own shards of a stream, and the parts that it reads from them."""

import copy
import os
from collections import deque
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from typing import Any, NamedTuple

from torch.utils.data import IterableDataset

from samestep.base import compat, seeds
from samestep.base.digests import checksum
from samestep.data.copies import PassSettings, copy_for
from samestep.data.iterable import Cursor, can_seek, maps_batches, seeks_wrongly
from samestep.data.reachable import Seeder
from samestep.data.reader import as_in_a_worker
from samestep.lanes.lane import Lane, current
from samestep.lanes.process_group import View
from samestep.lanes.world import lanes_as_ranks
from samestep.trace.hashes import of_samples

# So many lanes read their first part twice. One part may be too short to show a shuffle.
_READ_TWICE = 4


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
    # Whether another reading, under the same seeds, gave other samples.
    is_unseeded: bool = False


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


def _parts(plan: PassSettings, lane: int, place: Place) -> Iterator[LanePart]:
    seeder, (dataset, sharers, steps, chooses) = Seeder(plan.collate), copy_for(plan, lane)
    key, count = seeds.derive(plan.key, -5, sharers[0]), plan.rows * len(sharers)
    reading = partial(_reading_as, lane, plan.lanes, is_rank=chooses)

    def opened(copied: Any, state: Any) -> Cursor:
        if state is None and can_seek(copied, steps):
            state = copy.deepcopy(copied.state_dict())
        return Cursor(copied, key, plan.number, state, opening_key=plan.key)

    def anew(state: Any) -> Cursor:
        return opened(copy_for(plan, lane).dataset, state)

    with reading():
        cursor = opened(dataset, place.state)
    notes_draws = maps_batches(steps)
    while not place.has_ended:
        with reading():
            read, suspect = cursor.read(place.parts, count, notes_draws), 0
            is_unseeded = False
            if chooses and not place.parts:
                suspect = 0 if current.has_asked else checksum(read[:1])
                if lane < _READ_TWICE and not plan.number:
                    is_unseeded = of_samples(read) != of_samples(anew(None).read(0, count))
                cursor.has_drawn = cursor.state is not None and seeks_wrongly(anew, count)
            samples = read[sharers.index(lane) :: len(sharers)]
            if len(samples) < (plan.rows if plan.drop_last else 1):
                break
            with seeds.preserved(), seeder.reading(key):
                seed = seeds.derive(key, -1, place.parts, lane)
                values = seeder.call("collate", seed, plan.collate, samples)
        place = Place(
            place.parts + 1, None if cursor.has_drawn else cursor.state, len(read) < count
        )
        yield LanePart(len(samples), values, place, suspect, is_unseeded)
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
