"""What the train state tells whoever saves the run."""

from typing import NamedTuple


class Point(NamedTuple):
    """Where a resumed script meets its checkpoint. All the code before it runs a second time.

    `kind` is "loop" for the start of the loop `name`, "pass" for the first request to the loader
    `name` in `context`, "split" for the first `run.split`, and "none" for the first step.
    `saves` counts the calls to `run.save` that lay between there and the checkpoint.
    """

    kind: str
    name: str = ""
    context: str = ""
    saves: int = 0

    def describe(self) -> str:
        if self.kind == "loop":
            return f"the loop {self.name}"
        return f"a pass over {self.name}" + f" in {self.context[:-1]}" * bool(self.context)


class Observer:
    """Hears of the script's progress. This one, for a run without a folder, does nothing."""

    def save_point(self, point: Point, due: bool) -> None:
        """The user's code for a step has finished, and no loader has advanced."""

    def set_up(self) -> None:
        """A resumed script has come to its first loop, and that holds the checkpoint's point."""

    def caught_up(self, skipped_loops: bool) -> None:
        """A resumed script is at its point. A preview looks the same, so this may come again."""

    def first_step(self) -> None:
        """This process is about to train for the first time."""

    def left(self, kind: str) -> None:
        """The script has left a "pass" or a "loop", where a longer run would have stayed."""

    def saved_too_early(self) -> None:
        """The script trains on in an iteration that `run.save` has counted as done."""

    def resumed_inexactly(self) -> None:
        """A script without loops has drawn random numbers that a resume can't draw again."""

    def nothing_left(self, name: str, done: int, stopped: bool) -> None:
        """A resumed script asked for a loop that has ended."""
