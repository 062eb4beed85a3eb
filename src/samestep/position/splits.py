"""Batches that the script makes itself and gives to `run.split`. The run can't see their origin.

A loop may draw its next batch at the end of an iteration, as nanoGPT's does. A resume then runs the
last iteration again, which draws it. Any other source that starts again shows in its first batch.
"""

from collections.abc import Callable

from samestep.base.errors import SamestepError
from samestep.position.loops import Iteration, Loop, Observer
from samestep.state.draws import Draws


class Splits:
    def __init__(self, draws: Draws, observer: Observer) -> None:
        self._draws, self.observer = draws, observer
        # Whether a script without loops draws random numbers between its steps.
        self.draws_between = False
        # Checksums of the first batches of finished loops that draw ahead. If the first split batch
        # after a resume is one of them, the script has drawn it from the beginning again.
        self.stale: set[int | None] = set()

    def note_draws(self, calls: int) -> None:
        # Looking costs as much as a small step, so it is done ever more seldom.
        if not self.draws_between and calls.bit_count() <= 2:
            self.draws_between = self._draws.has_drawn()

    def mention_draws(self) -> None:
        if self.draws_between:
            self.observer.say(
                "this script draws random numbers between steps outside any loop of the run, so "
                "the bits may differ from those of an unbroken run. Loop with run.range."
            )

    def note_request(self, loop: Loop, iteration: Iteration) -> None:
        if iteration.number == 0 and self.observer.saves and not iteration.trained:
            loop.draws_first = self._draws.has_drawn()

    def note_call(self, loop: Loop, iteration: Iteration, checksum: Callable[[], int]) -> None:
        if self.stale and not iteration.is_answered:
            stale, self.stale = self.stale, set()
            if checksum() in stale:
                raise _stale(iteration)
        if iteration.number == 0:
            if not iteration.trained:
                loop.opening = checksum()
            if not loop.draws_first:
                loop.draws |= self._draws.has_drawn()
        if iteration.trained or loop.opening is None:
            return
        if iteration.number == 1:
            loop.varies = checksum() != loop.opening
            loop.draws_ahead &= loop.varies
        elif iteration.follows_resume and loop.varies and checksum() == loop.opening:
            self._mention_stale(loop, iteration)

    def note_end(self, loop: Loop, iteration: Iteration) -> None:
        if iteration.number == 0 and loop.opening is not None and not iteration.is_repeat:
            loop.draws |= self._draws.has_drawn()
            # One step costs little to repeat, so in run.range other draws at its top don't matter.
            loop.draws_ahead = loop.draws and not (loop.draws_first and iteration.is_epoch)

    def _mention_stale(self, loop: Loop, iteration: Iteration) -> None:
        if loop.draws:
            raise _stale(iteration)
        self.observer.say(
            f"the loop {iteration.name!r} goes on with the batch that it began with. If that comes "
            "from an iterator or a generator of the script's own, it has started again, and the "
            "bits will differ. Use run.loader, or index by run.steps."
        )


def _stale(iteration: Iteration) -> SamestepError:
    return SamestepError(
        f"After this resume the loop {iteration.name!r} goes on with the run's first batch, as "
        "happens when each batch is fetched an iteration ahead. Draw it at the top of the body."
    )
