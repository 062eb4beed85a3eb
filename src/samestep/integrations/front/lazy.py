"""The batch that a framework's loop and callbacks hold."""

import sys
from collections.abc import Iterator
from typing import Any, NoReturn

from samestep.base import compat, sites
from samestep.base.errors import SamestepError
from samestep.base.nests import leaves, map_leaves
from samestep.data.batch import Batch, describe
from samestep.lanes.lane import lane


class LazyBatch:
    """What the framework's loop and callbacks hold. It acts as the whole batch, read on first use.

    Its own names begin with `samestep`, since any other may be the batch's.
    """

    def __init__(self, batch: Batch, is_by_item: bool) -> None:
        self.samestep_batch, self._is_by_item = batch, is_by_item
        self._read: list[Any] = []

    def samestep_samples(self, part: Any) -> int:
        """In a lane."""
        return rows_of(part) if self._is_by_item else lane().size

    def samestep_whole(self) -> Any:
        if not self._read:
            whole = self.samestep_batch.whole()
            self._read = [whole, _signs(whole)]
        return self._read[0]

    def samestep_require_unchanged(self) -> None:
        if self._read and _signs(self._read[0]) != self._read[1]:
            self._refuse_edit()

    def _refuse_edit(self, *_: object) -> NoReturn:
        raise SamestepError(
            "A hook or a callback has changed the batch, which the lanes wouldn't see: each reads "
            "its own part. Make that change in collate_fn or in the step itself. Or run the stock "
            "script with `samestep run --ranks`."
        )

    __setitem__ = _refuse_edit

    @property  # type: ignore[misc]
    def __class__(self) -> type:
        """For the script's `isinstance`. A library's must not read the batch, or take it apart."""
        frame = sys._getframe(1)
        while frame.f_back and frame.f_code.co_name in ("__instancecheck__", "is_tensor"):
            frame = frame.f_back
        return type(self.samestep_whole() if sites.is_script(frame.f_code.co_filename) else self)

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_"):
            raise AttributeError(name)
        return getattr(self.samestep_whole(), name)

    def __getitem__(self, key: Any) -> Any:
        return self.samestep_whole()[key]

    def __iter__(self) -> Iterator[Any]:
        yield from self.samestep_whole()

    def __len__(self) -> int:
        return len(self.samestep_whole())

    def __bool__(self) -> bool:
        return True

    def __repr__(self) -> str:
        return f"<{describe(self.samestep_batch)}>"

    @classmethod
    def __torch_function__(cls, func: Any, _: Any, args: Any = (), kwargs: Any = None) -> Any:
        args, kwargs = map_leaves(cls.samestep_whole, (args, kwargs or {}), is_lazy)
        return func(*args, **kwargs)


def is_lazy(value: object) -> bool:
    return isinstance(value, LazyBatch)


def lazy_ones(batch: Any) -> list[LazyBatch]:
    """Several loaders' batches come as a nest."""
    return leaves(batch, is_lazy)


def _signs(whole: Any) -> list[tuple[int, int]]:
    found = leaves(whole)
    return [(id(each), 0 if each.is_inference() else compat.version(each)) for each in found]


def rows_of(batch: Any) -> int:
    """A ready batch's samples, by its first tensor."""
    return next((len(each) for each in leaves(batch) if each.dim()), 1)
