"""The passes of all loaders, and which of them drives the loop.

In `for a in first: step(a); step(next(second))`, a save at the request to `second` would resume
with the wrong batch from `first`. So each context has one *lead*, the outermost pass that is being
trained on, and only its requests are save points.
"""

import itertools
import math
from collections import Counter
from collections.abc import Callable
from typing import Any

from samestep.loop.loader_state import LoaderIterator, LoaderState


class Iterators:
    def __init__(self) -> None:
        self.places: dict[str, LoaderState] = {}
        self._leads: dict[str, LoaderIterator] = {}
        self._made: Counter[tuple[str, str]] = Counter()
        self._ticks = itertools.count(1)
        # Since the last call: for each pass, what counts the latest batch that was read whole.
        self.read_whole: dict[LoaderIterator, Callable[[], None]] = {}
        # By loader: a pass that is being read whole, and the calls that had been made before.
        self.whole_passes: dict[str, tuple[LoaderIterator, int]] = {}

    def number(self, context: str, what: str) -> int:
        """0, 1, 2 and so on within `context`, which a resumed script counts in the same way."""
        self._made[context, what] += 1
        return self._made[context, what] - 1

    def place(self, loader: str) -> LoaderState:
        if loader not in self.places:
            self.places[loader] = LoaderState()
        return self.places[loader]

    def tick(self) -> int:
        return next(self._ticks)

    def lead(self, context: str) -> LoaderIterator | None:
        found = self._leads.get(context)
        return found if found and found.alive else None

    def take_up(self, current: LoaderIterator) -> None:
        """`current` continues the pass that led when the run was saved."""
        self._leads[current.context] = current

    def trained(self, current: LoaderIterator, number: int, index: int, context: str) -> None:
        place = self.place(current.loader)
        is_new = current is not place.last
        place.move(current, number, index, context)
        current.trained = True
        if not is_new or current.context != context:
            return
        lead = self.lead(context)
        if lead is not current and current.alive and not current.follows:
            if lead is None or current.advanced < lead.advanced:
                current, lead = lead or current, current
                self._leads[context] = lead
            current.follows = current is not lead
        if lead:
            # What began inside the lead's loop doesn't begin again on the way back to it.
            for each in self.places.values():
                each.in_body = [
                    p for p in each.in_body if p.context != context or p.made < lead.advanced
                ]

    def count_whole_passes(self, context: str, before_call: float = math.inf) -> None:
        """Gives a new shuffle to the loaders that `context` has used only through `whole()`."""
        for name, (current, calls) in list(self.whole_passes.items()):
            if current.context == context and current.cycle is None and calls < before_call:
                del self.whole_passes[name]
                place = self.place(name)
                if not (place.last and place.last.context == context):
                    place.passes = max(place.passes, current.number + 1)

    def all_trained(self, context: str) -> bool:
        """Whether no pass in `context` has handed out a batch that its position leaves out."""
        lasts = [place.last for place in self.places.values() if place.last]
        return not any(p.alive and p.pending and p.context == context for p in lasts)

    def reopen(self, context: str, now: tuple[int, int]) -> None:
        """Revives the passes that a `break` has just dropped; not those that a `zip` has."""
        places = [place for place in self.places.values() if place.context == context]
        if not any(place.exhausted_at == now and place.cycle is None for place in places):
            for place in places:
                if place.last and place.dropped_at == now:
                    place.open = place.last.alive = True

    def forget(self, context: str) -> None:
        """Drops what belonged to an iteration that is over."""
        self.count_whole_passes(context)
        self.read_whole.clear()
        self._leads.pop(context, None)
        for key in [key for key in self._made if key[0] == context]:
            del self._made[key]
        for name, place in list(self.places.items()):
            place.leave(context)
            if name.startswith(context) and not place.open:
                del self.places[name]

    def state_dict(self) -> dict[str, Any]:
        return {name: place.saved() for name, place in self.places.items() if place.passes}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.places = {name: LoaderState(**fields) for name, fields in state.items()}
