"""A loader's place in its data, and the passes that move it."""

from dataclasses import dataclass, field
from typing import Any


@dataclass(eq=False)
class Pass:
    """One `iter(loader)`."""

    number: int
    start: int
    context: str
    # Whether the iterator may be used beyond its context, as in a generator that cycles.
    outlives: bool
    alive: bool = True


@dataclass
class Place:
    """Only training on a batch moves it, so a preview or an evaluation changes nothing."""

    settings: dict[str, Any] = field(default_factory=dict)
    passes: int = 0  # how many were trained on; the other fields describe the last of them
    position: int = 0
    open: bool = False
    context: str = ""
    outlives: bool = False
    earlier: int = 0  # passes before it in the same context

    def __post_init__(self) -> None:
        self._trained: Pass | None = None
        self._continued: Pass | None = None
        # A resume runs the body of the saved iteration from its top. The passes that had
        # ended in that body must yield nothing the second time.
        self._to_skip = self.earlier + (not self.open) if self.context and self.passes else 0
        # When an iterator was dropped before its end: the clock's time, if that is known.
        self.dropped_at: tuple[int, int] | None = None

    def shown_position(self, context: str) -> int:
        return self.position if self.open or (self._to_skip and context == self.context) else 0

    def begin(self, context: str, outlives: bool, length: int | None) -> Pass | None:
        """A new pass, the rest of a saved one, or None for one that ended before the save."""
        if self._to_skip and context == self.context:
            self._to_skip -= 1
            return None
        if self.open and self._trained is None:
            kept = self.outlives or self.context.startswith(context)
            if context == self.context or (kept and self.position != length):
                self._continued = Pass(self.passes - 1, self.position, context, outlives)
                return self._continued
        return Pass(self.passes, 0, context, outlives)

    def trained(self, current: Pass, index: int, context: str) -> None:
        if current.number + 1 < self.passes:
            return
        if current.number == self.passes:
            same_context = self.passes > 0 and current.context == self.context
            self.earlier = self.earlier + 1 if same_context else 0
            self.passes += 1
        self._trained, self._to_skip, self.dropped_at = current, 0, None
        self.position, self.open, self.context = index + 1, current.alive, current.context
        self.outlives = current.outlives or not current.context.startswith(context)

    def end(self, current: Pass, exhausted: bool, now: tuple[int, int]) -> None:
        current.alive = False
        if current is self._trained or (exhausted and current is self._continued):
            self.open = False
            self.dropped_at = None if exhausted else now

    def leave(self, context: str) -> None:
        """The iteration `context` is over, and so is a saved pass in it that nothing took up."""
        if self._trained is None and self.context.startswith(context):
            self.open = self.open and self._continued is not None and self._continued.alive
