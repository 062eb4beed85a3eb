"""Counts steps, runs the loops, and knows the points at which a save is exact."""

import json
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import asdict
from functools import partial
from typing import Any

from samestep import seeds
from samestep.errors import SamestepError, require_count
from samestep.loop.draws import Draws
from samestep.loop.iterators import Iterators
from samestep.loop.loader_state import LoaderIterator
from samestep.loop.loops import Iteration, Loop, Numbers, Observer, Point
from samestep.stopwatch import Stopwatch


class TrainState:
    def __init__(self, seed: int, draws: Draws, stopwatch: Stopwatch, observer: Observer) -> None:
        self.seed = seed
        self.steps = 0
        self.calls = 0  # to step and backward
        self.epochs = 0  # finished, in all loops
        self.context = ""
        self.iterations = 0  # begun by this process; it tells one from the next
        self.just_evaluated = False
        self.iterators = Iterators()
        self._observer = observer
        self.stopwatch = stopwatch
        # The checkpoint's point, until the first step; and whether the script has yet to reach it.
        self.target: Point | None = None
        self.catching_up = False
        self.draws = draws
        self._after_key = seeds.named(seed, "after a call")
        self._request_key = seeds.named(seed, "request")
        self._loops: dict[str, Loop] = {}
        self._begun: set[str] = set()
        self._open: list[Iteration] = []
        # Since the last training: the iterations left by break, and the loops that have ended.
        self._left: list[Iteration] = []
        self._ended: list[str] = []
        self._saves = 0
        self._paused = self._has_trained = self._just_trained = False
        self._skipped_loops = self._draws_between_splits = False

    @property
    def now(self) -> tuple[int, int]:
        return self.calls, self.iterations

    @property
    def epoch(self) -> int | None:
        """The innermost open epoch."""
        epochs = [self._loops[each.key].done for each in self._open if each.is_epoch]
        return epochs[-1] if epochs else None

    def open_loops(self) -> list[tuple[Loop, bool]]:
        """From the outermost in, each with whether it counts epochs."""
        return [(self._loops[each.key], each.is_epoch) for each in self._open]

    @property
    def was_left(self) -> bool:
        """Whether the script has left a loop by `break` since it last trained."""
        return self._has_trained and bool(self._left)

    @property
    def replaying(self) -> bool:
        """Whether a resumed script may still be on its way to the checkpoint's point."""
        return self.catching_up or (self.target is not None and self.target.kind == "pass")

    def detach(self) -> None:
        """After the run's end, a loop that is still open must not save."""
        self._observer = Observer()

    def before_training(self) -> None:
        if self._has_trained:
            return
        if self.catching_up and self.target and self.target.kind in ("loop", "pass"):
            raise SamestepError(
                f"The checkpoint was saved in {self.target.describe()}, but the script trains "
                "before it gets there, and would repeat those steps. Put all training inside "
                "run.epochs or run.range and keep the loops' names. Above a batch loop, train only "
                "`if loader.position == 0`."
            )
        self._observer.first_step()
        self.stopwatch.restart()
        self._has_trained, self.catching_up, self.target = True, False, None

    def trained(self, new_batch: bool) -> None:
        """Counts a call to step or backward, and seeds the user's code that follows it."""
        self.calls += 1
        self.steps += new_batch
        self.iterators.read_whole.clear()
        self._just_trained, self.just_evaluated, self._saves = True, False, 0
        for iteration in self._open:
            iteration.trained = True
            if iteration.counted_as_done:
                iteration.counted_as_done = False
                self._observer.saved_too_early()
        if self._ended:
            for key in self._ended:
                self._loops[key].sealed = True
            self._ended, self._left = [], []
        self.draws.seed(seeds.derive(self._after_key, self.calls))

    def note_whole(self, current: LoaderIterator, index: int, trained: Callable[[], None]) -> None:
        """The script has read batch `index` of a pass whole. A preview reads only the first."""
        if self._paused:
            return
        if current.pending:
            self.iterators.read_whole[current] = trained
        if index > current.start:
            current.read_whole = True
            if self.iterators.whole_passes.get(current.loader, [None])[0] is not current:
                self.iterators.whole_passes[current.loader] = current, self.calls

    def origins(self) -> Callable[[], None] | None:
        """For a split batch: to train on it is to train on the open passes that were read whole."""
        marks = [mark for current, mark in self.iterators.read_whole.items() if current.alive]

        def mark_all() -> None:
            for mark in marks:
                mark()

        return mark_all if marks else None

    def request_split(self) -> None:
        """A script with no loop and no loader has only this to mark its steps."""
        if self._open or self._paused:
            return
        if self.target == Point("split"):
            self._catch_up()
            if self._draws_between_splits:
                self._observer.resumed_inexactly()
        elif self._just_trained and not self._ended and not self.iterators.lead(""):
            self._just_trained = False
            # Looking costs as much as a small step, so it is done ever more seldom.
            if not self._draws_between_splits and self.calls.bit_count() <= 2:
                self._draws_between_splits = self.draws.has_drawn()
            self._observer.save_point(Point("split"), due=False)
        else:
            return
        self.draws.seed(seeds.derive(self._request_key, self.calls))

    def request_batch(self, current: LoaderIterator, index: int, at_end: bool) -> None:
        """Called before `current` advances to batch `index`."""
        current.advanced = current.advanced or self.iterators.tick()
        # A preview isn't trained on, and forever() has just asked for the end of its last pass.
        if self._paused or not current.trained or index == 0:
            return
        self.just_evaluated = self.just_evaluated and at_end
        here = Point("pass", current.loader, self.context)
        if here == self.target:
            if current.start == index and current.context == self.context:
                self.iterators.take_up(current)
                for iteration in self._open:
                    iteration.trained = True
                self._catch_up()
        elif current is self.iterators.lead(self.context) and self._may_save(at_end):
            self._observer.save_point(here, due=False)
        if not self.catching_up and (not at_end or current is self.iterators.lead(self.context)):
            self.draws.seed(seeds.derive(self._request_key, self.calls, index))

    def _may_save(self, at_end: bool) -> bool:
        # An iteration of run.range is one step, however many batches it takes. At the end of an
        # epoch's pass, the epoch's own save is about to come.
        if self._open and (at_end or not self._open[-1].is_epoch):
            return False
        return self._has_trained and self.iterators.all_trained(self.context)

    def end_pass(self, current: LoaderIterator, exhausted: bool) -> None:
        place = self.iterators.place(current.loader)
        led = current is self.iterators.lead(self.context) and not self._paused
        current.alive = False
        place.end(current, exhausted, self.now)
        if led:
            if not exhausted:
                self._observer.left("pass")
            self.seed_after_pass(current.loader)

    def seed_after_pass(self, loader: str) -> None:
        """Seeds the code that follows a pass, so that it draws the same if the pass is skipped."""
        if self.context:
            ended = self.iterators.place(loader).ended_so_far()
            self.draws.seed(seeds.derive(seeds.named(self.seed, self.context + loader), ended))

    @contextmanager
    def paused(self) -> Iterator[None]:
        """In this block, a request for a batch is no save point."""
        was, self._paused = self._paused, True
        try:
            yield
        finally:
            self._paused = was

    def _catch_up(self) -> None:
        if self.catching_up and not self._begun:
            self._observer.set_up()
        self.catching_up = False
        self._observer.caught_up(self._skipped_loops)

    def loop(self, total: int, name: str, is_epochs: bool) -> Iterator[int]:
        require_count("The length of a loop", total, minimum=0)
        key = self.context + json.dumps(name)
        if key in self._begun:
            raise SamestepError(
                f"This run already has a loop named {name!r}, and a resume couldn't tell the two "
                "apart. Give each its own name, as in run.epochs(5, name='fine-tune')."
            )
        self._begun.add(key)
        return Numbers(partial(self._iterate, key, name, int(total), is_epochs))

    def _iterate(self, key: str, name: str, total: int, is_epochs: bool) -> Iterator[int]:
        outer, saved = self.context, key in self._loops
        loop = self._loops.setdefault(key, Loop(total))
        loop.resize(name, total)
        if saved and loop.over and not loop.sealed and not outer:
            self._observer.nothing_left(name, loop.done, loop.stopped)
        self._approach(key, loop)
        while not loop.over:
            iteration = self._enter(key, loop, is_epochs)
            try:
                yield loop.done
            except GeneratorExit:
                loop.stopped = self.just_evaluated
                self._left.append(iteration)
                self._end(key, left=True)
                raise
            finally:
                self._open.remove(iteration)
                self.context = outer
            loop.done += 1
            self.epochs += is_epochs
            self._forget(iteration.context)
            # What follows the last iteration may edit the weights, so it is saved as it ends.
            self._observer.save_point(Point("loop", key), is_epochs or (loop.over and not outer))
        self._end(key, left=not outer)

    def _approach(self, key: str, loop: Loop) -> None:
        """A resumed script begins the loop `key`."""
        if not self.catching_up or not self.target:
            return
        kind, name, context, _ = self.target
        inside = (name if kind == "loop" else context).startswith(f"{key}=")
        is_target = (kind, name) == ("loop", key)
        if (inside or is_target) and not self.context and not self._skipped_loops:
            self._observer.set_up()
        if is_target or (inside and loop.over):
            self._catch_up()
        self._skipped_loops |= loop.over

    def _enter(self, key: str, loop: Loop, is_epoch: bool) -> Iteration:
        self.context = f"{key}={loop.done}/"
        self.iterations += 1
        self.just_evaluated, self._saves = False, 0
        self._open.append(Iteration(key, self.context, is_epoch))
        self.draws.seed(seeds.named(self.seed, self.context))
        return self._open[-1]

    def _end(self, key: str, left: bool) -> None:
        self._ended.append(key)
        self._saves = 0
        if left:
            self._observer.left("loop")
        self.draws.seed(seeds.named(self.seed, key))

    def _forget(self, context: str) -> None:
        """Drops the loops and loaders that belonged to an iteration that is over."""
        if self.target and (self.target.context + self.target.name).startswith(context):
            if self.catching_up:  # the script has changed, and no longer comes to its point
                self._catch_up()
            self.target = None
        self._left = []
        self._ended = [key for key in self._ended if not key.startswith(context)]
        for key in [key for key in self._loops if key.startswith(context)]:
            del self._loops[key]
            self._begun.discard(key)
        self.iterators.forget(context)

    def point_of_call(self) -> Point:
        """The point of a call to `run.save`, which counts the step or epoch as done."""
        self._saves += 1
        point = self._point()
        if point.kind == "loop" and self._open and self._open[-1].trained:
            self._open[-1].counted_as_done = True
            self.iterators.count_whole_passes(self.context)
        return point

    def point_of_end(self) -> Point:
        """The point of the last save. What a `break` has left is where a longer run goes on."""
        if self._left:
            innermost = self._left[0].context
            self._open += [each for each in self._left[::-1] if innermost.startswith(each.context)]
            self._left, self.context = [], innermost
        stopped = any(self._loops[each.key].stopped for each in self._open)
        if not stopped and (self._open or not self._ended):
            self.iterators.reopen(self.context, self.now)
        return self._point()

    def _point(self) -> Point:
        last = self._open[-1] if self._open else None
        lead = self.iterators.lead(self.context)
        # In run.range, a generator's pass is taken to feed all the iterations.
        if lead and not (last and lead.in_generator and not last.is_epoch):
            return Point("pass", lead.loader, self.context)
        if last:
            return Point("loop", last.key, saves=0 if last.trained else self._saves)
        return Point("loop", self._ended[-1], saves=self._saves) if self._ended else Point("none")

    def state_dict(self, point: Point) -> dict[str, Any]:
        loops, epochs = {key: asdict(loop) for key, loop in self._loops.items()}, self.epochs
        last = self._open[-1] if self._open else None
        if last and last.trained and (point.kind, point.name) == ("loop", last.key):
            loops[last.key]["done"] += 1
            loops = {key: loop for key, loop in loops.items() if not key.startswith(last.context)}
            epochs += last.is_epoch
        return {
            "steps": self.steps,
            "calls": self.calls,
            "epochs": epochs,
            "point": point._asdict(),
            "draws_between_splits": self._draws_between_splits,
            "loops": loops,
            "places": self.iterators.state_dict(),
        }

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.steps, self.calls, self.epochs = state["steps"], state["calls"], state["epochs"]
        self.target, self.catching_up = Point(**state["point"]), True
        self._draws_between_splits = state["draws_between_splits"]
        self._loops = {key: Loop(**fields) for key, fields in state["loops"].items()}
        self.iterators.load_state_dict(state["places"])
