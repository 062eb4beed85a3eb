"""Loaders: passes over a dataset in global batches."""

import itertools
import sys
from collections.abc import Generator, Iterator
from contextlib import ExitStack, closing
from functools import partial
from typing import Any, NoReturn

from torch.utils.data import IterableDataset

from samestep.base import seeds
from samestep.base.errors import SamestepError
from samestep.base.stopwatch import DATA
from samestep.comm.communicator import Communicator
from samestep.comm.membership import Membership
from samestep.data.batch import Batch, Keys, Made, Source, Uses
from samestep.data.by_lanes import ByLanes
from samestep.data.indexed import SUBSET, Indexed
from samestep.data.iterable import Streamed
from samestep.data.order import batch_count
from samestep.position.passes import LoaderState, Pass, Spot
from samestep.position.state import TrainState
from samestep.state.tracked import BatchSequence


class Loader(BatchSequence):
    """What `run.loader` returns. Each `iter` is a pass, and only training moves `position`."""

    def __init__(
        self, source: Source, dataset: Any, position: TrainState, membership: Membership
    ) -> None:
        self.dataset = dataset
        self._source = source
        self._position, self._iterators = position, position.iterators
        self._membership = membership
        self._most_batches: int | None = None
        self._name = self._iterators.new_name()
        self._is_checked = False

    @property
    def _place(self) -> LoaderState:
        return self._iterators.places[self._name]

    @property
    def name(self) -> str:
        return self._name

    @property
    def position(self) -> int:
        """How many batches of the current pass were trained on; 0 between passes."""
        return self._iterators.position(self._name)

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
        return self._iterate(self._begin(cycles=False))

    def forever(self) -> Iterator[Batch]:
        """Pass after pass, without end."""
        return self._iterate(self._begin(cycles=True))

    def _begin(self, cycles: bool) -> Pass:
        place = self._place
        if not self._is_checked:
            self._is_checked = True
            self._check(place.settings)
            if place.passes and self._source.memory:
                self._source.memory.require_no_other(self._keys(0).order, place.passes)
        if self._source.memory:
            self._iterators.memories[self._name] = self._source.memory
        return self._iterators.begin(self._name, cycles, self._source.length)

    def _iterate(self, current: Pass) -> Iterator[Batch]:
        iterators, stopwatch = self._iterators, self._position.stopwatch
        exhausted, following, is_finalizing = False, None, sys.is_finalizing
        with ExitStack() as reading:
            try:
                while spot := iterators.request(current):
                    outer = stopwatch.switch(DATA)
                    if spot != following:
                        reading.close()
                        source = reading.enter_context(closing(self._read(*spot, current)))
                    made = next(source, None)
                    stopwatch.switch(outer)
                    following = spot[0], spot[1] + 1
                    if made:
                        yield self._batch(made, spot, current)
                    elif not current.cycles:
                        break
                    elif not spot[1]:
                        raise SamestepError(
                            "forever() found no batch in this loader. Use a dataset that isn't "
                            "empty, and with drop_last a batch_size that is no larger than it."
                        )
                    else:
                        after = (current.number + 1) * current.read_whole
                        current.number, current.index = max(self._place.passes, after), 0
                exhausted = True
            finally:
                if not is_finalizing():  # the run has ended by then, and modules are half gone
                    iterators.end(current, exhausted)

    def _keys(self, number: int, draws: int | None = None) -> Keys:
        key = seeds.derive(seeds.named(self._position.seed, self._name), number)
        return Keys(key, key if draws is None else draws)

    def _read(
        self, number: int, start: int, current: Pass | None, draws: int | None = None
    ) -> Generator[Made, None, None]:
        if current and (memory := self._source.memory):
            memory.open(number, start, self._place.memory)
            if not self._position.catching_up:
                self._place.memory = None
        with closing(self._source.batches(self._keys(number, draws), number, start)) as batches:
            left = None if self._most_batches is None else max(0, self._most_batches - start)
            yield from itertools.islice(batches, left)

    def _pass_name(self, number: int | None) -> str:
        length = self._source.settings.get("dataset length")
        extent = "" if length is None else f" with dataset length {length}"
        return f"{'a pass' if number is None else f'pass {number}'} of {self._name}{extent}"

    def _batch(self, made: Made, spot: Spot, current: Pass) -> Batch:
        trained = partial(self._trained, current, spot, *self._iterators.hand_out(current, spot))
        whole = partial(self._iterators.note_whole, current, spot[1], trained)
        uses = Uses(trained, whole)
        return Batch(made, spot[1], self._pass_name(spot[0]), self._membership, uses)

    def _trained(self, current: Pass, *request: Any) -> None:
        self._place.settings = self._source.settings
        self._iterators.trained(current, *request)

    def state_dict(self) -> dict[str, Any]:
        place = self._place
        where = {"passes": place.passes, "position": place.position, "open": place.is_in_pass}
        return {"name": self._name, "place": {"settings": self._source.settings, **where}}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        saved = state["place"]
        if saved["passes"]:
            self._check(saved["settings"])
            # The name seeds the order, and would shift if the script gained an earlier loader.
            self._name = state["name"]
            if self._place.passes < saved["passes"] or not self._position.target:
                self._iterators.places[self._name] = LoaderState.at(saved)

    def _check(self, saved: dict[str, Any]) -> None:
        now = self._source.settings
        changes = [
            f"{name} was {old!r} and is now {now.get(name)!r}"
            for name, old in {"split": None, **saved}.items()
            if saved and old != now.get(name) and name != SUBSET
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
    with closing(loader._read(loader._place.passes, 0, None, key)) as batches:
        for index, made in enumerate(batches):
            yield Batch(made, index, loader._pass_name(None), loader._membership, Uses())


def source_of(loader: Loader) -> Source:
    return loader._source


def shorten(loader: Loader, batches: int | None) -> bool:
    """Ends each pass after so many batches, and says whether it may have more."""
    loader._most_batches, length = batches, loader._source.length
    return batches is not None and (length is None or length > batches)


class _OfAStream(Loader):
    def __len__(self) -> int:
        """An estimate, as DataLoader's is, so nothing else relies on it."""
        settings = self._source.settings
        return batch_count(len(self.dataset), settings["batch size"], settings["drop_last"])


class StreamedLoader(_OfAStream):
    """When tracked, it saves the dataset's own state, so that a resume needn't replay the pass."""

    def __init__(
        self, source: Streamed, dataset: Any, position: TrainState, membership: Membership
    ) -> None:
        super().__init__(source, dataset, position, membership)
        self._streamed = source

    def state_dict(self) -> dict[str, Any]:
        state = super().state_dict()
        return {**state, "dataset": self._streamed.states.get(_where(state))}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        super().load_state_dict(state)
        if state.get("dataset") is not None:
            self._streamed.states[_where(state)] = state["dataset"]


class ByLanesLoader(_OfAStream):
    """When tracked, it saves each lane's place in its own shards."""

    def __init__(
        self, source: ByLanes, dataset: Any, position: TrainState, membership: Membership
    ) -> None:
        super().__init__(source, dataset, position, membership)
        self._by_lanes, self._gathered = source, dict[tuple[int, int], Any]()

    def gather_state(self) -> None:
        """Every process calls this before a save."""
        where = _where(super().state_dict())
        self._gathered = {where: self._by_lanes.gather_position(where)}

    def state_dict(self) -> dict[str, Any]:
        state = super().state_dict()
        return {**state, "lanes": self._gathered.get(_where(state))}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        super().load_state_dict(state)
        if state.get("lanes"):
            self._by_lanes.load_position(_where(state), state["lanes"])


def _where(state: dict[str, Any]) -> tuple[int, int]:
    return state["place"]["passes"] - 1, state["place"]["position"]


def loader_for(
    dataset: Any,
    batch_size: int | None,
    options: dict[str, Any],
    position: TrainState,
    membership: Membership,
    comm: Communicator,
) -> Loader:
    """For `run.loader`, whose other arguments are the `options`."""
    shared = dataset, position, membership
    if (split := options.pop("split", None)) is not None:
        if split != "lanes" or not isinstance(dataset, IterableDataset):
            raise SamestepError(
                f"split takes 'lanes', for an IterableDataset; not {split!r} for a "
                f"{type(dataset).__name__}. One that is read by index needs no split."
            )
        by_lanes = ByLanes(dataset, membership, comm, batch_size, **options)
        return ByLanesLoader(by_lanes, *shared)
    if isinstance(dataset, IterableDataset):
        streamed = Streamed(dataset, membership, batch_size, **options)
        return StreamedLoader(streamed, *shared)
    source = Indexed(dataset, membership, batch_size, **options)
    return Loader(source, *shared)
