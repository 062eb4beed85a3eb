"""The source for `split="lanes"`, where each lane reads its own shards of a stream.

The lanes give a part each, in turn, and a batch is the next `lanes` parts. While all have samples,
no part leaves its process. Once some have run out, the others' parts fill their places.
"""

import threading
from collections import deque
from collections.abc import Callable, Generator, Iterator
from contextlib import ExitStack, closing
from functools import partial
from itertools import count
from typing import Any, NamedTuple, NoReturn

import torch
from torch.utils.data import DataLoader, default_collate

from samestep.base import codec
from samestep.base.errors import SamestepError
from samestep.comm import values
from samestep.comm.communicator import Communicator, NotJoinedError
from samestep.comm.membership import Membership
from samestep.data.batch import Keys, Made, Parts, Source
from samestep.data.copies import PassSettings, order_of
from samestep.data.indexed import WORKER_OPTIONS
from samestep.data.iterable import check_stream, forget_old, mention_reading_again, unseeded
from samestep.data.owned import LanePart, Place, Turns
from samestep.data.workers import follow_parent, unchanged, with_context

_ORDER = "the checksum of the shards' order and the shuffle's seed"
_ALL_MUST_READ = (
    "With split='lanes' the processes agree on each batch, so all must read the loader, on the "
    "thread that made it. Move this out of any `if run.is_main`, and prefetch with num_workers."
)


class _Position(NamedTuple):
    """Between two batches: the lanes that have more, in order, and the hosted ones' places."""

    queue: list[int]
    places: dict[int, Place]


class _Taken(NamedTuple):
    lane: int
    size: int
    # Only on the lane's own process.
    values: Any


class _Reading:
    """One pass. Its readers stand before batch `index`, and are those of one `generation`."""

    def __init__(self, keys: Keys, number: int) -> None:
        self.keys, self.number, self.stack = keys, number, ExitStack()
        self.queue: deque[int] = deque()
        self.places: dict[int, Place] = {}
        self.readers: dict[int, Iterator[LanePart]] = {}
        self.index = self.generation = -1

    def close(self) -> None:
        self.index, self.readers = -1, {}
        self.stack.close()


class ByLanes(Source):
    length = None

    def __init__(
        self,
        dataset: Any,
        membership: Membership,
        comm: Communicator,
        batch_size: int | None,
        *,
        drop_last: bool = False,
        collate_fn: Callable[[Any], Any] | None = None,
        **options: Any,
    ) -> None:
        if options.pop("transform", None):
            _refuse_whole()
        size, lanes = check_stream(dataset, batch_size, options), membership.lanes
        if size % lanes:
            raise SamestepError(
                f"With split='lanes', batch_size must be a multiple of {lanes}, not {size}."
            )
        self._membership, self._comm, self._thread = membership, comm, threading.get_ident()
        collate = collate_fn or default_collate
        self._plan = partial(PassSettings, dataset, lanes, size // lanes, drop_last, collate)
        self._drop_last, self._workers = drop_last, options.pop("num_workers", 0)
        self._start_worker = partial(_start_worker, options.pop("worker_init_fn", None))
        kept = WORKER_OPTIONS - {"persistent_workers"}
        self._options = {name: value for name, value in options.items() if name in kept}
        self._fault = ""
        # By pass and number of batches read.
        self._positions: dict[tuple[int, int], _Position] = {}
        self.settings = {
            "batch size": size,
            "drop_last": bool(drop_last),
            "split": f"{lanes} lanes",
            _ORDER: order_of(dataset),
        }

    def batches(self, keys: Keys, number: int, start: int) -> Generator[Made, None, None]:
        reading = _Reading(keys, number)
        with closing(reading):
            for index in count(start):
                self._require_own_thread()
                if not (dealt := self._comm.attempts.repeat(partial(self._at, reading, index))):
                    return
                sizes, first = dealt[0], {self._membership.generation: dealt[1]}
                parts = partial(self._parts, reading, index, first)
                yield Made(sum(sizes), parts, _refuse_whole, None, sizes)

    def _parts(self, reading: "_Reading", index: int, first: dict[int, list[Any]]) -> Parts:
        """If the lanes have been dealt out anew, every process calls this, and reads again."""
        if (parts := first.pop(self._membership.generation, None)) is None:
            dealt = self._at(reading, index)
            assert dealt
            parts = dealt[1]
        return Parts(parts, {}, self._fault)

    def _at(self, reading: "_Reading", index: int) -> tuple[list[int], list[Any]] | None:
        """Batch `index`: each lane's size, and the hosted lanes' parts. None after the last."""
        if (reading.index, reading.generation) != (index, self._membership.generation):
            self._seek(reading, index)
        while True:
            taken = self._take(reading.queue, reading.readers, reading.places, not reading.index)
            if len(taken) < (self._membership.lanes if self._drop_last else 1):
                return None
            reading.index += 1
            if reading.index > index:
                position = _Position(list(reading.queue), dict(reading.places))
                self._note(reading.number, reading.index, position)
                return self._deal(taken)

    def _seek(self, reading: "_Reading", start: int) -> None:
        """To batch `start`; or to the first, if some lane can't seek."""
        reading.close()
        membership = self._membership
        saved = self._positions.get((reading.number, start)) if start else None
        if saved and not all(e in saved.places for e in saved.queue if e in membership.held):
            saved = None
        orders, can_seek = zip(*self._together((self.settings[_ORDER], bool(saved))), strict=True)
        if len(set(orders)) > 1:
            raise SamestepError(
                "The processes have the stream's shards in different orders, so the lanes would "
                "repeat some and lose others. Give shuffle a seed, and sort the list of files."
            )
        if start and not all(can_seek):
            saved = None
            if self._comm.rank == 0:
                mention_reading_again(start)
        reading.queue = deque(saved.queue if saved else range(membership.lanes))
        held = [lane for lane in reading.queue if lane in membership.held]
        reading.places = {lane: saved.places[lane] if saved else Place() for lane in held}
        hosted = {k: v for k, v in reading.places.items() if k in membership.hosted}
        plan = self._plan(reading.keys.draws, reading.number)
        reading.readers = self._open(plan, hosted, reading.stack)
        reading.index, reading.generation = start if saved else 0, membership.generation

    def _open(
        self, plan: PassSettings, places: dict[int, Place], stack: ExitStack
    ) -> dict[int, Iterator[LanePart]]:
        """By lane. Lanes that share a worker share its iterator, which serves them in turn."""
        readers: dict[int, Iterator[LanePart]] = {}
        for worker in range(groups := min(len(places), self._workers or 1)):
            turns = Turns(plan, own := list(places.items())[worker::groups])
            reader = stack.enter_context(closing(self._read(turns)))
            next(reader)  # so that all workers begin now
            readers |= {lane: reader for lane, _ in own}
        return readers

    def _read(self, turns: Turns) -> Generator[Any, None, None]:
        source: Any = turns
        if self._workers:
            own: dict[str, Any] = {
                "worker_init_fn": self._start_worker,
                "generator": torch.Generator(),
            }
            options = with_context(own | self._options)
            source = DataLoader(turns, None, num_workers=1, collate_fn=unchanged, **options)
        parts = iter(source)
        yield None
        yield from parts

    def _take(
        self,
        queue: deque[int],
        readers: dict[int, Iterator[LanePart]],
        places: dict[int, Place],
        is_first: bool,
    ) -> list[_Taken]:
        """The next batch's parts. It takes one all-gather, unless some lane has run out."""
        taken: list[_Taken] = []
        while asked := min(len(queue), self._membership.lanes - len(taken)):
            lanes = [queue.popleft() for _ in range(asked)]
            mine = {lane: next(readers[lane]) for lane in lanes if lane in readers}
            places |= {lane: part.after for lane, part in mine.items()}
            compares = is_first and not taken
            for part in mine.values() if compares else ():  # now, and not when a lane runs out
                codec.pack(part.values, "With split='lanes' a part may have to move. This one", [])
            told = [(k, v.size, v.suspect, v.is_unseeded) for k, v in mine.items()]
            heard = {lane: rest for each in self._together(told) for lane, *rest in each}
            if self._membership.is_mirrored:
                after = [(lane, *part.after) for lane, part in mine.items()]
                for theirs in values.gather(self._comm, after, "a stream's places"):
                    places |= {lane: Place(*rest) for lane, *rest in theirs if lane not in mine}
            if any(each[2] for each in heard.values()):
                self._fault = unseeded(self._plan.args[0])
            _refuse_repeats({k: v[1] for k, v in sorted(heard.items()) if v[0] and v[1]})
            for lane in (each for each in lanes if heard[each][0]):
                queue.append(lane)
                taken.append(
                    _Taken(lane, heard[lane][0], mine[lane].values if lane in mine else None)
                )
        return taken

    def _deal(self, taken: list[_Taken]) -> tuple[list[int], list[Any]]:
        """Each lane's size, and the hosted lanes' parts. A lane keeps its own part if it can."""
        slots: dict[int, _Taken] = {}
        spare = [e for e in taken if e.lane >= len(taken) or slots.setdefault(e.lane, e) is not e]
        free = [slot for slot in range(len(taken)) if slot not in slots]
        moved, hosted = dict(zip(free, spare, strict=True)), self._membership.hosted
        parts = {slot: each.values for slot, each in slots.items()}
        if moved:  # also on one process, so that a part comes out the same on any number
            mine = {slot: each.values for slot, each in moved.items() if each.lane in hosted}
            for theirs in values.gather(self._comm, mine, "a stream's last parts"):
                parts |= theirs
        sizes = [(slots | moved)[slot].size for slot in range(len(taken))]
        return sizes, [parts[slot] for slot in self._membership.filled(len(taken))]

    def _require_own_thread(self) -> None:
        if threading.get_ident() != self._thread:
            raise SamestepError(_ALL_MUST_READ)

    def _together(self, payload: Any) -> list[Any]:
        try:
            return self._comm.together("read a stream", payload)
        except NotJoinedError:
            raise SamestepError(_ALL_MUST_READ) from None

    def _note(self, number: int, index: int, position: _Position) -> None:
        if all(
            position.places[e].state is not None for e in position.queue if e in position.places
        ):
            self._positions[number, index] = position
        forget_old(self._positions, number, index)

    def gather_position(self, where: tuple[int, int]) -> dict[str, Any] | None:
        """Every process calls this. It gives every lane's place, if all can seek."""
        mine = self._positions.get(where)
        hosted = (e for e in mine.places.items() if e[0] in self._membership.hosted) if mine else ()
        own: Any = mine and (mine.queue, [(lane, *each) for lane, each in hosted])
        if not all(everyone := values.gather(self._comm, own, "save")):
            return None
        return {"queue": everyone[0][0], "places": sorted(e for _, own in everyone for e in own)}

    def load_position(self, where: tuple[int, int], saved: dict[str, Any]) -> None:
        places = {lane: Place(*each) for lane, *each in saved["places"]}
        self._positions[where] = _Position(saved["queue"], places)


def _start_worker(own: Callable[[int], None] | None, worker: int) -> None:
    follow_parent()
    if own:
        own(worker)


def _refuse_repeats(checksums: dict[int, int]) -> None:
    first: dict[int, int] = {}
    for lane, each in checksums.items():
        if first.setdefault(each, lane) != lane:
            raise SamestepError(
                f"Lanes {first[each]} and {lane} begin with the same sample. With split='lanes' "
                "the dataset chooses its own shards, in __iter__:\n"
                "    lane = samestep.lane()\n"
                "    for path in self.paths[lane.index :: lane.count]:\n"
                "One that has asked for its lane in this way may begin as it likes."
            )


def _refuse_whole() -> NoReturn:
    raise SamestepError(
        "With split='lanes' no process has a whole batch, so there is no batch.whole() and no "
        "transform. Use collate_fn, which sees one lane's samples."
    )
