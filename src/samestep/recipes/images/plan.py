"""What --epochs, --steps and a .pth file mean for the loop."""

import math
from collections.abc import Iterator

import samestep


class Duration:
    """`adopted` counts the batches that a .pth file has behind it, which `run.steps` leaves out."""

    def __init__(
        self, epochs: int | None, steps: int | None, usual_epochs: int, per_epoch: int, adopted: int
    ) -> None:
        self._per_epoch, self._adopted = per_epoch, adopted
        self.epochs = epochs or (
            math.ceil((adopted + steps) / per_epoch) if steps else usual_epochs
        )
        steps_in_epochs = max(0, self.epochs * per_epoch - adopted)
        self.last_step = min(steps, steps_in_epochs) if steps else steps_in_epochs
        # --steps stops a run and doesn't shorten its schedule, so the rest can be trained later.
        self.schedule_steps = max(epochs or usual_epochs, self.epochs) * per_epoch

    def unseen(self, train: samestep.Loader, epoch: int) -> Iterator[samestep.Batch]:
        """The epoch's batches, without those that the .pth file was trained on."""
        return (batch for batch in train if epoch * self._per_epoch + batch.index >= self._adopted)

    def fraction_done(self, steps: int) -> float:
        """Of the rate's schedule."""
        return (self._adopted + steps) / self.schedule_steps

    def note_new_schedule(self, run: samestep.Run) -> None:
        steps = self.schedule_steps
        if run.state.setdefault("planned steps", steps) != steps:
            run.print(
                f"note: the rate's schedule now spans {steps:,} steps, so the rate jumps here"
            )
            run.state["planned steps"] = steps
