"""Acts on a step's figures once the host has them: it counts a skipped step, or raises."""

import math
from typing import Any

import torch

from samestep.base.errors import SamestepError, notice_once, numbered
from samestep.base.scalars import Scalar
from samestep.data.batch import rows_of, samples_of
from samestep.engine.agreement import different_split
from samestep.engine.call import Runner
from samestep.engine.guards import UpdateGuard, are_finite
from samestep.engine.hooks import GradientHooks
from samestep.engine.passes import Passes, Task
from samestep.engine.result import Figures, Unread
from samestep.parallel.reducer import squared_norm
from samestep.trace import rows


class Backlog:
    """On a GPU a step is settled when the next has been queued, or before a save or an evaluation.

    So the host is never more than one step ahead, and the device always has work.
    """

    def __init__(
        self, runner: Runner, hooks: GradientHooks, state: dict[str, Any], skips_nonfinite: bool
    ) -> None:
        """`state` is the script's `run.state`, where skipped steps are counted."""
        self._runner, self._hooks, self._state = runner, hooks, state
        self.skips_nonfinite = skips_nonfinite
        self._last: tuple[Task, Unread] | None = None
        self._is_counted, self.guard = False, UpdateGuard()
        # Whether the unsettled step will raise. The next one must then change nothing.
        self.halted: Scalar = False

    def defer(self, task: Task, unread: Unread, raises: Scalar) -> None:
        self.settle()
        self._last, self._is_counted, self.halted = (task, unread), False, raises

    def settle(self) -> None:
        """Every process calls this."""
        if self._last:
            (task, unread), self._last, self.halted = self._last, None, False
            self.conclude(task, unread.figures, self._is_counted)

    def update_state(self) -> None:
        """One process may call this alone, so it doesn't raise for the step."""
        if self._last and not self._is_counted:
            self._is_counted = True
            self._count(self._last[1].figures)

    def _count(self, figures: Figures) -> None:
        if figures.verdict.nonfinite and not figures.verdict.fails:
            self._state["skipped_steps"] = self._state.get("skipped_steps", 0) + 1

    def conclude(self, task: Task, figures: Figures, is_counted: bool = False) -> None:
        """Every process calls this."""
        if figures.processes_differ:
            self._runner.tracked.require_equal(task.request.what, task.step - 1)
            raise different_split(task.step)
        if figures.row and (trace := self._runner.trace):
            row, settings = figures.row
            trace.add(
                row._replace(kind=rows.FAILED) if figures.verdict.fails else row, settings.by_name
            )
        if figures.lanes.remark and self._runner.comm.rank == 0:
            notice_once("the objective", figures.lanes.remark)
        if figures.verdict.fails:
            raise self._nonfinite(task, figures.lanes.bad_lanes)
        if figures.verdict.nonfinite and task.request.keeps_nonfinite:
            self.guard.arm(self._nonfinite(task, figures.lanes.bad_lanes), are_finite)
        elif not is_counted:
            self._count(figures)

    def _nonfinite(self, task: Task, lanes: list[int]) -> SamestepError:
        what, where = "The loss", ""
        masked = (
            " If all of a lane's targets are masked, its mean is NaN: return "
            "samestep.Mean(loss, count), which leaves out a count of 0."
        ) * bool(lanes)
        if not lanes:
            found = {} if task.request.calls_backward else self._bad_gradients(task)
            lanes = sorted(found)
            what = f"The gradient of {found[lanes[0]]}" if found else "The summed gradient"
        if lanes:
            rows = rows_of(task.request.batch, lanes[0])
            samples = ", ".join(map(str, samples_of(task.request.batch, rows)[:64]))
            samples += " ..." * (len(rows) > 64)
            where = f", in {numbered('lane', lanes)}. Lane {lanes[0]} has the samples [{samples}]"
        return SamestepError(
            f"{what} is NaN or infinite in step {task.step}{where}.\nNo weight was changed. Check "
            "the samples and the learning rate, or leave such steps out with "
            "samestep.Run(..., skip_nonfinite=True)." + masked
        )

    def _bad_gradients(self, task: Task) -> dict[int, str]:
        """A parameter's name, by lane. The lanes run again, since the sum hides the guilty one."""
        finder, names = _Finder(), self._runner.tracked.names()
        passes = Passes(self._runner, self._hooks, task, finder)
        try:
            passes.run_lanes()
            found, _ = passes.call.all_gather(list(finder.first.items()), [])
        finally:
            passes.call.drop()
        parameters = task.plan.reducer.parameters
        return {lane: names[id(parameters[i])] for each in found for lane, i in each}


class _Finder:
    def __init__(self) -> None:
        self.first: dict[int, int] = {}

    def add(self, lane: int, index: int, gradient: torch.Tensor) -> None:
        if not math.isfinite(squared_norm([gradient], gradient.device)):
            self.first[lane] = min(index, self.first.get(lane, index))

    def end_lane(self, lane: int) -> None:
        pass
