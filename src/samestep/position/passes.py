"""Passes over loaders: where each stands, and what a checkpoint says of it."""

from collections import deque
from dataclasses import dataclass, field
from itertools import zip_longest
from typing import Any

from samestep.position.record import ITER, Event, Key

# A pass's number, and a batch's index in it.
Spot = tuple[int, int]
# The open loops and the open batch loop, from the outermost in, each with its iteration's number.
Scope = tuple[tuple[str, int], ...]
_MOST_AHEAD = 64


def boundary(before: Scope, after: Scope) -> str | None:
    """Names the end of a body that lies between two scopes, whichever iteration's it is."""
    for old, new in zip_longest(before, after, fillvalue=("", 0)):
        if old != new:
            return f"{old[0]} > {new[0]}"
    return None


def going_on(spot: Spot, **changes: Any) -> dict[str, Any]:
    """The answer for a pass that was trained on up to `spot`. `Pass.saved` lists the fields."""
    usual = {"again": [], "ended": False, "preview": False, "leads": True, "ahead": 0, "looks": 0}
    return {**usual, "next": spot, "trained": (spot[0], 0), "fed": [False, False], **changes}


@dataclass(eq=False)
class Pass:
    """One `iter(loader)`; or one `loader.forever()`, whose `number` then rises."""

    loader: str
    context: str
    scope: Scope  # of its last use
    cycles: bool
    length: int | None
    # The next batch.
    number: int
    index: int = 0
    alive: bool = True
    exhausted: bool = False
    closed_at: tuple[int, int] | None = None  # by `TrainState.now`
    # Ticks of the record: before it was made, before its first request, and before the present
    # body of its loop.
    made: int = 0
    advanced: int = 0
    body: int = 0
    last_body: int = 0
    form: int = 0  # the tracked objects', when that body began
    recent: deque[Spot] = field(default_factory=lambda: deque(maxlen=_MOST_AHEAD))
    handed: int = 0
    # How many of those came after the last one that was trained on: now, and at the first step.
    pending: int = 0
    ahead: int = 0
    first_trained: Spot | None = None
    collected: bool = False  # it had ended before its first step, as with list(loader)
    follows: bool = False  # it can't lead: it began in another pass's loop, or renews a carried one
    carried: bool = False  # it has been used in another iteration than its own
    read_whole: bool = False  # `whole()` was called on a batch of it, other than its first
    was_read: bool = False
    site: str = ""  # the names on the script's line that made it
    entry: Any = None  # the script's variables when it began
    is_cut_by_its_counter: bool = False
    counter: str = ""  # what wraps it and counts its batches, such as "islice"
    # What a checkpoint has said of it, and the batches that it has yet to hand out again.
    answer: dict[str, Any] | None = None
    again: list[list[Any]] = field(default_factory=list)
    start: int = 0
    # Whether a call has had its batch in this process, and whether such a call has trained.
    stepped: bool = False
    trained_here: bool = False
    is_peeking: bool = False  # its next batch is for a call that the record answers
    peeks: int = 0
    is_recorded: bool = True  # the body that made it is still open

    def __post_init__(self) -> None:
        self.made_in = self.scope

    @property
    def key(self) -> Key:
        """Under which the record answers its `iter`."""
        return ITER, self.context, self.loader + " forever" * self.cycles

    @property
    def spot(self) -> Spot:
        return self.number, self.index

    @property
    def trained(self) -> bool:
        return self.first_trained is not None

    @property
    def is_spent(self) -> bool:
        return self.index == self.length and not (self.cycles or self.pending or self.again)

    def follow(self, answer: dict[str, Any]) -> None:
        self.answer, self.again = answer, [*answer["again"]]
        self.number, self.index = answer["next"]
        self.start = self.again[0][1] if self.again else self.index
        self.first_trained = answer["trained"] and tuple(answer["trained"])
        self.ahead, (self.follows, self.carried) = answer["ahead"], answer["fed"]

    def saved(self, requests: list[Event], leads: bool, context: str) -> dict[str, Any]:
        """What a resume answers to the `iter` that made it, and to `requests` on its way.

        Checkpoints store these fields:
            again: The spots to hand out a second time. One whose body runs again also has the
                run's steps, calls and small state.
            next: The spot that follows those.
            ended: The pass was over, so the resumed one ends after `again`.
            preview: It was dropped without being trained on.
            trained: The first spot that was trained on, or None.
            leads: Its requests are the save points of its context.
            ahead: How many batches the script fetches ahead of the one that it trains on.
            looks: How many previews before it the record leaves out.
            fed: `follows` and `carried`.
            site: The line that made it.
        """
        again = [[*e.answer, *(*e.counts, e.small_state) * e.repeated] for e in requests]
        following, ended = self.spot, not self.alive
        if (ended and not self.trained) or self.collected:
            again, following, ended = [], (self.number, 0), False
        elif ended:
            again = [each for each in again if len(each) > 2]
        else:
            # A batch that was fetched ahead is in a variable, which the resumed script fills anew.
            tail = [[*spot] for spot in self.recent]
            count = self._in_variables(requests, context)
            if leads and not (requests and requests[-1].tick > self.body and requests[-1].repeated):
                late = self.pending - self.ahead * (self.pending >= self.ahead)
                again += tail[len(tail) - count : len(tail) - late]
                following = self.recent[-late] if late else following
            elif count and not (requests and requests[-1].answer == self.recent[-1]):
                again[max(0, len(again) - count) :] = tail[-count:]
            elif count > len(again):
                again = tail[-count:]
            again += self.again
        return {
            "again": again,
            "next": following,
            "ended": ended,
            "preview": not (self.trained or self.alive),
            "trained": None if self.collected else self.first_trained,
            "leads": leads or (ended and not self.follows),
            "ahead": self.ahead,
            "looks": 0,
            "fed": [self.follows, self.carried],
            "site": self.site,
        }

    def _in_variables(self, requests: list[Event], context: str) -> int:
        if self.first_trained is None:
            return min(len(requests), len(self.recent)) * (self.context == context)
        last = requests[-1] if requests else None
        is_kept = bool(last and not last.repeated and last.answer >= self.first_trained)
        return min(self.pending or is_kept, len(self.recent))


@dataclass
class LoaderState:
    """Only training moves its position, so a preview or an evaluation changes nothing."""

    settings: dict[str, Any] = field(default_factory=dict)
    passes: int = 0  # how many were trained on
    position: int = 0  # in the last of them
    # By `boundary`: whether the script takes an unfinished pass across it. None if it varies.
    carries: dict[str, bool | None] = field(default_factory=dict)
    left_at: int | None = None  # where the script left the last pass, if that was early
    # The last pass and its scope, if the script holds it though the body that made it is over.
    held: dict[str, Any] | None = None
    is_open: bool = False  # in the checkpoint, and no pass has taken that up yet
    memory: dict[str, Any] | None = None  # the source's own, in the checkpoint

    def __post_init__(self) -> None:
        self.last: Pass | None = None
        # When a pass last ran out, by `TrainState.now`, and whether that one had been carried.
        self.exhausted_at: tuple[int, int] | None = None
        self.was_carried = False

    @property
    def is_in_pass(self) -> bool:
        """Whether its last pass is unfinished: in the script's hands, or in the checkpoint."""
        return self.is_open or bool(self.last and self.last.alive)

    @classmethod
    def at(cls, saved: dict[str, Any]) -> "LoaderState":
        """From a loader's `state_dict` alone. If its pass is open, the next one goes on with it."""
        place = cls(saved["settings"], saved["passes"], saved["position"], is_open=saved["open"])
        if place.is_open:
            answer = going_on((place.passes - 1, place.position))
            place.held = {"scope": None, "cycles": None, "spent": False, "answer": answer}
        return place

    def learn(self, before: Scope, after: Scope, carries: bool) -> None:
        if (name := boundary(before, after)) and self.carries.setdefault(name, carries) != carries:
            self.carries[name] = None
