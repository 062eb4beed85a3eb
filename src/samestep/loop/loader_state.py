"""A loader's place in its data, and the passes that move it."""

from dataclasses import asdict, dataclass, field
from typing import Any


@dataclass(eq=False)
class LoaderIterator:
    """One `iter(loader)`; or one `loader.forever()`, whose `number` then rises."""

    loader: str
    context: str
    # A generator begins its pass late, and may carry it into later iterations.
    in_generator: bool = False
    cycle: int | None = None  # which of the context's calls to forever() made it
    number: int = 0
    start: int = 0
    # Ticks of `Iterators`: when it was made, and when it was first asked for a batch.
    made: int = 0
    advanced: int = 0
    alive: bool = True
    trained: bool = False  # in this process or, for the rest of a saved pass, before
    pending: bool = False  # its latest batch hasn't been trained on
    read_whole: bool = False  # `whole()` was called on a batch of it, other than its first
    follows: bool = False  # it has run inside another pass's loop, or is fed across iterations


@dataclass
class LoaderState:
    """Only training moves its position, so a preview or an evaluation changes nothing."""

    settings: dict[str, Any] = field(default_factory=dict)
    passes: int = 0  # how many were trained on; the other fields describe the last of them
    position: int = 0
    open: bool = False
    context: str = ""
    in_generator: bool = False
    cycle: int | None = None
    carried: bool = False  # from one iteration into another
    # A resume runs the saved iteration's body from its top. This many passes had ended in that
    # body, and must yield nothing the second time.
    ended: int = 0

    def __post_init__(self) -> None:
        self.last: LoaderIterator | None = None
        self.in_body: list[LoaderIterator] = []
        self.to_skip = self.ended
        # When the last pass was given up or ran out, by `TrainState.now`.
        self.dropped_at: tuple[int, int] | None = None
        self.exhausted_at: tuple[int, int] | None = None
        self._continued: LoaderIterator | None = None

    def saved(self) -> dict[str, Any]:
        return {**asdict(self), "ended": self.to_skip + self.ended_so_far()}

    def ended_so_far(self) -> int:
        """The passes that have ended, or were skipped, in the body of `context`."""
        return self.ended - self.to_skip + sum(not each.alive for each in self.in_body)

    def shown_position(self, context: str) -> int:
        return self.position if self.open or (self.to_skip and context == self.context) else 0

    def upcoming(self, length: int | None) -> tuple[int, int]:
        """The pass and the batch that a preview shows."""
        if self.open and self.last is None and self.position < (length or 0):
            return self.passes - 1, self.position
        return self.passes, 0

    def skips(self, context: str) -> bool:
        """Whether a pass that begins now is one that ended before the save."""
        skip = self.to_skip > 0 and context == self.context
        self.to_skip -= skip
        return skip

    def begin(self, current: LoaderIterator, replaying: bool, length: int | None) -> None:
        """Makes `current` the rest of the saved pass if it stands for that, or else a new one."""
        if self.open and self.last is None and self._is_saved(current, replaying, length):
            current.number, current.start = self.passes - 1, self.position
            current.context, current.trained, current.follows = self.context, True, self.carried
            self._continued, self.in_body = current, []
        else:
            current.number, current.start = self.passes, 0

    def _is_saved(self, current: LoaderIterator, replaying: bool, length: int | None) -> bool:
        same_context = current.context == self.context
        if self.cycle is not None or current.cycle is not None:
            return same_context and current.cycle == self.cycle
        if same_context and (replaying or not self.carried):
            return True
        if self.position == length:
            return False
        if self.in_generator:
            return current.in_generator
        # `batches = iter(loader)` above the loop, or else made when it is first needed.
        if replaying:
            return self.context.startswith(current.context)
        return self.carried and self._continued is None

    def move(self, current: LoaderIterator, number: int, index: int, context: str) -> None:
        """Batch `index` of pass `number` was trained on, in `context`."""
        current.pending = False
        if number + 1 < self.passes:
            return
        if current is not self.last and (current.context or self.context):
            if current.context != self.context:
                self.ended, self.in_body = 0, []
            if current.context and current not in self.in_body:
                self.in_body.append(current)
        self.passes = number + 1
        self.last, self.to_skip, self.dropped_at = current, 0, None
        self.position, self.open, self.context = index + 1, current.alive, current.context
        self.in_generator, self.cycle = current.in_generator, current.cycle
        self.carried = not current.context.startswith(context) or (self.carried and current.follows)

    def end(self, current: LoaderIterator, exhausted: bool, now: tuple[int, int]) -> None:
        if self.last is None and current is self._continued:
            # If it was dropped, it may have been a preview, and the next pass takes it up again.
            self.in_body = [current] * bool(current.context)
            self.last = current if exhausted else None
        if current is self.last:
            self.open = False
            self.dropped_at, self.exhausted_at = (None, now) if exhausted else (now, None)

    def leave(self, context: str) -> None:
        """At the end of iteration `context`, closes a saved pass of it that wasn't continued."""
        if self.last is None and self.context.startswith(context):
            self.open = self.open and self._continued is not None and self._continued.alive
