"""Loaders: passes over a dataset in global batches."""

import dis
import functools
import inspect
import itertools
import sys
from collections.abc import Generator, Iterator
from contextlib import closing
from functools import partial
from types import CodeType, FrameType
from typing import Any, NoReturn

from samestep import seeds
from samestep.data.batch import Batch, Keys, LaneAssignment, Source
from samestep.data.indexed import SUBSET
from samestep.data.iterable import Streamed
from samestep.data.order import batch_count
from samestep.errors import SamestepError
from samestep.loop.loader_state import LoaderIterator, LoaderState
from samestep.loop.state import TrainState
from samestep.stopwatch import DATA

_CALLS = ("CALL", "CALL_FUNCTION")
_BOOKKEEPING = ("PRECALL", "PUSH_NULL", "EXTENDED_ARG")


class Loader:
    """What `run.loader` returns. Each `iter` is a pass, and only training moves `position`."""

    def __init__(
        self, source: Source, dataset: Any, train_state: TrainState, assignment: LaneAssignment
    ) -> None:
        self.dataset = dataset
        self._source = source
        self._train_state = train_state
        self._assignment = assignment
        self._most_batches: int | None = None
        # The same after a resume, also for a loader that is made inside a loop.
        context = train_state.context
        self._name = f"{context}loader {train_state.iterators.number(context, 'loader')}"

    @property
    def _place(self) -> LoaderState:
        return self._train_state.iterators.place(self._name)

    @property
    def position(self) -> int:
        """How many batches of the current pass were trained on; 0 between passes."""
        return self._place.shown_position(self._train_state.context)

    @property
    def sampler(self) -> NoReturn:
        raise AttributeError(
            "A loader from run.loader has no sampler to set. Delete the call to set_epoch: each "
            "pass that was trained on is followed by a new shuffle."
        )

    def __len__(self) -> int:
        if self._source.length is None:
            raise TypeError("This loader's source doesn't say how long it is.")
        return self._source.length

    def __iter__(self) -> Iterator[Batch]:
        caller = sys._getframe(1)
        in_generator = bool(caller.f_code.co_flags & inspect.CO_GENERATOR)
        current = LoaderIterator(self._name, self._train_state.context, in_generator)
        if is_next_of_iter(caller):
            # One batch is all that is wanted, so a resume must neither skip nor use up a pass.
            current.made = self._train_state.iterators.tick()
            current.number, current.start = self._place.upcoming(self._source.length)
            return self._iterate(current)
        return self._iterate(current) if self._begin(current) else self._skip()

    def forever(self) -> Iterator[Batch]:
        """Pass after pass, without end."""
        context = self._train_state.context
        cycle = self._train_state.iterators.number(context, f"forever of {self._name}")
        return self._forever(LoaderIterator(self._name, context, cycle=cycle))

    def _forever(self, current: LoaderIterator) -> Iterator[Batch]:
        yield from self._iterate(current) if self._begin(current) else self._skip()

    def _begin(self, current: LoaderIterator) -> bool:
        """False for a pass that had ended when the run was saved."""
        train_state, place, cycles = self._train_state, self._place, current.cycle is not None
        self._check(place.settings)
        if not train_state.context:
            train_state.iterators.count_whole_passes("", before_call=train_state.calls)
        if place.skips(current.context):
            return False
        current.made = train_state.iterators.tick()
        current.follows = place.carried and place.exhausted_at == train_state.now
        # An iterator made anew inside the lead's loop stands in for one that has run out.
        renewed = train_state.iterators.lead(train_state.context) and not (
            current.in_generator or cycles
        )
        if renewed and place.position == self._source.length:
            current.number = place.passes
        else:
            place.begin(current, train_state.replaying, self._source.length)
        return True

    def _skip(self) -> Iterator[Batch]:
        if self._train_state.catching_up:
            self._train_state.seed_after_pass(self._name)
        yield from ()

    def _iterate(self, current: LoaderIterator) -> Iterator[Batch]:
        exhausted = False
        try:
            while (yield from self._once(current)) or current.start or current.cycle is None:
                if current.cycle is None:
                    exhausted = True
                    return
                following = (current.number + 1) * current.read_whole
                current.number, current.start = max(self._place.passes, following), 0
            raise SamestepError(
                "forever() found no batch in this loader. Use a dataset that isn't empty, and with "
                "drop_last a batch_size that is no larger than it."
            )
        finally:
            self._train_state.end_pass(current, exhausted)

    def _once(self, current: LoaderIterator) -> Generator[Batch, None, int]:
        """Goes through the data once, and returns how many batches that gave."""
        index = current.start
        with closing(self._batches(current.number, current.start, current)) as batches:
            while True:
                at_end = index == self._source.length and current.cycle is None
                self._train_state.request_batch(current, index, at_end)
                outer = self._train_state.stopwatch.switch(DATA)
                batch = next(batches, None)
                self._train_state.stopwatch.switch(outer)
                if batch is None:
                    return index - current.start
                current.pending, index = True, index + 1
                yield batch

    def _batches(
        self, number: int, start: int, current: LoaderIterator | None, draws: int | None = None
    ) -> Generator[Batch, None, None]:
        key = seeds.derive(seeds.named(self._train_state.seed, self._name), number)
        keys = Keys(key, key if draws is None else draws)
        length = self._source.settings.get("dataset length")
        extent = "" if length is None else f" with dataset length {length}"
        pass_name = f"{f'pass {number}' if current else 'a pass'} of {self._name}{extent}"
        with closing(self._source.batches(keys, number, start)) as batches:
            left = None if self._most_batches is None else max(0, self._most_batches - start)
            for index, made in enumerate(itertools.islice(batches, left), start):
                trained = on_whole = None
                if current:
                    trained = partial(self._trained, current, number, index)
                    on_whole = partial(self._train_state.note_whole, current, index, trained)
                yield Batch(made, index, pass_name, self._assignment, trained, on_whole)

    def _trained(self, current: LoaderIterator, number: int, index: int) -> None:
        self._place.settings = self._source.settings
        self._train_state.iterators.trained(current, number, index, self._train_state.context)

    def state_dict(self) -> dict[str, Any]:
        place = {**self._place.saved(), "settings": self._source.settings}
        return {"name": self._name, "place": place}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        place = LoaderState(**state["place"])
        if place.passes:
            self._check(place.settings)
            # The name seeds the order, and would shift if the script gained an earlier loader.
            self._name = state["name"]
            # An iterator that was made before `track` holds on to the train state's place.
            if self._place.saved() != place.saved():
                self._train_state.iterators.places[self._name] = place

    def _check(self, saved: dict[str, Any]) -> None:
        now = self._source.settings
        changes = [
            f"{name} was {old!r} and is now {now.get(name)!r}"
            for name, old in saved.items()
            if old != now.get(name) and name != SUBSET
        ]
        if not changes and SUBSET in saved and saved[SUBSET] != now.get(SUBSET, saved[SUBSET]):
            raise SamestepError(
                "This loader's Subset has other samples than the saved one, so a resume would "
                "train on held-out data. Call random_split below samestep.Run or with a seeded "
                "generator, and start a new run folder."
            )
        if changes:
            raise SamestepError(
                f"This loader doesn't match the saved one: {'; '.join(changes)}. Set it back to "
                "resume, or start a new run folder."
            )


def evaluation_pass(loader: Loader, key: int) -> Generator[Batch, None, None]:
    """A whole pass that leaves the loader's place as it is. `key` seeds its augmentation."""
    return loader._batches(loader._place.passes, 0, None, key)


def shorten(loader: Loader, batches: int | None) -> bool:
    """Ends each pass after so many batches, and says whether it may have more."""
    loader._most_batches, length = batches, loader._source.length
    return batches is not None and (length is None or length > batches)


class StreamedLoader(Loader):
    """When tracked, it saves the dataset's own state, so that a resume needn't replay the pass."""

    def __init__(
        self, source: Streamed, dataset: Any, train_state: TrainState, assignment: LaneAssignment
    ) -> None:
        super().__init__(source, dataset, train_state, assignment)
        self._streamed = source

    def __len__(self) -> int:
        """An estimate, as DataLoader's is, so nothing else relies on it."""
        settings = self._streamed.settings
        return batch_count(len(self.dataset), settings["batch size"], settings["drop_last"])

    def state_dict(self) -> dict[str, Any]:
        state = super().state_dict()
        return {**state, "dataset": self._streamed.states.get(_where(state))}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        super().load_state_dict(state)
        if state.get("dataset") is not None:
            self._streamed.states[_where(state)] = state["dataset"]


def _where(state: dict[str, Any]) -> tuple[int, int]:
    return state["place"]["passes"] - 1, state["place"]["position"]


def is_next_of_iter(frame: FrameType) -> bool:
    """Whether the call that `frame` is making is the `iter` of `next(iter(name))`.

    A pass must be placed when it is made, before anything shows what it is for. A preview that
    isn't recognised costs an error after some resumes, and never a wrong one.
    """
    return frame.f_lasti in _offsets(frame.f_code)


@functools.lru_cache(maxsize=256)
def _offsets(code: CodeType) -> frozenset[int]:
    found: set[int] = set()
    steps = [each for each in dis.get_instructions(code) if each.opname not in _BOOKKEEPING]
    for first in range(len(steps) - 3):
        if [each.argval for each in steps[first : first + 2]] == ["next", "iter"]:
            call = next((i for i in range(first, len(steps)) if steps[i].opname in _CALLS), -1)
            if 0 <= call < len(steps) - 1:
                found.update(range(steps[call - 1].offset + 1, steps[call + 1].offset))
    return frozenset(found)
