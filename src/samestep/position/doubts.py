"""Why a resume from some point might go wrong. A save waits until there is no such doubt."""

import math
from typing import TYPE_CHECKING

from samestep.base.errors import SamestepError
from samestep.position.passes import LoaderState, Pass, Scope, boundary

if TYPE_CHECKING:
    from samestep.position.state import TrainState

_BY_INDEX = "Count with batch.index, as in `if batch.index == 100: break`"


def note_end(state: "TrainState", lead: Pass, place: LoaderState, role: str) -> None:
    """A count of the script's own, as enumerate's, starts from 0 where a resume has jumped."""
    place.cut = not (lead.exhausted or lead.asked or state.iterators.is_zipped())
    if not lead.exhausted:
        if not state.context:
            state.note_leaving()
        state.observer.left("pass")
    is_wrong, count = False, place.position
    if lead.answer and lead.start and not lead.asked:
        place.jumped = [role, lead.start, count]
        is_wrong = place.cut and lead.counter == "enumerate"
    elif place.jumped and place.jumped[0] == role:
        _, start, end = place.jumped
        is_wrong = place.cut and count != end == min(start + count, lead.length or math.inf)
        place.jumped = place.jumped if is_wrong else None
    if is_wrong and state.context and state.observer.is_main:
        state.fault = SamestepError(
            f"The script ends its passes over {lead.loader} by a count of its own, which "
            f"began at 0 again when the run was resumed in mid-pass. {_BY_INDEX}. That pass "
            "ran too long, so pass resume= with a checkpoint from before it."
        )


def of_lead(state: "TrainState", lead: Pass) -> str:
    """Why a resume may go wrong in the middle of this pass."""
    what = "the script" if lead.counter in ("", "enumerate") else lead.counter
    if what != "the script" or state.iterators.places[lead.loader].cut:
        return f"{what} counts the batches of {lead.loader}, and would start from 0. {_BY_INDEX}"
    return ""


def at_end_of_body(state: "TrainState", upcoming: Scope) -> str:
    """Why a resume may go wrong from here, where a body ends and `upcoming` is to begin."""
    if state.context and state.record.is_blocked(state.context):
        return "this iteration has trained outside a `for` over a loader, and would do so again"
    for place in state.iterators.places.values():
        if not (last := place.last) or not last.alive:
            continue
        if last.pending and last.pending != last.ahead:
            requests = sum(each.subject is last for each in state.record.events) - 1
            if last is state.iterators.lead() or last.pending > requests:
                return f"a batch of {last.loader} was fetched and not trained on"
        name = None if last.is_recorded or last.is_spent else boundary(last.scope, upcoming)
        if name and place.carries.get(name) is None:
            return (
                f"the script holds an unfinished pass over {last.loader} from an earlier "
                "iteration. Call loader.forever() above the loop, or `del` the iterator"
            )
    return ""


def holds_a_pass(state: "TrainState") -> bool:
    lasts = state.iterators.last_passes()
    return any(each.alive and not (each.is_recorded or each.is_spent) for each in lasts)
