"""`run.parts`: the script's loop body in the place of `fn`, and the figures that it records."""

import math
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch.optim import Optimizer
from torch.optim.optimizer import register_optimizer_step_pre_hook

from samestep.checkpoint.tracked import Tracked
from samestep.errors import SamestepError
from samestep.metrics import Tally, Totals
from samestep.step.body import LOOP

# The key in `run.state` of what training has recorded, so that a resume goes on with it.
_RECORDED = "run.figures"


class Recorded:
    """What the loops have recorded since `run.figures` was last called."""

    def __init__(self, state: dict[str, Any]) -> None:
        self._state, self._evaluated = state, Tally()
        self.is_evaluating = False

    def add_training(self, totals: Totals) -> None:
        tally = Tally(self._state.get(_RECORDED))
        tally.merge(totals)
        self._state[_RECORDED] = tally.totals()
        self._evaluated, self.is_evaluating = Tally(), False

    def add_evaluation(self, totals: Totals) -> None:
        self._evaluated.merge(totals)
        self.is_evaluating = True

    def take(self) -> dict[str, Any]:
        """An evaluation's figures come first, since it came last."""
        if not self.is_evaluating:
            return Tally(self._state.pop(_RECORDED, None)).result()
        tally, self._evaluated, self.is_evaluating = self._evaluated, Tally(), False
        return tally.result()


class UpdateGuard:
    """Keeps the script's optimizers from a gradient that isn't whole, or isn't finite.

    The script may deal with a NaN itself, as a GradScaler does. So it is refused only here.
    """

    def __init__(self) -> None:
        self._error: SamestepError | None = None
        self._is_final = False

    def arm(self, error: SamestepError, is_final: bool = False) -> None:
        self.disarm()
        self._error, self._is_final = error, is_final
        self._handle = register_optimizer_step_pre_hook(self._before_step)

    def review(self, parameters: Iterable[torch.Tensor]) -> None:
        if self._error and not self._is_final and _are_finite(parameters):
            self.disarm()

    def disarm(self) -> None:
        if self._error:
            self._error = None
            self._handle.remove()

    def _before_step(self, optimizer: Optimizer, *_: object) -> None:
        assert self._error
        is_scaler_s = getattr(optimizer, "found_inf", None) is not None
        parameters = (each for group in optimizer.param_groups for each in group["params"])
        if self._is_final or not (is_scaler_s or _are_finite(parameters)):
            raise self._error


def _are_finite(parameters: Iterable[torch.Tensor]) -> bool:
    gradients = (each.grad for each in parameters if each.grad is not None)
    return all((g.coalesce().values() if g.is_sparse else g).isfinite().all() for g in gradients)


def left_early() -> SamestepError:
    return SamestepError(
        "A run.parts loop was left by `break` or `return`, so the batch's other lanes never ran. "
        "To leave out one part, use `continue`. To stop, decide below the inner loop:\n"
        "    for batch in train:\n"
        "        for x, y in run.parts(batch):\n"
        "            ...\n"
        "        if run.figures()['loss'] < 0.1:\n"
        "            break"
    )


def scaler_of(tracked: Tracked) -> torch.amp.GradScaler | None:
    found = (e for e in tracked.objects.values() if isinstance(e, torch.amp.GradScaler))
    return next((each for each in found if each.is_enabled()), None)


def overflow(tracked: Tracked) -> None:
    """In a body that a resume runs again. A GradScaler fails if it finds no gradient at all."""
    for optimizer in tracked.optimizers().values():
        trained = [p for g in optimizer.param_groups for p in g["params"] if p.requires_grad]
        for parameter in trained[:1]:
            parameter.grad = torch.full_like(parameter, math.nan)


@contextmanager
def keeping_schedules(tracked: Tracked) -> Iterator[None]:
    def rates() -> list[Any]:
        groups = (g for each in tracked.optimizers().values() for g in each.param_groups)
        return [g["lr"] for g in groups if isinstance(g.get("lr"), float)]

    before = rates()
    yield
    if rates() != before:
        raise SamestepError(
            "A learning rate changed inside a run.parts loop, whose body a process runs once for "
            f"each of its lanes. Step the scheduler below the inner loop:{LOOP}"
        )
