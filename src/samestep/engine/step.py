"""One training step. `Run.train_on` shows its order: begin, the lanes, reduce, commit."""

from dataclasses import replace
from typing import Any, NamedTuple

from samestep.base import seeds
from samestep.base.stopwatch import EXCHANGE, OTHER, UPDATE
from samestep.engine import agreement
from samestep.engine.backlog import Backlog
from samestep.engine.call import Runner
from samestep.engine.evidence import Evidence, StepSettings
from samestep.engine.hooks import GradientHooks
from samestep.engine.passes import Gradients, LaneReport, Passes, Task, unit_of
from samestep.engine.result import Figures, Result, Unread, decide, read_lanes, row_of, total_of
from samestep.parallel.optimizer import is_observed
from samestep.parallel.reducer import GradientReport
from samestep.trace import hashes, rows


class StepReport(NamedTuple):
    """What each process tells the others, in the all-gather that ends the lanes."""

    lanes: list[LaneReport]
    gradients: GradientReport
    weights: agreement.Sign | None
    # Where the checksums of a split batch that lies on a GPU are among the tensors.
    batch_sums: int | None
    optimizer_is_observed: bool
    # For the trace: this process's share of the weights' hash, and its lanes' parts'.
    hashed_weights: hashes.Entry | None
    hashed_parts: list[hashes.Entry]


class Step(Passes):
    """Every process calls `run_lanes` or goes through `parts`, then `reduce`, then `commit`.

    Only `commit` changes the weights, the optimizer, the loss scale, metrics and carried state.
    Until then, `drop` puts the modules back, and the same step can be made again.
    """

    result: Result

    def __init__(
        self,
        runner: Runner,
        hooks: GradientHooks,
        backlog: Backlog,
        task: Task,
        begins: bool = True,
    ) -> None:
        super().__init__(runner, hooks, task, task.plan.reducer)
        self._backlog, self._is_summing = backlog, False
        self._hashed: tuple[hashes.Entry | None, list[hashes.Entry]] = None, []
        self._evidence: Evidence | None = None
        if begins:
            self.begin_sum()

    def begin_sum(self) -> None:
        runner, request, (_, reducer, _, check, _) = self.runner, self.request, self.task.plan
        if not request.optimizers:
            check.note_update()  # the script's own update is an edit that hides no difference
        self._sign = check.sign(self.tensors, runner.comm.device) if runner.comm.size > 1 else None
        self._sums_at = runner.agreement.note_step(
            request.batch, request.optimizers, request.clip, self.tensors
        )
        # From now on each lane's gradients go to the reducer, which may send full buckets.
        reducer.is_hashed = runner.trace is not None
        reducer.begin()
        self._is_summing = True

    def _before_lanes(self) -> None:
        runner, task = self.runner, self.task
        if runner.trace:
            optimizers = self.request.optimizers or runner.tracked.optimizers().values()
            self._settings = StepSettings(optimizers, self.request.clip)
            parts = [hashes.of_nest(lane.part) for lane in self.call.lanes]
            weights = task.plan.sample.share(task.call, runner.comm)
            self._hashed = weights.entry(self.tensors), [e.entry(self.tensors) for e in parts]

    def reduce(self) -> None:
        """Compares the processes and finishes the sum. Then all have the same `verdict`."""
        runner, request, reducer = self.runner, self.request, self.task.plan.reducer
        device = runner.comm.device
        own = [self.reports[lane] for lane in sorted(self.reports)]
        observed = any(map(is_observed, request.optimizers))
        mine = StepReport(own, reducer.flush(), self._sign, self._sums_at, observed, *self._hashed)
        reports, sent = self.call.all_gather(mine, self.tensors)
        by_rank, gradients, signs, batch_sums, observers, weights, parts = zip(
            *reports, strict=True
        )
        lanes = [(r, LaneReport.of(*each)) for r, each in runner.membership.in_lane_order(by_rank)]
        # These may raise, so they come before the sum: a process that left in the middle of that
        # would fill its buffers again while a slower one still reads them.
        total = total_of(lanes, sent, device)
        self._lane_figures = read_lanes(lanes, sent) if device.type == "cpu" else None
        self._lanes, self._sent, self._is_observed = lanes, sent, any(observers)

        self._is_summing = False
        runner.stopwatch.switch(EXCHANGE)
        squared_norm = reducer.finish(gradients)
        if runner.trace:
            data, (call, step) = runner.membership.in_lane_order(parts), self.task[-2:]
            self._evidence = Evidence(call, step, self._settings, weights, data)
            self._summed = reducer.hash, squared_norm
            if device.type == "cpu":  # now, while what was sent is still there
                self._row = row_of(self._evidence, lanes, sent, *self._summed)

        differs: Any = agreement.weights_differ(signs, sent) if self._sign else False
        if differs is True:
            runner.tracked.require_equal(request.what, self.task.step - 1)
            differs = False
        if self._sums_at is not None:
            differs = differs | agreement.tensors_differ(batch_sums, sent)
        self._differs, self._halted = differs, self._backlog.halted | differs
        self.verdict, self._next_scale = decide(
            total,
            unit_of(request.batch, total.count, total.is_sum),
            squared_norm,
            request.clip,
            runner.precision,
            self._backlog.skips_nonfinite,
            self._halted,
            request.keeps_nonfinite,
        )

    def commit(self) -> None:
        """Updates the weights, or without an optimizer adds to `.grad`. It leaves `result`."""
        request, verdict, stopwatch = self.request, self.verdict, self.runner.stopwatch
        self.runner.comm.attempts.commit()
        if request.stop:
            self._try_out()
            request.stop()
        _, reducer, updater, check, _ = self.task.plan
        self.runner.stock_loops.has_trained = True
        self.runner.lost_gradients.note_trained(reducer.positions)
        self.runner.precision.adopt(self._next_scale)
        self.call.keep(undo=verdict.nonfinite | self._halted)  # or statistics would keep the NaN
        stopwatch.switch(UPDATE)
        if updater:
            # With several lanes, each process has the generators as its own last one left them.
            key = seeds.derive(self.task.key, -1) if self.runner.membership.lanes > 1 else None
            updater.update(
                request.optimizers, verdict.factor, verdict.skipped, self._is_observed, key
            )
            stopwatch.switch(EXCHANGE)
            updater.all_gather_parameters()
            check.note_update()
        elif not verdict.skipped:
            pairs = zip(reducer.parameters, reducer.gradients(verdict.factor), strict=True)
            (request.take or add_to_grad)([(p, new) for p, new in pairs if new is not None])
        stopwatch.switch(OTHER)
        self.result = self._conclude()
        self.call.keep_carried(True, unless=self._backlog.skips_nonfinite and verdict.bad_loss)

    def _try_out(self) -> None:
        self._backlog.settle()
        verdict, _, _, row = self._figures()
        assert row and self.runner.trace
        kind = rows.FAILED if verdict.fails else rows.TRIAL
        self.runner.trace.add(row[0]._replace(kind=kind), row[1].by_name)
        self.drop()
        self.runner.comm.poll("save")  # others may still read this process's sums

    def _figures(self) -> Figures:
        if not self._lane_figures:
            return self._unread().figures
        row = (self._row, self._settings) if self._evidence else None
        return Figures(self.verdict, False, self._lane_figures, row)

    def _unread(self) -> Unread:
        hashed = (self._evidence, *self._summed) if self._evidence else None
        return Unread(self.verdict, self._differs, self._lanes, self._sent, hashed)

    def _conclude(self) -> Result:
        """It raises for a NaN. A GPU's figures are read, and acted on, during the next step."""
        backlog, verdict = self._backlog, self.verdict
        figures: Figures | Unread
        if self._lane_figures:
            backlog.conclude(self.task, figures := self._figures())
        else:
            figures = self._unread()
            backlog.defer(self.task, figures, verdict.fails | self._differs)
            if not self.request.optimizers:
                backlog.settle()  # before the script's own update
        if self.request.fn:
            return figures.result()
        # `run.figures` adds up the batches, and needs their counts.
        read = figures if isinstance(figures, Figures) else figures.figures
        return replace(read.result(), metrics=dict(read.lanes.totals))

    def drop(self) -> None:
        """After an error; or by choice, on every process, between `reduce` and `commit`."""
        self.call.drop()
        if self._is_summing:
            self._is_summing = False
            self.task.plan.reducer.abandon()


def add_to_grad(gradients: Gradients) -> None:
    for parameter, new in gradients:
        if (held := parameter.grad) is None:
            parameter.grad = new
        elif held.is_sparse:
            parameter.grad = (held + new).coalesce() if new.is_sparse else new + held
        else:
            held.add_(new)
