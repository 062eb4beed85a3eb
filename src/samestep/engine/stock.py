"""Tells a script that a framework's own loop, under a `Run`, doesn't go through samestep."""

import traceback

from samestep.base.errors import notice_once
from samestep.position.state import TrainState

# By the module that steps the optimizer: what it is, and what to use.
_LOOPS = {
    "transformers.trainer": ("transformers.Trainer", "samestep.hf.Trainer(..., lanes=L)"),
    "lightning.pytorch.trainer.trainer": (
        "Lightning's Trainer",
        "Trainer(strategy=samestep.lightning.Strategy(lanes=L))",
    ),
}
_LOOPS["pytorch_lightning.trainer.trainer"] = _LOOPS["lightning.pytorch.trainer.trainer"]


class StockLoops:
    """It is called after each step of any optimizer."""

    def __init__(self, state: TrainState, speaks: bool) -> None:
        self._state, self._calls, self.speaks = state, state.calls, speaks

    def __call__(self, _: object) -> None:
        before, self._calls = self._calls, self._state.calls
        if before != self._calls or not self.speaks:
            return
        for frame, _ in traceback.walk_stack(None):
            if found := _LOOPS.get(frame.f_globals.get("__name__", "")):
                notice_once(
                    "a stock loop",
                    f"{found[0]} is training by itself, and samestep.Run doesn't cover that: the "
                    f"result depends on the process count. Use {found[1]}, and remove the Run.",
                )
                self.speaks = False
                return
