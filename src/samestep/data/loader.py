"""Loaders: passes over a dataset in global batches."""

import inspect
import itertools
import sys
from abc import ABC, abstractmethod
from collections.abc import Callable, Generator, Iterator
from dataclasses import asdict, replace
from functools import partial
from typing import Any

from samestep import seeds
from samestep.clock import Clock, Pass, Place
from samestep.data.batch import Batch, Hosting
from samestep.errors import SamestepError


class Source(ABC):
    """Makes the batches of any pass, from any place in it."""

    # What fixes the order of the samples. A resume refuses a change to these.
    settings: dict[str, Any]
    # Batches in a pass, if that is known.
    length: int | None

    @abstractmethod
    def batches(
        self, key: int, number: int, start: int
    ) -> Generator[tuple[int, Callable[[], list[Any]], Callable[[], Any], Any], None, None]:
        """For each batch: its size, what reads its parts and its whole, and its sample indices."""


class Loader:
    """What `run.loader` returns. Each `iter` is a pass, and only training moves `position`."""

    def __init__(self, source: Source, dataset: Any, clock: Clock, hosting: Hosting) -> None:
        self.dataset = dataset
        self._source = source
        self._clock = clock
        self._hosting = hosting
        self._name = clock.name_loader()

    @property
    def _place(self) -> Place:
        if self._name not in self._clock.places:
            self._clock.places[self._name] = Place()
        return self._clock.places[self._name]

    @property
    def position(self) -> int:
        """How many batches of the current pass were trained on; 0 between passes."""
        return self._place.shown_position(self._clock.context)

    def __len__(self) -> int:
        if self._source.length is None:
            raise TypeError("This loader's source doesn't say how long it is.")
        return self._source.length

    def __iter__(self) -> Iterator[Batch]:
        in_generator = sys._getframe(1).f_code.co_flags & inspect.CO_GENERATOR
        current = self._place.begin(self._clock.context, bool(in_generator), self._source.length)
        return self._iterate(current) if current else iter(())

    def forever(self) -> Iterator[Batch]:
        """Pass after pass, without end."""
        while True:
            empty = self.position == 0
            for batch in self:
                empty = False
                yield batch
            if empty:
                raise SamestepError(
                    "forever() found no batch in this loader. Use a dataset that isn't empty, "
                    "and with drop_last a batch_size that is no larger than it."
                )

    def _iterate(self, current: Pass) -> Iterator[Batch]:
        clock, place = self._clock, self._place
        self._check(place.settings)
        batches = self._batches(current.number, current.start, current)
        exhausted = False
        try:
            for index in itertools.count(current.start):
                clock.request_batch(current, index, index == self._source.length)
                batch = next(batches, None)
                if batch is None:
                    exhausted = True
                    return
                yield batch
        finally:
            place.end(current, exhausted, clock.now)
            clock.listener.moved()
            batches.close()

    def _batches(
        self, number: int, start: int, current: Pass | None
    ) -> Generator[Batch, None, None]:
        key = seeds.derive(seeds.named(self._clock.seed, self._name), number)
        made = self._source.batches(key, number, start)
        length = self._source.settings.get("dataset length")
        extent = "" if length is None else f" with dataset length {length}"
        try:
            for index, (size, parts, whole, samples) in enumerate(made, start):
                origin = f"batch {index} of pass {number} of {self._name}{extent}"
                trained = partial(self._trained, current, index) if current else None
                yield Batch(size, index, origin, self._hosting, parts, whole, trained, samples)
        finally:
            made.close()

    def _trained(self, current: Pass, index: int) -> None:
        place = self._place
        place.settings = self._source.settings
        place.trained(current, index, self._clock.context)

    def state_dict(self) -> dict[str, Any]:
        place = replace(self._place, settings=self._source.settings)
        return {"name": self._name, "place": asdict(place)}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        place = Place(**state["place"])
        if place.passes:
            self._check(place.settings)
            # The name seeds the order, and would shift if the script gained an earlier loader.
            self._name = state["name"]
            self._clock.places[self._name] = place

    def _check(self, saved: dict[str, Any]) -> None:
        now = self._source.settings
        changes = [
            f"{name} was {old!r} and is now {now.get(name)!r}"
            for name, old in saved.items()
            if old != now.get(name)
        ]
        if changes:
            raise SamestepError(
                f"This loader doesn't match the saved one: {'; '.join(changes)}. Set it back to "
                "resume, or start a new run folder."
            )


def evaluation_pass(loader: Loader) -> Generator[Batch, None, None]:
    """A whole pass that is no request, and leaves the loader's place as it is."""
    return loader._batches(loader._place.passes, 0, None)
