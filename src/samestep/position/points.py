"""The point of a save that doesn't come at the end of a body."""

from collections.abc import Iterator
from contextlib import contextmanager

from samestep.position.counting import ISLICE, ZIP
from samestep.position.loops import Point
from samestep.position.record import ITER
from samestep.position.state import TrainState

_FAILED = "an exception had left the loop, perhaps in the middle of its body"


def of_call(state: TrainState) -> tuple[Point, str]:
    """The point of `run.save`, which counts the step or epoch as done; and any doubt."""
    state.saves += 1
    last, lead = state.iteration, state.iterators.lead()
    if lead and last and not last.is_epoch:
        # There a pass feeds all the iterations, unless each has been seen to make its own.
        carries = state.iterators.places[lead.loader].carries
        lead = lead if carries.get(f"{last.name} > {last.name}") is False else None
    point = _point(state, lead is not None)
    if point.kind == "loop" and last and last.trained:
        last.counted_as_done = True
        state.iterators.count_whole_passes(state.context)
    if state.failed:
        return point, _FAILED
    return point, state.iterators.doubt_in_pass(lead) if lead else ""


def in_body(state: TrainState) -> Point:
    """For a checkpoint that is written for its weights."""
    return _point(state, state.iterators.lead() is not None)


def of_evaluation(state: TrainState) -> Point | None:
    """For a stop inside `run.evaluate`, if a resume can come back to it."""
    lead = state.iterators.lead()
    if not (state.open or lead) or state.record.full_since is not None or state.failed:
        return None
    if lead and lead.counter:
        return None
    # A pass that fetches ahead can't begin with its last batch.
    passes = [
        e.subject for e in state.record.events if (e.kind, e.context) == (ITER, state.context)
    ]
    if any(each.ahead and not each.follows for each in passes):
        return None
    return Point("evaluate", "", state.context)


def of_end(state: TrainState) -> tuple[Point, str]:
    """The point of the last save. What a `break` has left is where a longer run goes on."""
    if state.left:
        innermost = state.left[0].context
        state.open += [each for each in state.left[::-1] if innermost.startswith(each.context)]
        state.left, state.context = [], innermost
    stopped = any(state.loops[each.key].stopped and not each.was_left for each in state.open)
    if not stopped and (state.open or not state.ended):
        _reopen(state)
    lead = state.iterators.lead()
    is_closed = lead is not None and lead.closed_at is not None
    in_pass = lead is not None and (is_closed or not state.open or state.open[-1].is_epoch)
    return _point(state, in_pass), _FAILED * state.failed


@contextmanager
def tentatively(state: TrainState) -> Iterator[None]:
    """`of_end` reopens what was left, and here the script goes on afterwards."""
    before = [*state.open], state.left, state.context
    lasts = [(each, each.alive) for each in state.iterators.last_passes()]
    try:
        yield
    finally:
        (state.open, state.left, state.context), state.has_left_for_now = before, False
        for each, alive in lasts:
            each.alive = alive


def _point(state: TrainState, in_pass: bool) -> Point:
    if in_pass and (lead := state.iterators.lead()):
        return Point("pass", lead.loader, state.context)
    if last := state.iteration:
        return Point("loop", last.key, saves=0 if last.trained else state.saves)
    return Point("loop", state.ended[-1], saves=state.saves) if state.ended else Point("none")


def _reopen(state: TrainState) -> None:
    """Revives the passes that a `break` has just dropped; not those that a count has ended."""
    now, context = state.now, state.context
    places = [p for p in state.iterators.places.values() if p.last and p.last.context == context]
    lead = state.iterators.leads.get(context)
    # Outside the run's loops, the script's own condition follows the end of a pass.
    is_last = bool(lead and lead.exhausted and not context)
    has_run_out = any(p.exhausted_at == now for p in places) and not is_last
    if has_run_out or (lead and lead.counter in (ISLICE, ZIP)):
        return
    for place in places:
        if place.last and place.last.closed_at == now:
            place.last.alive = True
