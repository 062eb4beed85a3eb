"""Catches training that goes past the engine, or on a gradient that it hasn't finished."""

import traceback
from collections.abc import Callable, Sequence

import torch
from torch.optim import Optimizer
from torch.optim.optimizer import register_optimizer_step_pre_hook

from samestep.base.errors import SamestepError, notice_once

Parameters = Sequence[torch.Tensor]


class UpdateGuard:
    """Keeps the script's optimizers from a gradient that isn't whole, or isn't finite.

    The script may deal with a NaN itself, as a GradScaler does. So it is refused only here.
    """

    def __init__(self) -> None:
        self._error: SamestepError | None = None

    def arm(self, error: SamestepError, is_sound: Callable[[Parameters], bool]) -> None:
        self.disarm()
        self._error, self._is_sound = error, is_sound
        self._handle = register_optimizer_step_pre_hook(self._before_step)

    def review(self, parameters: Parameters) -> None:
        if self._error and self._is_sound(parameters):
            self.disarm()

    def disarm(self) -> None:
        if self._error:
            self._error = None
            self._handle.remove()

    def _before_step(self, optimizer: Optimizer, *_: object) -> None:
        assert self._error
        is_from_scaler = getattr(optimizer, "found_inf", None) is not None
        parameters = [each for group in optimizer.param_groups for each in group["params"]]
        if not (self._is_sound(parameters) or (is_from_scaler and self._is_sound is are_finite)):
            raise self._error


def are_finite(parameters: Parameters) -> bool:
    gradients = (each.grad for each in parameters if each.grad is not None)
    return all((g.coalesce().values() if g.is_sparse else g).isfinite().all() for g in gradients)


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
    """Tells a script that a framework's own loop, under a `Run`, doesn't go through samestep.

    It is called after each step of any optimizer.
    """

    def __init__(self, speaks: bool) -> None:
        self.speaks, self.has_trained = speaks, False

    def __call__(self, _: object) -> None:
        is_ours, self.has_trained = self.has_trained, False
        if is_ours or not self.speaks:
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
