"""Counts steps, runs the loops, and knows the points at which a save is exact."""

import json
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import asdict, dataclass
from typing import Any

import torch

from samestep import seeds
from samestep.clock.place import Pass, Place
from samestep.errors import SamestepError, require_count


class Listener:
    """What the clock tells whoever saves the run. This one, for a run without a folder, is deaf."""

    def save_point(self, epoch_ended: bool) -> None:
        """The user's code for a step has finished, and no loader has advanced."""

    def caught_up(self, skipped_loops: bool) -> None:
        """A resumed script has come back to the point of its checkpoint."""

    def first_step(self) -> None:
        """This process is about to train for the first time."""

    def moved(self) -> None:
        """A loop or a pass was left. After a resume, the code that follows runs again."""

    def nothing_left(self, name: str, done: int, stopped: bool) -> None:
        """A resumed script asked for a loop that has ended."""


@dataclass
class _Loop:
    total: int
    done: int = 0
    stopped: bool = False  # left right after an evaluation, as early stopping does
    sealed: bool = False  # the script has trained on after it

    @property
    def over(self) -> bool:
        return self.done >= self.total or self.stopped or self.sealed


@dataclass
class _Iteration:
    key: str
    context: str
    is_epoch: bool
    calls_before: int


class Clock:
    def __init__(self, seed: int, device: torch.device) -> None:
        self.seed = seed
        self.steps = 0
        self.calls = 0  # to step and backward
        self.epochs = 0  # finished, in all loops
        self.context = ""
        self.iterations = 0  # begun by this process; it tells one from the next
        self.just_evaluated = False
        self.catching_up = False
        self.places: dict[str, Place] = {}
        self.listener = Listener()
        self._device = device
        self._after_key = seeds.named(seed, "after a call")
        self._request_key = seeds.named(seed, "request")
        self._loops: dict[str, _Loop] = {}
        self._begun: set[str] = set()
        self._open: list[_Iteration] = []
        self._left: list[_Iteration] = []  # by break, with no training since
        self._unsealed: list[_Loop] = []
        self._loaders: dict[str, int] = {}
        self._has_trained = False
        self._just_trained = False
        self._resumed_at_request = False
        self._skipped_loops = False

    @property
    def now(self) -> tuple[int, int]:
        return self.calls, self.iterations

    @property
    def epoch(self) -> int | None:
        """The innermost open epoch."""
        epochs = [self._loops[each.key].done for each in self._open if each.is_epoch]
        return epochs[-1] if epochs else None

    @property
    def was_left(self) -> bool:
        """Whether the script has left a loop by `break` since it last trained."""
        return self._has_trained and bool(self._left)

    @property
    def in_loop(self) -> bool:
        return bool(self._open) or any(place.open for place in self.places.values())

    def name_loader(self) -> str:
        """A name that is the same after a resume, also for a loader made inside a loop."""
        number = self._loaders[self.context] = self._loaders.get(self.context, -1) + 1
        return f"{self.context}loader {number}"

    def before_training(self) -> None:
        if self._has_trained:
            return
        for key, loop in self._loops.items():
            if key not in self._begun and not loop.over and not self._open:
                raise SamestepError(
                    f"The checkpoint was saved inside the loop {key}, but the script trains "
                    "before it gets there, and would repeat those steps. Put all training inside "
                    "run.epochs or run.range, and keep the loops' names."
                )
        if self.catching_up:
            self._catch_up()
        self.listener.first_step()
        self._has_trained = True

    def trained(self, new_batch: bool) -> None:
        """Counts a call to step or backward, and seeds the user's code that follows it."""
        self.calls += 1
        self.steps += new_batch
        self._just_trained = True
        self._resumed_at_request = self.just_evaluated = False
        if self._unsealed:
            for loop in self._unsealed:
                loop.sealed = True
            self._unsealed, self._left = [], []
        seeds.seed_all(seeds.derive(self._after_key, self.calls), self._device)

    def request_split(self) -> None:
        """A script with no loop and no loader has only this to mark its steps."""
        if self._just_trained and not self.in_loop:
            self._just_trained = False
            self.listener.save_point(epoch_ended=False)

    def request_batch(self, current: Pass, index: int, at_end: bool) -> None:
        """Called before a loader advances to batch `index`."""
        if self.catching_up and current.start and self._at_saved_iteration():
            self._catch_up()
        if self._just_trained and self._may_save_at(current, index, at_end):
            self.listener.save_point(epoch_ended=False)
        # A resumed script can't tell a preview from the saved request, so it seeds at each.
        if self._just_trained or self._resumed_at_request:
            self._just_trained = False
            seeds.seed_all(seeds.derive(self._request_key, self.calls), self._device)

    @contextmanager
    def paused(self) -> Iterator[None]:
        """In this block, a request for a batch is no save point."""
        was = self._just_trained, self._resumed_at_request, self.catching_up
        self._just_trained = self._resumed_at_request = self.catching_up = False
        try:
            yield
        finally:
            self._just_trained, self._resumed_at_request, self.catching_up = was

    def _may_save_at(self, current: Pass, index: int, at_end: bool) -> bool:
        """A resume runs the open iteration's body from its top, which must repeat no training."""
        if not self._open:
            return True
        if at_end:
            return False  # the loop's own request is about to come
        made_here = current.context == self.context and index > current.start
        return made_here or self._open[-1].is_epoch

    def _at_saved_iteration(self) -> bool:
        return all(key in self._begun or loop.over for key, loop in self._loops.items())

    def _catch_up(self) -> None:
        self.catching_up = False
        self.listener.caught_up(self._skipped_loops)

    def loop(self, total: int, name: str, is_epochs: bool) -> Iterator[int]:
        require_count("The length of a loop", total, minimum=0)
        key = self.context + json.dumps(name)
        if key in self._begun:
            raise SamestepError(
                f"This run already has a loop named {name!r}, and a resume couldn't tell the two "
                "apart. Give each its own name, as in run.epochs(5, name='fine-tune')."
            )
        self._begun.add(key)
        return self._iterate(key, name, int(total), is_epochs)

    def _iterate(self, key: str, name: str, total: int, is_epochs: bool) -> Iterator[int]:
        outer = self.context
        saved = key in self._loops
        loop = self._loops.setdefault(key, _Loop(total))
        if loop.sealed and total > loop.total:
            raise SamestepError(
                f"The loop {name!r} ran with length {loop.total} and the run has trained on since, "
                f"so it can't grow to {total}. Set it back, or start a new run folder."
            )
        loop.total, loop.stopped = total, loop.stopped and total <= loop.total
        if saved and loop.over and not loop.sealed:
            self.listener.nothing_left(name, loop.done, loop.stopped)
        self._skipped_loops |= saved and loop.sealed
        while not loop.over:
            iteration = self._enter(key, loop, is_epochs)
            try:
                yield loop.done
            except GeneratorExit:
                loop.stopped = self.just_evaluated
                self._left.append(iteration)
                self._unsealed.append(loop)
                self.listener.moved()
                raise
            finally:
                self._open.remove(iteration)
                self.context = outer
            loop.done += 1
            self.epochs += is_epochs
            self._forget(iteration.context)
            self.listener.moved()
            self.listener.save_point(epoch_ended=is_epochs)
        self._unsealed.append(loop)
        if self.catching_up and not loop.sealed and self._at_saved_iteration():
            self._catch_up()
        seeds.seed_all(seeds.named(self.seed, key), self._device)

    def _enter(self, key: str, loop: _Loop, is_epoch: bool) -> _Iteration:
        self.context = context = f"{key}={loop.done}/"
        self.iterations += 1
        self._just_trained = self.just_evaluated = False
        if self.catching_up or self._resumed_at_request:
            inside = [place.context for place in self.places.values()] + list(self._loops)
            if not any(each.startswith(context) for each in inside):
                self._resumed_at_request = False
                if self.catching_up:
                    self._catch_up()
        self._open.append(_Iteration(key, context, is_epoch, self.calls))
        seeds.seed_all(seeds.named(self.seed, context), self._device)
        return self._open[-1]

    def _forget(self, context: str) -> None:
        """Drops the loops and loaders that belonged to an iteration that is over."""
        self._resumed_at_request = False
        self._loaders.pop(context, None)
        self._left = []
        for key in [key for key in self._loops if key.startswith(context)]:
            del self._loops[key]
            self._begun.discard(key)
        for key, place in list(self.places.items()):
            place.leave(context)
            if key.startswith(context) and not place.open:
                del self.places[key]

    def reopen(self) -> None:
        """For the last save: what the script left by `break` is where a longer run goes on."""
        self._open += reversed(self._left)
        self._left = []
        for place in self.places.values():
            place.open |= place.dropped_at == self.now

    def state_dict(self, at_save_point: bool) -> dict[str, Any]:
        loops = {key: asdict(loop) for key, loop in self._loops.items()}
        if self._open and not at_save_point:
            # A save in mid-body counts the iteration as done, unless a pass in it is under way.
            last = self._open[-1]
            busy = any(p.open and p.context.startswith(last.context) for p in self.places.values())
            if self.calls > last.calls_before and not busy:
                loops[last.key]["done"] += 1
                loops = {k: v for k, v in loops.items() if not k.startswith(last.context)}
        return {
            "steps": self.steps,
            "calls": self.calls,
            "epochs": self.epochs,
            "at_request": self._just_trained,
            "loops": loops,
            "places": {key: asdict(p) for key, p in self.places.items() if p.passes},
        }

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.steps, self.calls, self.epochs = state["steps"], state["calls"], state["epochs"]
        self._resumed_at_request = state["at_request"]
        self._loops = {key: _Loop(**fields) for key, fields in state["loops"].items()}
        self.places = {key: Place(**fields) for key, fields in state["places"].items()}
        self.catching_up = True
