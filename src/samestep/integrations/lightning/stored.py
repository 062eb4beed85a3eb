"""Attributes in which a hook has stored the rank or the world size, as `setup` often does.

A hook has the process's rank and the number of lanes. A step, or a hook that combines results, has
others. So such an attribute answers as the trainer would at the time when it is read.
"""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from types import FrameType, FunctionType
from typing import Any, NamedTuple

import torch

from samestep.base import patches, sites
from samestep.base.errors import SamestepError
from samestep.integrations.front import Front, by_class, current, view
from samestep.integrations.lightning import sources
from samestep.integrations.lightning.sources import RANK, SIZE


class Mark(NamedTuple):
    figure: str
    # Whether it is the figure itself, and not something that was made from it.
    is_plain: bool
    site: str
    # See `sources.Assigned`.
    given: tuple[tuple[Any, bool], ...] = ()


def _holders(trainer: Any) -> dict[str, Any]:
    modules = {f"model.{name}": each for name, each in trainer.lightning_module.named_modules()}
    return {**modules, **by_class(trainer.callbacks), "datamodule": trainer.datamodule}


class Stored:
    def __init__(self, front: Front, ask: Callable[[str], int]) -> None:
        """`ask` gives a figure as it is now."""
        self._front, self._ask = front, ask
        # By an object's id and the attribute. It holds the object, so that the id stays its own.
        self._marks: dict[tuple[int, str], tuple[Any, Mark]] = {}
        self._watched: dict[tuple[type, str], patches.Applied] = {}

    @contextmanager
    def watching(self) -> Iterator[None]:
        """For a run's life. Another trainer's run may come between two of those."""
        for (_, name), (holder, _) in self._marks.items():
            self._watch(type(holder), name)
        try:
            yield
        finally:
            while self._watched:
                self._watched.popitem()[1].undo()

    @staticmethod
    def targets(figure: str, frames: list[FrameType]) -> Iterator[tuple[Any, str, Mark]]:
        """For `mark`, after the hook. These frames are reading the figure."""
        for frame in frames:
            site = sites.describe((frame.f_code.co_filename, frame.f_lineno))
            names = tuple((each, True) for each in sources.SPELLINGS[figure])
            for each in sources.assigned(frame.f_code, frame.f_lineno, names):
                if (holder := frame.f_locals.get(each.owner)) is not None:
                    yield (
                        holder,
                        each.name,
                        Mark(figure, each.is_plain, site, (*each.given.items(),)),
                    )

    def mark(self, holder: Any, name: str, mark: Mark) -> None:
        held = getattr(holder, "__dict__", {})
        value = held.get(name, held.get("_modules", {}).get(name))
        # What is scaled by the size is right for the lanes, and stays as it is.
        is_size = type(value) is int and (mark.is_plain or value == self._front.lanes)
        if callable(value):
            self._mark_inside(value, mark)
        elif is_size or (mark.figure == RANK and value is not None):
            self._marks[id(holder), name] = holder, mark
            self._watch(type(holder), name)

    def _mark_inside(self, made: Any, mark: Mark) -> None:
        """A loss or a layer, whose constructor was given the figure."""
        inits = (vars(kind).get("__init__") for kind in type(made).__mro__)
        codes = [each.__code__ for each in inits if isinstance(each, FunctionType)]
        by_position = dict(enumerate(codes[0].co_varnames[1:])) if codes else {}
        names = tuple((by_position.get(key, key), is_plain) for key, is_plain in mark.given)
        for each in (each for code in codes for each in sources.assigned(code, 0, names)):
            if each.owner == "self":
                inner = mark._replace(is_plain=each.is_plain, given=(*each.given.items(),))
                self.mark(made, each.name, inner)

    def find_sizes(self, trainer: Any) -> None:
        """The script may have given a constructor the world size."""
        for name, each in _holders(trainer).items():
            size = getattr(each, "__dict__", {}).get(SIZE)
            if type(size) is int and size == self._front.lanes:
                self.mark(each, SIZE, Mark(SIZE, True, name))

    def _watch(self, kind: type, name: str) -> None:
        if (kind, name) in self._watched:
            return
        default = [getattr(kind, name)] if hasattr(kind, name) else []

        def get(holder: Any) -> Any:
            if name in vars(holder):
                return self._read(holder, name)
            if default and isinstance(default[0], property):  # a base class's, of this kind
                return default[0].__get__(holder)
            if default:
                return default[0]
            raise AttributeError(name)

        def put(holder: Any, value: Any) -> None:
            if not current.running:
                self._marks.pop((id(holder), name), None)
            vars(holder)[name] = value

        watch = property(get, put, lambda holder: vars(holder).__delitem__(name))
        self._watched[kind, name] = patches.on_the_script_s_class(kind, name, watch)

    @torch.compiler.disable  # type: ignore[untyped-decorator]
    def _read(self, holder: Any, name: str) -> Any:
        value, (_, mark) = vars(holder)[name], self._marks.get((id(holder), name), (None, None))
        if mark is None or not view() or self._front.lanes == 1:
            return value
        now = self._ask(mark.figure)
        if mark.is_plain:
            return now
        if current.running if mark.figure == RANK else now != value:
            raise SamestepError(
                f"{type(holder).__name__}.{name} was made from the {mark.figure.replace('_', ' ')} "
                f"at {mark.site}, in a hook that runs once for all lanes. That is another figure "
                "here. Compute it where you use it, from self.global_rank or "
                f"self.trainer.world_size. {sources.RANKS}"
            )
        return value

    def saved(self, trainer: Any) -> list[tuple[str, str, tuple[Any, ...]]]:
        """A resume doesn't repeat an epoch's hooks."""
        names = {id(each): name for name, each in _holders(trainer).items()} if self._marks else {}
        marks = self._marks.items()
        return [(names[key], name, mark[:3]) for (key, name), (_, mark) in marks if key in names]

    def restore(self, trainer: Any, saved: list[Any]) -> None:
        holders = _holders(trainer)
        for holder, name, mark in saved:
            self.mark(holders.get(holder), name, Mark(*mark))
