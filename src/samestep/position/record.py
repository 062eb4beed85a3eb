"""The record of a script's way from its top to where it stands, and a resume's use of it.

Each thing that the script asks of the run is an event. The events of a loop's body are dropped when
it ends, so what is left is the code that a resume runs a second time.
"""

from collections import defaultdict
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

# An iteration of a loop begins; `iter(loader)`; a request for a batch; step or backward; evaluate.
# Checkpoints store these words.
ITERATION, ITER, BATCH, TRAIN, EVALUATE = "iteration", "iter", "batch", "train", "evaluate"
# The script's variables at the end of code that a resume skips.
VARIABLES = "variables"
# A body with more events than this is too long to be run again.
MOST_EVENTS = 200

Key = tuple[str, str, Any]


@dataclass(eq=False)
class Event:
    tick: int
    kind: str
    context: str
    # The loop's key, the pass, or for a call the number of training calls before it.
    subject: Any
    answer: Any
    # The run's steps and calls at that time.
    counts: tuple[int, int]
    small_state: Any = None  # if it may begin a body
    # It belongs to a body that a resume runs again, with the answers that it got.
    repeated: bool = False
    # It belongs to the last body of a pass that has ended, which is run again only in such a body.
    optional: bool = False
    # It trains on a loader's batch, so a resume can't pass it unless it is one of the two above.
    blocks: bool = False


class Record:
    def __init__(self) -> None:
        self.events: list[Event] = []
        self.tick = 0
        # Since when events have been left out.
        self.full_since: int | None = None
        self._repeated = 0

    def add(self, *fields: Any, needed: bool = True) -> None:
        if needed or len(self.events) - self._repeated < MOST_EVENTS:
            self.tick += 1
            self.events.append(Event(self.tick, *fields))
        else:
            self.leave_out()

    def leave_out(self) -> None:
        """An event that has no answer, such as a step that raised. Its body can't be run again."""
        self.tick += 1
        self.full_since = self.full_since or self.tick

    def note_blocking(self) -> None:
        self.events[-1].blocks |= self.events[-1].tick == self.tick

    def is_blocked(self, context: str) -> bool:
        return any(
            each.blocks
            and not (each.repeated or each.optional)
            and context.startswith(each.context)
            for each in self.events
        )

    def drop(self, since: int) -> list[Event]:
        """Takes out the events after the tick `since`."""
        count = len(self.events)
        while count and self.events[count - 1].tick > since:
            count -= 1
        dropped = self.events[count:]
        del self.events[count:]
        if self._repeated:
            self._repeated -= sum(each.repeated for each in dropped)
        if self.full_since is not None and self.full_since > since:
            self.full_since = None
        return dropped

    def cut(self, since: int, until: int) -> None:
        self.events = [e for e in self.events if e.repeated or not since < e.tick <= until]

    def drop_requests(self, preview: object) -> None:
        while self.events and self.events[-1].kind == BATCH and self.events[-1].subject is preview:
            self.events.pop()

    def put_back(self, last_body: list[Event]) -> None:
        for each in last_body:
            each.optional = True
        self.events += last_body

    def repeat(self, since: int, context: str = "") -> None:
        """The events after `since` and in `context` stay, and a resume runs their code again."""
        for each in self.events:
            each.repeated |= each.tick > since and each.context.startswith(context)
        self._repeated = sum(each.repeated for each in self.events)


class Replay:
    """The answers of a checkpoint's record, in order for each thing that the script may ask."""

    def __init__(self, answers: Iterable[tuple[Key, Any]] = ()) -> None:
        self._queues: defaultdict[Key, list[Any]] = defaultdict(list)
        for key, answer in answers:
            self._queues[key].append(answer)

    def waiting(self, key: Key) -> list[Any]:
        return self._queues.get(key, [])

    def take(self, key: Key) -> Any:
        return queue.pop(0) if (queue := self.waiting(key)) else None

    def give_back(self, key: Key, answer: Any) -> None:
        self._queues[key].insert(0, answer)

    def take_pass(self, key: Key, state: Any, length: int | None, site: str) -> Any:
        """The answer to `iter(loader)` or `loader.forever()`, on the script's line `site`.

        A preview may be made on some starts or processes only, so its answer is for its own line.
        """
        queue = self.waiting(key)
        found = [each for each in queue if each.get("site") == site]
        if not found and queue and "site" in queue[0] and queue[0]["looks"]:
            queue[0]["looks"] -= 1  # this is a preview that the record has left out
            return None
        # With none for its line, that has been edited, or the saved run didn't make this preview.
        found += [each for each in queue if not (each["preview"] and "site" in each)]
        queue[:] = [each for each in queue if each is not found[0]] if found else queue
        return found[0] if found else None

    def end(self) -> None:
        """The script trains again."""
        self._queues.clear()
