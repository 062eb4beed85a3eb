"""The train state as a checkpoint holds it: the counts, the loops, and the record's answers."""

import copy
import json
from collections import defaultdict
from dataclasses import asdict, astuple, fields, replace
from typing import Any

from samestep.position.loops import Loop, Point
from samestep.position.passes import LoaderState
from samestep.position.record import (
    BATCH,
    EVALUATE,
    ITER,
    ITERATION,
    TRAIN,
    VARIABLES,
    Event,
    Key,
    Replay,
)
from samestep.position.state import TrainState


def saved(state: TrainState, point: Point) -> dict[str, Any]:
    if state.paused_clock:
        return {**state.paused_clock, "left": state.paused_clock["left"] * state.has_left_for_now}
    loops, epochs = {key: asdict(loop) for key, loop in state.loops.items()}, state.epochs
    last, lead = state.iteration, state.iterators.lead()
    # The events after the tick `since` are those of the body that the script is in. If `repeats`,
    # a resume runs that body again. Otherwise it counts as done, and they are left out.
    since, context, repeats = state.record.tick, state.context, False
    left = [each for each in state.open if each.was_left]
    is_pass_left = point.kind == "pass" and bool(lead and lead.closed_at and not state.failed)
    decides_again = state.record.full_since is None and (
        any(each.trained for each in left) or (is_pass_left and not state.open)
    )
    for iteration in left:
        loops[iteration.key]["stopped"] = False
    if decides_again:
        since, repeats = left[0].tick if left else lead.last_body if lead else since, True
    elif point.kind == "evaluate":
        since, repeats = last.tick if last else lead.body if lead else since, True
    elif point.kind == "pass" and lead and lead.stepped:
        since, repeats = lead.body, lead.closed_at is None and state.observer.form() != lead.form
    elif last and (point.kind, point.name) == ("loop", last.key):
        since, context = last.tick, last.key[: -len(json.dumps(last.name))]
        if last.trained:
            loops[last.key]["done"] += 1
            epochs += last.is_epoch
            repeats = last.has_changed_form
            repeats |= last.counted_as_done and state.observer.form() != last.form
        if not repeats:
            loops = {k: loop for k, loop in loops.items() if not k.startswith(last.context)}
    for key in state.ended if repeats else ():
        is_open = any(each.key == key for each in state.open)
        if last and key.startswith((left[0] if left else last).context) and not is_open:
            loops[key]["sealed"] = True
    events: list[Event] = []
    for each in state.record.events:
        if each.tick > since:
            events += [replace(each, repeated=True)] * repeats
        elif each.repeated or (context.startswith(each.context) and not each.optional):
            events.append(each)
    answers, places = _passes(state, events, context)
    answers += [_answer(each) for each in events if each.repeated or _is_on_the_way(each)]
    # Under a guard, an evaluation may be left out the second time.
    unguarded = {each.context for each in state.open if not each.is_guarded}
    for each in events:
        if (
            each.kind == EVALUATE
            and not each.repeated
            and each.context in unguarded
            and each.answer
        ):
            answers.append(((EVALUATE, each.context, None), each.answer))
    # The outermost loop, or else "" for the pass outside all loops.
    paused = [each.key for each in state.open[:1] if not loops[each.key]["stopped"]]
    paused += [""] * (point.kind == "pass" and not state.open)
    return {
        "steps": state.steps,
        "calls": state.calls,
        "epochs": epochs,
        "point": point._asdict(),
        "decides_again": decides_again,
        "splitting": state.splitting,
        "draws": state.draws_between_splits,
        "plain_numbers": [] if state.open else state.plain_loops.numbers(),
        "loops": loops,
        "left": paused if state.has_left_for_now else [],
        "loaders": places,
        "answers": [[*key, answer] for key, answer in answers if key],
    }


def _is_on_the_way(event: Event) -> bool:
    return event.kind == VARIABLES and not event.subject.startswith(EVALUATE)


def _answer(event: Event) -> tuple[Any, Any]:
    key: Key = event.kind, event.context, event.subject
    if event.kind == ITERATION:
        return (ITERATION, "", event.subject), [
            event.answer,
            False,
            *event.counts,
            event.small_state,
        ]
    if event.kind == TRAIN:
        return key, astuple(event.answer)
    return (key if event.kind in (EVALUATE, VARIABLES) else None), event.answer


def load(state: TrainState, clock: dict[str, Any], replay: Replay | None = None) -> None:
    state.steps, state.calls, state.epochs = clock["steps"], clock["calls"], clock["epochs"]
    state.target, state.catching_up = Point(**clock["point"]), True
    state.saved_counts, state.plain_numbers = state.counts, clock.get("plain_numbers", [])
    state.splitting, state.draws_between_splits = (
        clock.get("splitting", []),
        bool(clock.get("draws")),
    )
    state.decides_again = clock.get("decides_again", False) and not clock["left"]
    state.loops = {key: Loop(**_known(Loop, saved)) for key, saved in clock["loops"].items()}
    for key in clock.get("left", ()):
        state.paused_clock = copy.deepcopy(clock)
        if key:
            state.loops[key].stopped = True
            clock["answers"] = [e for e in clock["answers"] if e[:3] != [ITERATION, "", key]]
        for kind, _, _, answer in () if key else clock["answers"]:
            if kind == ITER and answer["leads"]:
                answer.update(ended=True, left=True, again=[])
    for name, place in clock["loaders"].items():
        state.iterators.places[name] = LoaderState(**_known(LoaderState, place))
    state.replay = replay or Replay(((*key,), answer) for *key, answer in clock["answers"])


def _known(kind: Any, saved: dict[str, Any]) -> dict[str, Any]:
    """Format 2 has more fields."""
    return {each.name: saved[each.name] for each in fields(kind) if each.name in saved}


def _passes(
    state: TrainState, events: list[Event], context: str
) -> tuple[list[tuple[Key, Any]], dict[str, Any]]:
    """The answers to the `iter` among `events`, and each loader's state, for a point there."""
    # A script that returns drops its iterators, and a longer run would have gone on with them.
    lasts = state.iterators.last_passes()
    dropped = [e for e in lasts if e.carried and not (e.alive or e.exhausted or context)]
    dropped = [e for e in dropped if e.closed_at and e.closed_at[0] == state.calls]
    for each in dropped:
        each.alive = True
    try:
        return _answers_to_iter(state, events, context)
    finally:
        for each in dropped:
            each.alive = False


def _answers_to_iter(
    state: TrainState, events: list[Event], context: str
) -> tuple[list[tuple[Key, Any]], dict[str, Any]]:
    requests = defaultdict(list)
    for each in events:
        if each.kind == BATCH:
            requests[each.subject].append(each)
    answers: list[tuple[Key, Any]] = []
    # A preview that is unread counts only ahead of one that counts.
    counted: set[Key] = set()
    for each in (each.subject for each in reversed(events) if each.kind == ITER):
        leads = each.alive and each is state.iterators.leads.get(each.context)
        answer = each.saved(requests[each], leads, context)
        is_glance = answer["preview"] and each.handed <= 1
        if is_glance and not each.was_read and each.key not in counted:
            for key, later in answers:
                later["looks"] += key == each.key
            continue
        answers.insert(0, (each.key, answer))
        if answer["ended"] or answer["preview"]:
            counted.add(each.key)
    own = {e.subject for e in events if e.kind == ITER and context.startswith(e.context)}
    places = {}
    for name, place in state.iterators.places.items():
        last = place.last
        places[name] = {**asdict(place), "is_open": place.is_in_pass}
        if not place.memory and name in state.iterators.memories:
            places[name]["memory"] = state.iterators.memories[name].saved()
        if last and last.alive and last not in own:
            # It goes on in a later body than its own, where it can't lead.
            answer = last.saved(requests[last], False, context) | {"fed": [True, last.carried]}
            is_spent = last.is_spent and not answer["again"]
            held = {"scope": last.scope, "cycles": last.cycles, "spent": is_spent}
            places[name]["held"] = {**held, "answer": answer}
    return answers, {name: place for name, place in places.items() if place["passes"]}
