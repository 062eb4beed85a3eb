"""The source for an `IterableDataset`.

Every process reads the whole stream and keeps its lanes' samples. That is the only way to get one
order on any number of processes from a source that can't be indexed.
"""

import copy
import itertools
from collections.abc import Callable, Generator
from functools import partial
from typing import Any

from torch.utils.data import default_collate

from samestep import seeds
from samestep.clock import Clock
from samestep.data.batch import Hosting
from samestep.data.indexed import check_options
from samestep.data.loader import Loader, Source
from samestep.errors import SamestepError, notice, require_count
from samestep.partition import share

# How many batches a wrapper may read ahead of training before a save falls back to replaying.
_STATES_KEPT = 16


class Streamed(Source):
    def __init__(
        self,
        dataset: Any,
        hosting: Hosting,
        batch_size: int | None,
        *,
        drop_last: bool = False,
        collate_fn: Callable[[Any], Any] | None = None,
        **options: Any,
    ) -> None:
        require_count("batch_size", batch_size)
        for name in ("shuffle", "sampler", "batch_sampler"):
            if options.pop(name, None):
                raise SamestepError(
                    f"An IterableDataset has its own order, so it takes no {name}. Shuffle inside "
                    "it: the global generators are seeded for each pass."
                )
        check_options(options)
        if options.get("num_workers") and hosting.hosted.start == 0:
            notice("an IterableDataset is read without workers, which would change its order.")
        self._dataset, self._hosting = dataset, hosting
        self._batch_size, self._drop_last = int(batch_size or 0), drop_last
        self._collate = collate_fn or default_collate
        self._seeks = hasattr(dataset, "load_state_dict") and not _loses_its_buffer(dataset)
        self._first_state = self._state()
        # The dataset's state after a number of batches of a pass.
        self.states: dict[tuple[int, int], Any] = {}
        self.length = None
        self.settings = {"batch size": self._batch_size, "drop_last": bool(drop_last)}

    def _state(self) -> Any:
        return copy.deepcopy(self._dataset.state_dict()) if self._seeks else None

    def batches(self, key: int, number: int, start: int) -> Generator[Any, None, None]:
        state = self.states.get((number, start))
        samples = None
        for index in itertools.count(0 if state is None else start):
            with seeds.preserved():
                seeds.seed_all(seeds.derive(key, index))
                if samples is None:
                    samples = self._open(number, self._first_state if state is None else state)
                batch = list(itertools.islice(samples, self._batch_size))
            if not batch or (self._drop_last and len(batch) < self._batch_size):
                return
            if index >= start:
                if self._seeks:
                    self.states[number, index + 1] = self._state()
                    self.states.pop((number, index + 1 - _STATES_KEPT), None)
                    self.states = {k: v for k, v in self.states.items() if k[0] >= number - 1}
                seed = seeds.derive(key, -1, index)
                whole = partial(self._collated, batch, seed)
                yield len(batch), partial(self._parts, batch, seed), whole, None

    def _open(self, number: int, state: Any) -> Any:
        if state is not None:
            self._dataset.load_state_dict(copy.deepcopy(state))
        if callable(set_epoch := getattr(self._dataset, "set_epoch", None)):
            set_epoch(number)
        return iter(self._dataset)

    def _parts(self, batch: list[Any], seed: int) -> list[Any]:
        parts = []
        for lane in self._hosting.filled(len(batch)):
            rows = share(len(batch), self._hosting.lanes, lane)
            parts.append(self._collated(batch[rows.start : rows.stop], seeds.derive(seed, lane)))
        return parts

    def _collated(self, samples: list[Any], seed: int) -> Any:
        seeds.seed_all(seed)
        return self._collate(samples)


def _loses_its_buffer(dataset: Any) -> bool:
    """Hugging Face's state leaves out the samples in a shuffle buffer, so it isn't exact."""
    todo = [getattr(dataset, "_ex_iterable", None)]
    while todo:
        if (step := todo.pop()) is not None:
            if "BufferShuffled" in type(step).__name__:
                return True
            todo += [getattr(step, "ex_iterable", None), *getattr(step, "ex_iterables", ())]
    return False


class StreamedLoader(Loader):
    """When tracked, it saves the dataset's own state, so that a resume needn't replay the pass."""

    def __init__(self, source: Streamed, dataset: Any, clock: Clock, hosting: Hosting) -> None:
        super().__init__(source, dataset, clock, hosting)
        self._streamed = source

    def state_dict(self) -> dict[str, Any]:
        state = super().state_dict()
        return {**state, "dataset": self._streamed.states.get(_where(state))}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        super().load_state_dict(state)
        if state.get("dataset") is not None:
            self._streamed.states[_where(state)] = state["dataset"]


def _where(state: dict[str, Any]) -> tuple[int, int]:
    return state["place"]["passes"] - 1, state["place"]["position"]
