"""What an iterable dataset or a sampler remembers from one pass to the next."""

from collections.abc import Callable
from typing import Any

from samestep.base import generators
from samestep.base.errors import SamestepError


class Memory:
    """A count or a generator in an attribute is saved. Any other memory is refused by a resume."""

    def __init__(self, owner: object, first_batch: Callable[[int, int], int] | None) -> None:
        """`first_batch` gives its checksum for a key and a pass, unless the owner has a state."""
        self._owner, self._first_batch = owner, first_batch
        self._as_built = self._numbers()
        self._at_opening: dict[str, dict[str, Any]] = {}  # by pass

    def _numbers(self) -> dict[str, Any]:
        attributes = getattr(self._owner, "__dict__", {})
        return {name: value for name, value in attributes.items() if type(value) in (bool, int)}

    def _generators(self) -> dict[str, Any]:
        attributes = getattr(self._owner, "__dict__", {})
        return {name: value for name, value in attributes.items() if generators.is_own(value)}

    def _changed(self) -> dict[str, Any]:
        """What the script's own constructor wouldn't bring back."""
        numbers = {k: v for k, v in self._numbers().items() if self._as_built.get(k) != v}
        return numbers | {k: generators.get_state(v) for k, v in self._generators().items()}

    def _set(self, changed: dict[str, Any]) -> None:
        own, as_built = self._generators(), self._as_built.items()
        undone = {name: value for name, value in as_built if self._numbers().get(name) != value}
        for name, value in (undone | changed).items():
            if name in own:
                generators.set_state(own[name], value)
            elif type(value) in (bool, int):
                setattr(self._owner, name, value)

    def open(self, number: int, start: int, saved: dict[str, Any] | None) -> None:
        """Before a pass is read. `saved` is what a checkpoint has, until a resume is over."""
        if saved:
            began = saved["at opening"].get(str(number))
            self._set(began if start and began is not None else saved["now"])
        last = self._at_opening.get(str(number - 1), {})
        self._at_opening = {str(number - 1): last, str(number): self._changed()}

    def saved(self) -> dict[str, Any]:
        return {"at opening": self._at_opening, "now": self._changed()}

    def require_no_other(self, key: int, number: int) -> None:
        if self._first_batch is None:
            return
        before, checksums = self._changed(), set()
        for _ in range(2):
            checksums.add(self._first_batch(key, number))
            self._set(before)
        if len(checksums) > 1:
            raise SamestepError(
                f"{type(self._owner).__name__} begins each pass with other samples under the same "
                "seed, so it remembers something that a resume can't bring back: a list shuffled "
                "in place, or a count or a generator outside its attributes. Shuffle a copy, draw "
                "from the global generators, and take the pass's number in set_epoch(number)."
            )
