"""The engine's interface: a `Request` goes in, and a `Step` comes out."""

import weakref
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any

import torch
from torch import nn
from torch.optim import Optimizer

from samestep.base import compat, seeds
from samestep.base.errors import SamestepError
from samestep.comm.communicator import Communicator
from samestep.comm.devices import keep_freed_memory
from samestep.comm.membership import Membership
from samestep.config import Options, Settings
from samestep.data.batch import Batch
from samestep.engine import audit, evaluation
from samestep.engine.accumulation import AccumulatingStep
from samestep.engine.agreement import Agreement
from samestep.engine.backlog import Backlog
from samestep.engine.call import Runner
from samestep.engine.carry import Carry
from samestep.engine.evidence import WeightSample
from samestep.engine.hooks import GradientHooks
from samestep.engine.parts import PartsLoops
from samestep.engine.passes import Passes, Request, Task
from samestep.engine.plan import Plans
from samestep.engine.precision import Precision
from samestep.engine.step import Step
from samestep.parallel.optimizer import StepListener, require_no_gradients
from samestep.parallel.sharded import mirrors
from samestep.parallel.sharded import model as sharded
from samestep.parallel.sharded.shards import shard_of
from samestep.parallel.sharded.updates import build_mirrors, shards_in
from samestep.parallel.state import sharded_state, unshard
from samestep.state.draws import Draws
from samestep.state.tracked import Tracked
from samestep.trace import rows

# The first steps allocate what stays, such as the optimizer's state, and free what won't recur.
_SETTLED_AFTER = 3


class Engine(Runner):
    """Every process makes the same calls, in the same order.

    It keeps no count that the bits depend on: the caller says which step this is.
    """

    def __init__(
        self, comm: Communicator, options: Options, settings: Settings, is_mirrored: bool = False
    ) -> None:
        tracked, self.draws = Tracked(comm), Draws(settings.seed, comm)
        membership = Membership(settings.lanes, comm.hosts, comm.rank, comm.device)
        membership.is_mirrored = is_mirrored
        agreement = Agreement(tracked, self.draws, bool(options.deterministic))
        super().__init__(tracked, membership, agreement, Precision(options.precision, comm.device))
        # The script's `run.state`.
        self.state: dict[str, Any] = {}
        # Without a cycle of references, the models of a run that has ended are freed at once.
        runner: Runner = weakref.proxy(self)
        self._hooks, self._plans = GradientHooks(), Plans(runner, options.compress is not None)
        self._backlog = Backlog(runner, self._hooks, self.state, options.skip_nonfinite)
        self.loops = PartsLoops(runner, self._backlog, self.state)
        self._listener = StepListener(self.stock_loops, self.lost_gradients.after_step)
        self._seed, self._key = settings.seed, seeds.named(settings.seed, "train")
        self._steps_begun = self._models_sharded = 0
        self.audit_every, self._trained = options.audit_every, list[torch.Tensor]()

    def close(self) -> None:
        self._listener.remove()
        self.lost_gradients.close()
        self._backlog.guard.disarm()
        self._hooks.attach([])
        self.modules.let_go()
        self.gatherer.close()
        self.threads.close()
        self.draws.detach()
        self._trained = []

    # Training.

    def begin(self, request: Request, calls: int, steps: int) -> Step:
        """The step that follows so many calls, from which it is seeded, and so many batches."""
        self.draws.close()
        self._steps_begun += 1
        if self._steps_begun == _SETTLED_AFTER and self.comm.device.type == "cpu":
            keep_freed_memory()
        given = self, self._hooks, self._backlog, self._task(request, calls, steps)
        if request.accumulation:  # only a front asks for it, and a front has no audits
            return AccumulatingStep(*given)
        every = self.audit_every
        if every and (steps + 1) % every == 0 and audit.is_possible(self, request.batch):
            return audit.AuditedStep(*given, steps // every)
        return Step(*given)

    def rehearse(self, request: Request, calls: int, steps: int) -> Iterator[Any]:
        """Yields the parts as that step would, and keeps nothing of what the lanes do."""
        self.draws.close()
        passes = Passes(self, self._hooks, self._task(request, calls, steps), _Nowhere())
        try:
            yield from passes.parts()
        finally:
            passes.call.drop()

    def _task(self, request: Request, calls: int, steps: int) -> Task:
        modules = self.tracked.modules()
        if request.optimizers:
            plan = self._plans.for_optimizers(request.optimizers)
            require_no_gradients(plan.reducer.parameters)
        else:
            plan = self._plans.for_backward(compat.trainable(modules))
            if self.gatherer.is_in_use and not request.takes_owned:
                _refuse_sharded(request.what, plan.reducer.parameters)
            self._backlog.guard.review(plan.reducer.parameters)
        if self.membership.is_mirrored and self.gatherer.is_in_use:
            build_mirrors(self.gatherer.shards(), plan.updater, request.optimizers)
        self._trained = plan.reducer.parameters if self.trace else []
        return Task(request, modules, plan, seeds.derive(self._key, calls), calls + 1, steps + 1)

    def settle(self) -> None:
        """Waits for the last step on a GPU, and raises its error if it had one."""
        self._backlog.settle()

    def trace_weights(
        self, calls: int, steps: int, trained: list[torch.Tensor] | None = None
    ) -> None:
        """Every process calls this at the end, where no later call would hash the weights.

        Without `trained`, they are those of the last step.
        """
        trained = self._trained if trained is None else trained
        if self.trace and trained and not self.trace.is_ahead:
            share = WeightSample(trained).share(calls + 1, self.comm)
            shares = self.comm.payloads("save", share.wait())
            weights = rows.short(sum(shares) % 2**64)
            self.trace.add(rows.Row(calls + 1, steps + 1, weights, "", "", "", "", rows.END), dict)

    def settle_for_a_save(self) -> None:
        """It also notes what the loop has stored in the modules since."""
        self._backlog.settle()
        self.modules.note_script_edits()

    def count_skipped_steps(self) -> None:
        """Brings `state["skipped_steps"]` up to date. One process may call this alone."""
        if self._backlog.skips_nonfinite or self.precision.scales:
            self._backlog.update_state()

    def regroup(self, kept: list[int]) -> str:
        """After a loss, for those with these old ranks. It says why, if something is gone."""
        comm, size = self.comm, self.membership.processes
        self.membership.regroup(comm.hosts, comm.rank)
        # Some have begun the dropped call, and some haven't.
        self.draws.close()
        self.agreement.forget()
        self.repeated = None
        if unmirrored := self.tracked.own.unmirrored:
            return f"lane {min(unmirrored)} keeps an object in the model that can't be copied"
        optimizers = {*self._plans.stepped_alone(), *self.tracked.optimizers().values()}
        states = [e for e in map(sharded_state, optimizers) if e is not None and e.is_sharded]
        if mirrors.inherit(self.gatherer.shards(), states, kept, comm.rank, size):
            return ""
        return "a share of the sharded weights or their optimizer's state has no mirror left"

    # Evaluation.

    def evaluate(
        self, fn: evaluation.Score, batches: Iterable[Batch], key: int, may_stop: Callable[[], bool]
    ) -> dict[str, Any] | None:
        """A whole set, in eval mode. After a signal it gives None, if `may_stop` agrees."""
        with self.modules.reaching_briefly():
            return evaluation.evaluate(self, fn, batches, key, may_stop)

    def begin_scoring(self, batch: Batch, key: int) -> evaluation.Scoring:
        """One batch of an evaluation whose loop is the caller's."""
        self.settle()
        return evaluation.Scoring(self, batch, key, self.tracked.modules())

    # Models and optimizers.

    def shard(self, model: nn.Module, units: Any, stored: Any, spread: sharded.Spread) -> None:
        """`stored` has the tensors to fill it with, by name, or is None."""
        sharded.require_shardable(model)
        gatherer, tracked = self.gatherer, self.tracked
        has_carry = any(isinstance(each, Carry) for each in tracked.objects.values())
        is_tracked = tracked.names().keys() & set(map(id, model.parameters()))
        if is_tracked or (not gatherer.is_in_use and (has_carry or self._steps_begun)):
            raise SamestepError(
                "run.shard comes too late. Call it on the model before run.track, run.carry and "
                "the first step, and then make the optimizer."
            )
        tracked.require_alike("shard", dict((*model.named_parameters(), *model.named_buffers())))
        key = seeds.derive(seeds.named(self._seed, "shard"), self._models_sharded)
        self._models_sharded += 1
        spread(model, gatherer, units, stored, key)
        if gatherer.is_in_use:
            self.membership.deal_in_turns()

    def make_optimizers_whole(self) -> None:
        """Gives each tracked optimizer its whole state back, unless that may not fit."""
        for optimizer in self._plans.stepped_alone():
            if self.tracked.has(optimizer) and not shards_in(optimizer):
                unshard(optimizer)


class _Nowhere:
    def add(self, lane: int, index: int, gradient: torch.Tensor) -> None:
        pass

    def end_lane(self, lane: int) -> None:
        pass


def _refuse_sharded(what: str, parameters: list[torch.Tensor]) -> None:
    if shard := next(filter(None, map(shard_of, parameters)), None):
        raise SamestepError(
            f"run.{what} leaves the whole gradient in .grad, and {shard.name} is sharded. Use "
            "run.step(fn, batch, optimizer, clip=...), with more lanes in place of accumulation."
        )


def checked_arguments(
    optimizer: Any, clip: float | None
) -> tuple[Sequence[Optimizer], float | None]:
    """The arguments of `run.step`."""
    optimizers = optimizer if isinstance(optimizer, list | tuple) and optimizer else (optimizer,)
    for each in optimizers:
        if not isinstance(each, Optimizer):
            raise SamestepError(
                "run.step(fn, batch, optimizer) needs a torch optimizer or a list of them, not a "
                f"{type(each).__name__}. For anything else, use run.backward and step it yourself."
            )
        if isinstance(each, torch.optim.LBFGS):
            raise SamestepError(
                "LBFGS needs a closure, so run.step can't drive it. Call optimizer.step(closure) "
                "yourself, with run.backward(fn, batch) in the closure."
            )
    if clip is not None and not clip >= 0:
        raise SamestepError(f"clip is the largest gradient norm, or 0 or None for none: {clip}.")
    return optimizers, clip or None
