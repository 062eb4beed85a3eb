"""`run.parts`: the script's loop body in the place of `fn`, and the figures that it records."""

import math
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch.amp import GradScaler

from samestep.base.errors import SamestepError
from samestep.data.batch import Batch
from samestep.engine.backlog import Backlog
from samestep.engine.body import LOOP
from samestep.engine.call import Runner
from samestep.engine.guards import UpdateGuard
from samestep.engine.passes import Request
from samestep.engine.result import Result
from samestep.metrics import Tally, Totals
from samestep.state.tracked import Tracked

# The key in `run.state` of what training has recorded, so that a resume goes on with it.
_RECORDED = "run.figures"


class PartsLoops:
    """What is done around each `run.parts` loop, and what the loops have recorded."""

    def __init__(self, runner: Runner, backlog: Backlog, state: dict[str, Any]) -> None:
        self._runner, self._tracked, self._backlog = runner, runner.tracked, backlog
        self._state, self._evaluated = state, Tally()
        self.is_evaluating = False
        self.untracked_scalers: list[GradScaler] = []
        # It was found when a loop was closed, where nothing can be raised.
        self._fault: SamestepError | None = None

    def require_none_left_early(self) -> None:
        if self._fault:
            raise self._fault

    def note_left_early(self) -> SamestepError:
        self._fault = _left_early()
        self._backlog.guard.arm(self._fault, lambda _: False)
        return self._fault

    def request(self, batch: Batch) -> Request:
        held = (*self._tracked.objects.values(), *self.untracked_scalers)
        scaler = next((e for e in held if isinstance(e, GradScaler) and e.is_enabled()), None)
        scale = None
        if scaler:  # this also starts it on a process whose lanes have no samples
            scale = scaler.scale(torch.ones((), device=self._runner.comm.device))
        skips = self._runner.precision.scales or (self._backlog.skips_nonfinite and not scaler)
        return Request(
            "parts", None, batch, calls_backward=True, loss_scale=scale, keeps_nonfinite=not skips
        )

    def add_training(self, request: Request, result: Result, is_repeat: bool) -> None:
        """`is_repeat` says that a resume has run the body again, without training."""
        tally = Tally(self._state.get(_RECORDED))
        tally.merge(result.metrics)
        self._state[_RECORDED] = tally.totals()
        self._evaluated, self.is_evaluating = Tally(), False
        had_no_backward = result.skipped and not result.grad_norm and math.isnan(result.loss)
        if had_no_backward and request.keeps_nonfinite and not is_repeat:
            _after_no_backward(self._backlog.guard, self._tracked, Tally(result.metrics).result())
        if is_repeat and request.loss_scale is not None:
            _overflow(self._tracked)

    def add_evaluation(self, totals: Totals) -> None:
        self._evaluated.merge(totals)
        self.is_evaluating = True

    @property
    def has_scores(self) -> bool:
        """A loop without autograd that records nothing, such as a teacher's, is no evaluation."""
        return bool(self._evaluated.totals())

    def take_figures(self) -> dict[str, Any]:
        """Those since the last call. An evaluation's come first, since it came last."""
        tally = self._evaluated if self.has_scores else Tally(self._state.pop(_RECORDED, None))
        self._evaluated, self.is_evaluating = Tally(), False
        return tally.result()


def _left_early() -> SamestepError:
    return SamestepError(
        "A run.parts loop was left by `break` or `return`, so the batch's other lanes never ran. "
        "To leave out one part, use `continue`. To stop, decide below the inner loop:\n"
        "    for batch in train:\n"
        "        for x, y in run.parts(batch):\n"
        "            ...\n"
        "        if run.figures()['loss'] < 0.1:\n"
        "            break"
    )


def _after_no_backward(guard: UpdateGuard, tracked: Tracked, figures: dict[str, Any]) -> None:
    """Every lane may have left its part out. But then no gradient may turn up afterwards."""
    empty = {id(each) for each in tracked.parameters().values() if each.grad is None}
    error = SamestepError(
        "No lane called backward in the run.parts loop, and yet there is a gradient. One that is "
        f"made below that loop has only this process's lanes. Call backward in its body:{LOOP}"
    )
    guard.arm(error, lambda held: not any(p.grad is not None and id(p) in empty for p in held))
    has_loss = isinstance(loss := figures.get("loss"), float) and math.isfinite(loss)
    if has_loss or (figures and not any(each.training for each in tracked.modules())):
        raise SamestepError(
            "A run.parts loop recorded figures and called no backward, and it would count as a "
            "training step. For an evaluation, put `with torch.no_grad():` around the loop."
        )


def _overflow(tracked: Tracked) -> None:
    """In a body that a resume runs again. A GradScaler fails if it finds no gradient at all."""
    for optimizer in tracked.optimizers().values():
        trained = [p for g in optimizer.param_groups for p in g["params"] if p.requires_grad]
        for parameter in trained[:1]:
            parameter.grad = torch.full_like(parameter, math.nan)


@contextmanager
def refusing_loop_edits(tracked: Tracked, state: dict[str, Any]) -> Iterator[None]:
    """A process runs the body once for each of its lanes, so these would differ by the count."""

    def rates() -> list[Any]:
        groups = (g for each in tracked.optimizers().values() for g in each.param_groups)
        return [g["lr"] for g in groups if isinstance(g.get("lr"), float)]

    def values() -> dict[str, Any]:
        return {
            key: (id(each), len(each)) if isinstance(each, list | dict) else id(each)
            for key, each in state.items()
            if key != "skipped_steps"
        }

    before, held = (rates(), values()), [*state.values()]  # held, so that no id is used again
    yield
    if rates() != before[0]:
        raise SamestepError(
            "A learning rate changed inside a run.parts loop, whose body a process runs once for "
            f"each of its lanes. Step the scheduler below the inner loop:{LOOP}"
        )
    if changed := [key for key, sign in values().items() if before[1].get(key) != sign]:
        raise SamestepError(
            f"run.state[{changed[0]!r}] changed inside a run.parts loop, whose body a process runs "
            "once for each of its lanes. Use run.record there, and run.figures() below the loop."
        )
    del held
