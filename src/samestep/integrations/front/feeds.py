"""What stands in for a framework's DataLoader: passes that are addressed by epoch and index."""

import itertools
from collections.abc import Callable, Iterator
from contextlib import closing
from functools import partial
from typing import Any

from samestep.base import seeds
from samestep.base.errors import SamestepError
from samestep.comm.membership import Membership
from samestep.data.batch import Batch, Keys, Uses, samples_of
from samestep.data.indexed import WORKER_OPTIONS
from samestep.data.iterable import Streamed
from samestep.data.order import batch_count
from samestep.integrations.front.lazy import LazyBatch
from samestep.integrations.front.sources import ByItem, is_by_item, source_of

# What scripts read of a DataLoader.
_SHOWN = frozenset(
    {"batch_size", "collate_fn", "drop_last", "sampler", "batch_sampler", *WORKER_OPTIONS}
)


class Feed:
    """Each `iter` is the pass that `set_epoch` has named. The next one begins at batch `start`."""

    def __init__(
        self,
        loader: Any,
        name: str,
        membership: Membership,
        lanes: int,
        order_seed: int,
        key: int,
        most_batches: int | None,
        reseed: Callable[[int], None] | None,
        draws: Callable[[], int] | None,
    ) -> None:
        """`reseed` seeds the loop's own generators, so that a resumed callback draws as it did.

        `draws` gives an evaluation's key, so that each has new augmentation.
        """
        self.dataset, self.name = getattr(loader, "dataset", loader), name
        self._loader, self._is_by_item, self._draws = loader, is_by_item(loader), draws
        self._source = source_of(loader, membership, lanes, order_seed)
        self._membership, self._key, self._most = membership, key, most_batches
        self._reseed, self._memory = reseed, None
        self.number = self.start = 0
        # The pass, and how many of its batches have been trained on.
        self.trained = 0, 0
        # The samples of this pass's batches, if someone has asked for them by setting a list.
        self.samples: list[list[int]] | None = None

    def __getattr__(self, name: str) -> Any:
        if name not in _SHOWN:
            raise AttributeError(f"'Feed' object has no attribute {name!r}")
        return getattr(self._loader, name)

    @property
    def can_jump(self) -> bool:
        return not isinstance(self._source, Streamed)

    def set_epoch(self, number: int) -> None:
        self.number = number
        if self._reseed:
            self._reseed(seeds.derive(self._key, number, -1))

    def __len__(self) -> int:
        if (length := self._source.length) is None:
            if not isinstance(self._source, Streamed):
                raise TypeError("This loader's sampler doesn't say how long it is.")
            settings = self._source.settings
            length = batch_count(len(self.dataset), settings["batch size"], settings["drop_last"])
        return min(length, self._most or length)

    def __iter__(self) -> Iterator[LazyBatch]:
        start, self.start = self.start, 0
        return self._pass(start)

    def _pass(self, start: int) -> Iterator[LazyBatch]:
        """Lightning makes the iterator before it names the epoch."""
        source, number = self._source, self.number
        key = seeds.derive(self._key, number)
        if source.memory:
            source.memory.open(number, start, self._memory)
        name, self._memory = f"pass {number} of the {self.name} loader", None
        if self.samples:
            self.samples.clear()
        with closing(
            source.batches(Keys(key, self._draws() if self._draws else key), number, start)
        ) as batches:
            most = self._most and max(0, self._most - start)
            for index, made in enumerate(itertools.islice(batches, most), start):
                uses = Uses(trained=partial(setattr, self, "trained", (number, index + 1)))
                batch = Batch(made, index, name, self._membership, uses)
                if self.samples is not None:
                    items = samples_of(batch, range(batch.size))
                    self.samples.append(
                        source.samples(items) if isinstance(source, ByItem) else items
                    )
                if self._reseed:
                    self._reseed(seeds.derive(key, index))
                yield LazyBatch(batch, self._is_by_item)

    def saved(self) -> dict[str, Any]:
        """Not `state_dict`, which Lightning would take for a loader that resumes by itself."""
        source = self._source
        return {
            "settings": source.settings,
            "trained": self.trained,
            "memory": source.memory.saved() if source.memory else None,
            "dataset": source.states.get(self.trained) if isinstance(source, Streamed) else None,
        }

    def restore(self, state: dict[str, Any], in_mid_pass: bool) -> None:
        """The caller says where to go on, with `set_epoch` and `start`."""
        source, self.trained, self._memory = self._source, state["trained"], state["memory"]
        changes = [
            f"{name} was {old!r} and is now {source.settings.get(name)!r}"
            for name, old in state["settings"].items()
            if old != source.settings.get(name)
        ]
        if changes and in_mid_pass:
            raise SamestepError(
                f"The {self.name} loader doesn't match the checkpoint's, which was saved in "
                f"mid-epoch: {'; '.join(changes)}. The batch size here is a lane's times `lanes`. "
                "Set it back, or resume from the end of an epoch."
            )
        if source.memory and in_mid_pass:
            number = self.trained[0]
            source.memory.require_no_other(seeds.derive(self._key, number), number)
        if isinstance(source, Streamed) and state["dataset"] is not None:
            source.states[self.trained] = state["dataset"]
