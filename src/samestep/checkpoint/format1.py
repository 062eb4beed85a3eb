"""Resumes a checkpoint of format 1, which has each loader's place and no record.

It takes an `iter(loader)` for the saved pass by the rules of the release that wrote it. Those look
at the calling code, and nothing else in samestep chooses a place to go on from in that way.
"""

import dis
import inspect
import sys
from collections import Counter
from types import FrameType
from typing import Any

from samestep.position import clock
from samestep.position.passes import going_on
from samestep.position.record import ITER, Key, Replay
from samestep.position.state import TrainState

_CALLS = ("CALL", "CALL_FUNCTION")
_BOOKKEEPING = ("PRECALL", "PUSH_NULL", "EXTENDED_ARG")


def load(saved: dict[str, Any], into: TrainState) -> None:
    loaders = {
        name: {key: place[key] for key in ("settings", "passes", "position")}
        | {"is_open": place["open"]}
        for name, place in saved["places"].items()
    }
    clock.load(into, {**saved, "loaders": loaders}, _Places(saved["places"]))


def loss_window(state: dict[str, Any]) -> dict[str, Any]:
    """That release's image recipe kept its loss window in `run.state`."""
    # A skipped step's infinite loss is stored as a dict.
    losses = [e for e in state.get("losses since the last row", ()) if isinstance(e, float)]
    return {"loss_window": [sum(losses), len(losses)]} if losses else {}


class _Places(Replay):
    def __init__(self, places: dict[str, dict[str, Any]]) -> None:
        super().__init__(
            ((ITER, place["context"], name), going_on((0, 0), ended=True))
            for name, place in places.items()
            for _ in range(place["ended"])
        )
        self._places = places
        self._cycles: Counter[Key] = Counter()

    def give_back(self, key: Key, answer: Any) -> None:
        """The place is offered until its loader has been trained on."""

    def take_pass(self, key: Key, state: TrainState, length: int | None, site: str) -> Any:
        name, cycles = key[2].removesuffix(" forever"), key[2].endswith(" forever")
        place, now = self._places.get(name), state.iterators.places[name]
        caller = sys._getframe(1)
        while caller.f_back and caller.f_globals["__name__"].startswith("samestep.position"):
            caller = caller.f_back
        taker, cycle = now.last, self._cycles[key] if cycles else None
        self._cycles[key] += cycles
        is_open = now.is_open or bool(taker and taker.answer and taker.alive and not taker.stepped)
        if not place or not (is_open or self.waiting(key)) or _is_next_of_iter(caller):
            return None
        if (ended := self.take(key)) or not is_open:
            return ended
        in_generator = bool(caller.f_code.co_flags & inspect.CO_GENERATOR)
        is_spent, target = place["position"] == length, state.target
        may_be_on_its_way = state.catching_up or (target is not None and target.kind == "pass")
        if cycles or place["cycle"] is not None:
            is_saved = cycle == place["cycle"] and key[1] == place["context"]
        elif key[1] == place["context"] and (may_be_on_its_way or not place["carried"]):
            # An iterator made anew inside the lead's loop stands in for one that has run out.
            is_saved = not (is_spent and state.iterators.lead() and not in_generator)
        elif is_spent:
            is_saved = False
        elif place["in_generator"]:
            is_saved = in_generator
        elif may_be_on_its_way:
            is_saved = place["context"].startswith(key[1])
        else:
            is_saved = place["carried"] and now.is_open
        if not is_saved:
            return None
        leads = bool(target and target[:3] == ("pass", name, key[1]))
        spot = place["passes"] - 1, place["position"]
        return going_on(spot, leads=leads, fed=[place["carried"] or key[1] != place["context"]] * 2)


def _is_next_of_iter(frame: FrameType) -> bool:
    """Whether the call that `frame` is making is the `iter` of `next(iter(name))`."""
    steps = [e for e in dis.get_instructions(frame.f_code) if e.opname not in _BOOKKEEPING]
    for first in range(len(steps) - 3):
        if [each.argval for each in steps[first : first + 2]] == ["next", "iter"]:
            call = next((i for i in range(first, len(steps)) if steps[i].opname in _CALLS), -1)
            is_call = 0 <= call < len(steps) - 1
            if is_call and steps[call - 1].offset < frame.f_lasti < steps[call + 1].offset:
                return True
    return False
