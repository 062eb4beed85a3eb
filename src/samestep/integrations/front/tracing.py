"""The trace of a framework's training, which lies beside that framework's checkpoints."""

from collections.abc import Callable
from pathlib import Path
from typing import Any

from samestep.base import compat
from samestep.run import Run
from samestep.trace.rows import FILE


class FrontTrace:
    """Every process makes the same calls. Training is `place`, and then `start` or `resume`."""

    def __init__(self, run: Run, no_sync: bool) -> None:
        # The precision is the framework's.
        self._run, self._conditions = run, run.conditions
        self._conditions["precision"] = ""
        self._conditions["no_sync"] = no_sync
        self.steps: Callable[[], int] = lambda: self._run.position.steps
        self._path: Path | None = None
        self._source: Path | None = None
        self._trace, self._is_due = run.new_trace(None), False

    def place(
        self, folder: Path | None, of_the_checkpoint: Path | None, steps: Callable[[], int]
    ) -> None:
        """Without a folder nothing is hashed. `steps` gives the framework's own count."""
        self.steps = steps
        self._path = folder and folder.absolute() / FILE
        self._source = of_the_checkpoint and of_the_checkpoint.absolute() / FILE

    def start(self) -> None:
        self._trace.close()
        self._trace, self._is_due = self._run.new_trace(self._path), False

    def resume(self, state: dict[str, Any]) -> None:
        self.start()
        source = self._source if self._path else None
        self._trace.resume(state["settings"], state.get("trace"), state["counts"][1], source)
        self._is_due = True

    def before_step(self) -> int:
        """It gives the step's number."""
        self._trace.require_no_refusal()
        if self._is_due:
            self._is_due = False
            self._trace.begin(self.steps() + 1)
        return self.steps() + 1

    def wants_a_trial(self, has_next_step: bool) -> bool:
        return self._trace.wants_a_trial(has_next_step and self._run.engine.trace is not None)

    def refuse_other_data(self) -> None:
        self._trace.found_other_data(self.steps(), "the train loader")

    def move_to(self, run: Run) -> None:
        """For a run that has begun again."""
        vars(run)["conditions"], self._trace.comm = self._conditions, run.engine.comm
        self._run, run.engine.trace = run, self._run.engine.trace

    def saved(self) -> dict[str, Any]:
        return {"settings": self._conditions, "trace": self._trace.seal}

    def end(self) -> None:
        if self._run.is_open:
            engine, trained = self._run.engine, None
            engine.settle()
            if self._is_due:  # a resume behind the last batch, so no step has named the weights
                trained = compat.trainable(engine.tracked.modules()) if self._trace.compares else []
            engine.trace_weights(self._run.position.calls, self.steps(), trained)
        self._trace.close()
