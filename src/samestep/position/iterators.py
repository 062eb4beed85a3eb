"""Hands out the batches of all passes, by the checkpoint's record while a resume is on its way.

In `for a in first: step(a); step(next(second))`, a save at the request to `second` would resume
with the wrong batch from `first`. So each context has one *lead*, the outermost pass that is being
trained on. Its requests end a body, as a loop's next iteration does, and only they are save points.
"""

import math
from collections import Counter, defaultdict
from collections.abc import Callable
from typing import Any

from samestep.base import seeds
from samestep.base.errors import SamestepError
from samestep.data.memory import Memory
from samestep.position import counting
from samestep.position.loops import Point
from samestep.position.passes import LoaderState, Pass, Scope, Spot, boundary
from samestep.position.position import Position
from samestep.position.record import BATCH, ITER, MOST_EVENTS, Event
from samestep.state import frames

# A pass that hasn't been trained on after so many batches is hardly going to lead.
_FIRST_FEW = 8


class Iterators:
    def __init__(self, state: Position) -> None:
        self._state, self._record = state, state.record
        self.places: defaultdict[str, LoaderState] = defaultdict(LoaderState)
        self.memories: dict[str, Memory] = {}
        self.leads: dict[str, Pass] = {}
        self._last_body: list[Event] = []
        self._loaders_made: Counter[str] = Counter()
        self._key = seeds.named(state.seed, "request")
        # Since the last call: for each pass, what counts the latest batch that was read whole.
        self.read_whole: dict[Pass, Callable[[], None]] = {}
        # By loader: a pass that is being read whole, and the calls that had been made before.
        self._whole_passes: dict[str, tuple[Pass, int]] = {}

    def new_name(self) -> str:
        """The same after a resume, also for a loader that is made inside a loop."""
        context = self._state.context
        self._loaders_made[context] += 1
        return f"{context}loader {self._loaders_made[context] - 1}"

    def lead(self) -> Pass | None:
        found = self.leads.get(self._state.context)
        return found if found and found.alive else None

    def last_passes(self) -> list[Pass]:
        """Of each loader, the last pass that was trained on."""
        return [place.last for place in self.places.values() if place.last]

    def _scope(self) -> Scope:
        lead = self.lead()
        return (*self._state.scope, (lead.loader, lead.index)) if lead else self._state.scope

    def position(self, loader: str) -> int:
        state, place = self._state, self.places[loader]
        if state.iteration:  # so it may train above the batch loop, `if loader.position == 0`
            state.iteration.is_guarded = True
        answers, lead = state.replay.waiting((ITER, state.context, loader)), self.lead()
        if state.repeating and lead and lead.loader == loader:
            return lead.again[0][1] if lead.again else lead.index
        if starts := [each["again"][0][1] for each in answers if each["leads"] and each["again"]]:
            return int(starts[0])
        if state.repeating:
            return 0
        return place.position if place.is_in_pass or any(each["trained"] for each in answers) else 0

    def begin(self, loader: str, cycles: bool, length: int | None) -> Pass:
        """`iter(loader)` or `loader.forever()`."""
        state, place = self._state, self.places[loader]
        if not state.context:
            self.count_whole_passes("", before_call=state.calls)
        new = Pass(loader, state.context, self._scope(), cycles, length, place.passes)
        if state.is_paused:
            return new
        new.made = self._record.tick
        new.site = frames.words_of_caller() if state.observer.saves else ""
        renews = place.exhausted_at == state.now
        new.follows = new.carried = renews and place.was_carried
        answer = state.replay.take_pass(new.key, state, length, new.site)
        answer = answer or self._held(new, renews)
        if answer:
            if look := answer.pop("look", None):
                look.first_trained, look.was_read = None, False
            new.follow(answer)
            if new.trained and not answer["ended"] and new.number + 1 >= place.passes:
                place.last, place.is_open = new, False
        self._record.add(ITER, new.context, new, None, state.counts)
        return new

    def _held(self, new: Pass, renews: bool) -> dict[str, Any] | None:
        """A pass whose `iter` lies in a body that is over: the next one stands in for it."""
        place = self.places[new.loader]
        if not (held := place.held) or held["cycles"] not in (None, new.cycles):
            return None
        name = None if renews or not held["scope"] else boundary(held["scope"], new.scope)
        carries = place.carries.get(name) if name else True
        if held["spent"]:
            new.follows = new.carried = bool(carries and held["answer"]["fed"][1])
        if held["spent"] or carries is False:
            return None
        place.held = None
        return {
            **held["answer"],
            "held": held,
            "doubted": carries is None and not self._state.repeating,
        }

    def request(self, current: Pass) -> Spot | None:
        """The script asks for a batch. It gives the one to read, or None if the pass had ended."""
        state, answer = self._state, current.answer
        is_live = not state.is_paused
        if not current.advanced:
            self._first_request(current, is_live)
        leads = is_live and current is self.lead()
        if leads and current.stepped:
            self._end_body(current)
        outer = state.iteration.statements if state.iteration else None
        if leads and current.handed <= _FIRST_FEW and outer is not None and not current.counter:
            current.counter = counting.counter_around_next(outer)
        while current.again:
            number, index, *then = current.again.pop(0)
            if not then or not current.trained:  # an evaluation's loop goes on past the point
                return number, index
            if state.catching_up and (leads or state.repeating):
                if leads:
                    state.rewind(*then)
                    if state.is_past_the_break:
                        state.come_to_the_break(current.loader, *then)
                self._seed(current, (number, index), is_live)
                return number, index
        here = Point("pass", current.loader, state.context)
        if leads and state.is_past_the_break and here == state.target:
            self.go_past_the_break()
        if leads and state.repeating and not state.repeats_iteration:
            state.leave_repeat()
        if answer and answer["ended"]:
            if answer.get("left"):
                state.reach_pass()
            elif current.trained:
                state.skip_pass()
            self._seed(current, current.spot, leads and current.index == current.length)
            return None
        is_known = current.trained if answer else current.peeks < MOST_EVENTS
        if state.repeating and is_known and not state.is_past_the_break:
            current.is_peeking, current.peeks = True, current.peeks + 1
            return current.number, max(current.index - 1, 0)
        if is_live and current.trained:
            at_end = current.index == current.length and not current.cycles
            state.just_evaluated &= at_end
            if here == state.target:
                if leads and not current.trained_here:
                    state.reach_pass()
            elif leads and current.index and state.has_trained and state.may_save_in_pass(at_end):
                upcoming = (*state.scope, (current.loader, -1))
                doubt = self.doubt_in_pass(current) or self.doubt_after_body(upcoming)
                if doubt and current.counter and not state.context and state.observer.saves:
                    raise SamestepError(f"The run can't be saved, since {doubt}.")
                state.observer.save_point(here, False, doubt)
            self._seed(current, current.spot, not state.catching_up and (leads or not at_end))
        return current.spot

    def go_past_the_break(self) -> None:
        lead = self.lead()
        if lead and lead.start and (doubt := self.doubt_in_pass(lead)):
            raise SamestepError(f"The run had left its loop in mid-pass, where {doubt}.")
        self._state.go_past_the_break(lead.loader if lead else "")

    def _first_request(self, current: Pass, is_live: bool) -> None:
        state, answer = self._state, current.answer
        current.advanced = self._record.tick + 1
        if current.cycles and not (current.trained or current.index):
            current.number = self.places[current.loader].passes
        if is_live and not state.context and not state.has_looped:
            state.observer.busy(True)
        if not is_live or self.lead():
            return
        if answer and answer["leads"] and current.context == state.context:
            self.leads[state.context] = current
        if state.observer.saves and state.may_save_in_pass(False):
            current.counter = counting.counter(is_pass=True)
            current.entry = state.observer.enter(is_outermost=not state.context)

    def _seed(self, current: Pass, spot: Spot, wanted: bool) -> None:
        # forever() has come to a pass's first batch by asking for one after the last.
        index = spot[1] or (current.cycles and current.length)
        if wanted and index and current.first_trained and spot > current.first_trained:
            self._state.draws.seed(seeds.derive(self._key, self._state.calls, index))

    def hand_out(self, current: Pass, spot: Spot) -> tuple[int, int, int]:
        """It gives what `trained` needs to know of this request."""
        state, tick = self._state, self._record.tick
        if current.is_peeking:
            current.is_peeking = False
            return current.handed, tick, current.form
        if spot == current.spot:
            current.index += 1
        current.recent.append(spot)
        current.handed, current.pending = current.handed + 1, current.pending + 1
        form = state.observer.form()
        if current.stepped:
            current.body, current.form = tick, form
        self._use(current)
        small, lead = None, self.lead()
        if current is lead or (not lead and current.handed <= _FIRST_FEW):
            is_last = not current.cycles and current.index == current.length
            small = state.observer.small_state(any_length=is_last)
        event = BATCH, state.context, current, spot, state.counts, small
        self._record.add(*event, needed=not current.stepped)
        return current.handed, tick, form

    def _use(self, current: Pass) -> None:
        scope = self._scope()
        if current is not self.lead() and not self._state.repeating:
            self.places[current.loader].learn(current.scope, scope, carries=True)
        current.scope = scope

    def _end_body(self, lead: Pass) -> None:
        self._last_body = []
        if self._state.observer.form() != lead.form:
            self._record.repeat(lead.body)
            self._state.mention_form(f"a pass over {lead.loader}")
        else:
            self._last_body = self.drop(lead.body)
        lead.last_body, lead.body = lead.body, self._record.tick

    def drop(self, since: int) -> list[Event]:
        dropped = self._record.drop(since)
        for each in dropped:
            if each.kind == ITER:
                each.subject.is_recorded = False
        return dropped

    def trained(self, current: Pass, spot: Spot, handed: int, tick: int, form: int) -> None:
        state, place = self._state, self.places[current.loader]
        if state.repeating and not current.answer:
            return
        current.pending = min(current.pending, current.handed - handed)
        if not current.trained:
            current.first_trained, current.ahead = spot, current.pending
            current.collected = not current.alive
        if not current.stepped:
            current.stepped, current.body, current.form = True, tick, form
            self._choose_lead(current)
        if state.repeating:
            return
        if not current.trained_here:
            current.trained_here = True
            self._take_over(place, current)
        current.carried |= not current.context.startswith(state.context)
        if spot[0] + 1 >= place.passes:
            place.passes, place.position = spot[0] + 1, spot[1] + 1
            place.last, place.was_carried = current, current.carried
        self._use(current)

    def _take_over(self, place: LoaderState, current: Pass) -> None:
        """`current` is trained on for the first time in this process."""
        last, answer = place.last, current.answer or {}
        if answer.get("doubted"):
            raise SamestepError(
                f"When the run was saved, the script held an unfinished pass over {current.loader} "
                "that it had begun in an earlier iteration, and nothing shows whether this pass "
                "goes on with it. To cycle, call loader.forever() above the loop; for a new pass, "
                "`del` the old iterator. To go back, pass resume= with an earlier checkpoint."
            )
        stolen = (
            last and last is not current and last.answer and not (last.stepped or last.is_spent)
        )
        if answer.get("preview") or (stolen and last and last.alive and last is self.lead()):
            raise SamestepError(
                f"The script iterates over {current.loader} another number of times than when the "
                "run was saved, so its place is lost. Make the same previews on every start and "
                "on every process, or make them with a loader of their own."
            )
        if last and last is not current and (last.exhausted or not last.is_spent):
            place.learn(last.scope, current.made_in, carries=False)
        place.held, place.is_open = None, False

    def _choose_lead(self, current: Pass) -> None:
        context, lead = self._state.context, self.lead()
        if current.context != context or not current.alive or current.follows or current is lead:
            return
        if lead and lead.advanced < current.advanced:
            current.follows = True
            return
        if lead:
            lead.follows = True
        elif not context:
            # Outside the run's loops a resume begins with the present round of the script's own.
            made = (e.subject for e in self._record.events if (e.kind, e.context) == (ITER, ""))
            same = [e for e in made if e.site == current.site and e.trained and not e.alive]
            if same:
                self._record.cut(same[0].made, current.made)
        self.leads[context] = current

    def end(self, current: Pass, exhausted: bool) -> None:
        state, place, answer = self._state, self.places[current.loader], current.answer
        led = current is self.lead() and not state.is_paused
        current.alive, current.exhausted, current.closed_at = False, exhausted, state.now
        is_look = bool(answer and not exhausted and self._give_back(current, answer))
        if exhausted and current.trained:
            place.exhausted_at, place.was_carried = state.now, current.carried
            current.scope = self._scope()
        if not current.trained:
            self._record.drop_requests(current)
        if not led:
            return
        if current.stepped and not exhausted:
            self._end_body(current)
        if current.stepped:
            self._record.put_back(self._last_body)
        ended = sum(
            each.kind == ITER
            and (each.context, each.subject.loader) == (state.context, current.loader)
            and (each.subject.trained and not each.subject.alive and not each.optional)
            for each in self._record.events
        )
        if not is_look:
            self._note_end(current)
        if state.context:
            # What follows a pass draws the same if the pass is skipped.
            key = seeds.named(state.seed, state.context + current.loader)
            state.draws.seed(seeds.derive(key, ended))

    def _give_back(self, look: Pass, answer: dict[str, Any]) -> bool:
        """A preview that the record leaves out has had the answer of the pass that follows it."""
        # Where the line can't tell, only the real pass is taken to look at the run's counts.
        is_its_own = answer["site"] == look.site if "site" in answer else frames.reads_counts()
        has_cause = (is_its_own or self.is_zipped()) and not answer["looks"]
        if look.stepped or answer["ended"] or not look.trained or has_cause:
            return False
        place, looks = self.places[look.loader], max(0, answer["looks"] - 1)
        if self._state.target and self._state.target[:3] == ("pass", look.loader, look.context):
            self._state.catching_up = True
        place.is_open, place.last = True, None if place.last is look else place.last
        if "held" in answer:
            place.held = answer["held"]
        else:
            self._state.replay.give_back(look.key, {**answer, "looks": looks, "look": look})
        return True

    def is_zipped(self) -> bool:
        """Whether a pass has just run out, which ends all those in its `zip`."""
        return any(each.exhausted_at == self._state.now for each in self.places.values())

    def note_whole(self, current: Pass, index: int, trained: Callable[[], None]) -> None:
        """The script has read batch `index` of a pass whole. A preview reads only the first."""
        if self._state.is_paused:
            return
        current.was_read = True
        if current.pending:
            self.read_whole[current] = trained
        if index > current.start and not (self._state.catching_up and current.answer):
            current.read_whole = True
            if self._whole_passes.get(current.loader, [None])[0] is not current:
                self._whole_passes[current.loader] = current, self._state.calls

    def origins(self) -> Callable[[], None] | None:
        """For a split batch: to train on it is to train on the open passes that were read whole."""
        marks = [mark for current, mark in self.read_whole.items() if current.alive]

        def mark_all() -> None:
            for mark in marks:
                mark()

        return mark_all if marks else None

    def count_whole_passes(self, context: str, before_call: float = math.inf) -> None:
        """Gives a new shuffle to the loaders that `context` has used only through `whole()`."""
        for name, (current, calls) in list(self._whole_passes.items()):
            if current.context == context and not current.cycles and calls < before_call:
                del self._whole_passes[name]
                place = self.places[name]
                if not (place.last and place.last.context == context):
                    place.passes = max(place.passes, current.number + 1)

    def forget(self, context: str) -> None:
        """Drops what belonged to an iteration that is over."""
        self.count_whole_passes(context)
        self.read_whole.clear()
        self.leads.pop(context, None)
        self._loaders_made.pop(context, None)
        for name, place in list(self.places.items()):
            if not self._state.catching_up:
                place.is_open &= place.held is not None or place.last is not None
            if name.startswith(context) and not (place.held or (place.last and place.last.alive)):
                del self.places[name]
                self.memories.pop(name, None)

    def _note_end(self, lead: Pass) -> None:
        state = self._state
        if state.is_past_the_break and not state.repeats_iteration:
            state.reach_pass()  # it is left again
        state.pass_by(state.context, lead.loader, lead.entry, is_pass=True)
        if lead.answer and lead.answer["ended"]:
            return
        place, left_at = self.places[lead.loader], None if lead.exhausted else lead.index
        lead.is_cut_by_its_counter = bool(lead.counter) and (
            lead.counter != counting.ENUMERATE or (left_at is not None and left_at == place.left_at)
        )
        place.left_at = left_at
        if not (lead.exhausted or state.context or self.is_zipped()):
            state.note_leaving()
        if not (lead.exhausted and state.context):
            state.observer.left("pass", lead.entry)

    # Why a resume from some point might go wrong. A save waits until there is no such doubt.

    def doubt_in_pass(self, lead: Pass) -> str:
        """Why a resume may go wrong in the middle of this pass."""
        if not lead.counter:
            return ""
        fix = counting.FOR_A_PASS[lead.counter]
        return f"{lead.counter} counts the batches of {lead.loader}, and would start from 0. {fix}"

    def doubt_after_body(self, upcoming: Scope) -> str:
        """Why a resume may go wrong from here, where a body ends and `upcoming` is to begin."""
        if self._state.context and self._state.record.is_blocked(self._state.context):
            return "this iteration has trained outside a `for` over a loader, and would do so again"
        for place in self.places.values():
            if not (last := place.last) or not last.alive:
                continue
            if last.pending and last.pending != last.ahead:
                requests = sum(each.subject is last for each in self._state.record.events) - 1
                if last is self.lead() or last.pending > requests:
                    return f"a batch of {last.loader} was fetched and not trained on"
            name = None if last.is_recorded or last.is_spent else boundary(last.scope, upcoming)
            if name and place.carries.get(name) is None:
                return (
                    f"the script holds an unfinished pass over {last.loader} from an earlier "
                    "iteration. Call loader.forever() above the loop, or `del` the iterator"
                )
        return ""

    def holds_a_pass(self) -> bool:
        lasts = self.last_passes()
        return any(each.alive and not (each.is_recorded or each.is_spent) for each in lasts)
