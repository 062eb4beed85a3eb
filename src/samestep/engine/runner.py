"""One call of `fn` on every lane of a batch: what step, backward and evaluate have in common."""

# Or the annotations of the inner functions would be evaluated in every step.
from __future__ import annotations

import zlib
from collections.abc import Callable, Iterable, Sequence
from contextlib import nullcontext
from typing import Any, NamedTuple

import torch
from torch import nn

from samestep.base import codec, compat, seeds
from samestep.base.errors import SamestepError
from samestep.base.stopwatch import COMPUTE, DATA, OTHER, WAITING, Stopwatch
from samestep.data.batch import (
    Batch,
    LaneAssignment,
    describe,
    filled_in,
    parts_of,
    pass_of,
    rows_of,
)
from samestep.data.reachable import reachable
from samestep.engine.agreement import Agreement
from samestep.lanes.lane import Lane, Running
from samestep.lanes.rounds import Gathered, Rounds
from samestep.lanes.scheduler import (
    Scheduler,
    Threads,
    Yielding,
    finish,
    refuse_to_wait,
    run_in_loop,
)
from samestep.lanes.world import lanes_as_world
from samestep.parallel.sharded.gatherer import Gatherer
from samestep.state import meters
from samestep.state.agreement import Comparison, edited_places
from samestep.state.modules import ModuleState, StateReport
from samestep.state.tracked import Tracked
from samestep.watchdog.signals import Signals


class Call(NamedTuple):
    """A call whose hosted lanes have run."""

    lanes: list[Running]
    # What each of them returned.
    reports: list[Any]
    rounds: Rounds
    busy_us: int


class _Envelope(NamedTuple):
    payload: Any
    # Checksums of what must be the same everywhere.
    facts: int
    edits: int
    buffer_layout: int
    # What lane 0 has left in the modules. Its tensors are the last so many.
    modules: StateReport | None
    module_tensors: int
    # The lanes' shares of torchmetrics objects. Their tensors come before those.
    meters: codec.Packet | None
    stop_signal: int
    busy_us: int


class Runner:
    """A call is `run`, `all_gather` and `modules.end`."""

    def __init__(
        self,
        tracked: Tracked,
        assignment: LaneAssignment,
        stopwatch: Stopwatch,
        signals: Signals,
        agreement: Agreement,
    ) -> None:
        self.comm, self.assignment, self.stopwatch = tracked.comm, assignment, stopwatch
        self.threads, self.agreement = Threads(), agreement
        self.modules = ModuleState(self.comm, assignment.lanes, tracked.written, tracked.name_of)
        self._tracked, self.signals, self.gatherer = tracked, signals, Gatherer(self.comm)

    def _begin(self, modules: list[nn.Module], trained: Iterable[int]) -> None:
        groups = [g for each in self._tracked.optimizers().values() for g in each.param_groups]
        trained = {*trained, *(id(p) for g in groups for p in g["params"] if p.requires_grad)}
        changes, tensors = self.modules.look(modules)
        self._tracked.written.note_from_script(changes, modules)
        self._edited = edited_places(changes, tensors, trained)
        self.modules.begin(trained)

    def adopt_meters(self, fn: object) -> None:
        """Every process calls this. A torchmetrics object that `fn` names needn't be tracked."""
        if fn is not None and self.assignment.lanes > 1 and meters.is_in_use():
            self.modules.meters.adopt(reachable([fn]))

    def align(self, operation: str, modules: list[nn.Module]) -> None:
        """Every process calls this, and gets what the loop has done to process 0's modules."""
        if self.comm.size > 1:
            self._begin(modules, ())
            rounds = Rounds(self.comm, operation, 0, self.gatherer.serve)
            self.all_gather(Call([], [], rounds, 0), None, [], False)
            self.modules.end()

    def run(
        self,
        operation: str,
        batch: Batch,
        key: int,
        modules: list[nn.Module],
        work: Callable[[Running, Any], Yielding[Any]],
        trained: Iterable[int] | None,
        in_loop: bool,
    ) -> Yielding[Call]:
        """Calls `work` on each hosted lane's part, seeded from `key`.

        `trained` has the ids of the parameters that get gradients, and is None in an evaluation.
        `work` may yield only `in_loop`.
        """
        if not isinstance(batch, Batch):
            raise SamestepError(
                f"run.{operation.split()[0]} needs a batch from run.loader or run.split, not a "
                f"{type(batch).__name__}. For tensors that every process holds, pass "
                "run.split(batch)."
            )
        count, device, training = self.assignment.lanes, self.comm.device, trained is not None
        self.stopwatch.switch(DATA)
        parts = parts_of(batch)
        self.stopwatch.switch(COMPUTE)
        filled, lanes, gatherer = filled_in(batch), [], self.gatherer
        rounds = Rounds(self.comm, f"{operation} on {describe(batch)}", filled, gatherer.serve)
        gatherer.begin(rounds)
        self._begin(modules, trained or ())
        self.agreement.note_call(batch, modules if training else [])
        scheduler = Scheduler(rounds, self.threads, self.modules)
        wait = refuse_to_wait if in_loop else scheduler.wait
        for index in self.assignment.filled(filled):
            rows = rows_of(batch, index)
            lane = Lane(index, count, rows.start, len(rows))
            lanes.append(Running(lane, filled, device, training, pass_of(batch), wait))
        reports: list[Any] = [None] * len(lanes)

        def run_lane(running: Running) -> Yielding[None]:
            index = running.lane.index
            position = self.assignment.hosted.index(index)
            self.modules.start_lane()
            seeds.seed_all(seeds.derive(key, index), device)
            compat.use_static_shapes()
            try:
                reports[position] = yield from work(running, parts[position])
                gatherer.refuse_writes()
                self.modules.end_lane(index, is_first_here=not position)
            except Exception as error:
                _explain(error, index, batch.size)
                # For the report, which is written when the lane is long gone.
                vars(error).update(samestep_lane=index, samestep_evaluating=not training)
                raise
            finally:
                # Or a cast made under the caller's autocast would outlive the weight's update.
                torch.clear_autocast_cache()
                gatherer.end_lane()

        try:
            with nullcontext() if _needs_no_world(count, modules, device) else lanes_as_world():
                if in_loop:
                    yield from run_in_loop(lanes, run_lane)
                else:
                    scheduler.run(lanes, lambda running: finish(run_lane(running)))
        except BaseException:
            self.modules.end(undo=True)
            self.agreement.forget()
            self.stopwatch.switch(OTHER)
            raise
        return Call(lanes, reports, rounds, self.stopwatch.busy_us())

    def all_gather(
        self, call: Call, payload: Any, tensors: Sequence[torch.Tensor], has_run: bool = True
    ) -> Gathered:
        """Every process calls this. It compares them, and leaves lane 0's module state in all."""
        modules, agreement = self.modules, self.agreement
        report, own = modules.report()
        edits = zlib.crc32(repr(sorted(self._edited.items())).encode(), modules.heads)
        checksums = agreement.checksum() if has_run else 0, edits, modules.tensors.flat.layout
        tensors, shares = [*tensors], modules.meters.shares
        packet = codec.pack(shares, "A metric's state", tensors) if shares else None
        mine = _Envelope(
            payload, *checksums, report, len(own), packet, self.signals.received, call.busy_us
        )
        try:
            self.stopwatch.switch(WAITING)
            envelopes, sent = call.rounds.finish(mine, [*tensors, *own])
            self.gatherer.end()
            self.stopwatch.switch(OTHER)
            fields = zip(*envelopes, strict=True)
            payloads, facts, all_edits, layouts, reports, counts, packets, signals, busy_us = fields
            if any(packets):
                pairs = [pair for pair in zip(packets, sent, strict=True) if pair[0]]
                lists = [codec.unpack(*pair, self.comm.device) for pair in pairs]
                modules.meters.keep([share for each in lists for share in each])
            if has_run:
                self.stopwatch.met(busy_us)
            self.signals.agreed = max(signals)
            alike, comparison = len(set(layouts)) == 1, None
            if len({*zip(facts, all_edits, layouts, strict=True)}) > 1:
                sent = [[each.clone() for each in theirs] for theirs in sent]  # all-gathers follow
                if len(set(facts)) > 1:
                    agreement.explain()
                if len(set(all_edits)) > 1 or not alike:
                    comparison = Comparison(modules, list(self._edited))
            modules.keep(reports[0], sent[0][len(sent[0]) - counts[0] :], alike)
            if comparison:
                comparison.settle(has_run, agreement.where())
        except BaseException:
            modules.end(undo=True)
            raise
        finally:
            if has_run:
                agreement.forget()
        return payloads, sent


def _needs_no_world(lanes: int, modules: list[nn.Module], device: torch.device) -> bool:
    """On a CPU, torch's SyncBatchNorm runs only without a process group. One lane needs none."""
    is_alone = lanes == 1 and device.type == "cpu"
    return is_alone and any(isinstance(each, nn.SyncBatchNorm) for each in modules)


def _explain(error: Exception, lane: int, batch_size: int) -> None:
    if "SyncBatchNorm expected input tensor to be on" in str(error):
        raise SamestepError(
            "torch's SyncBatchNorm doesn't run on a CPU. Call "
            "samestep.nn.convert_sync_batchnorm(model), whose layers run anywhere."
        ) from error
    if "Expected more than 1 value per channel" in str(error):
        raise SamestepError(
            f"Batch norm sees one lane at a time, and lane {lane} has one sample of this batch's "
            f"{batch_size}. Use samestep.nn.SyncBatchNorm, through "
            "samestep.nn.convert_sync_batchnorm(model); or drop_last=True, with at least two "
            "samples a lane."
        ) from error
    if "impl/COW.cpp" in str(error) or "Materializing a storage" in str(error):
        raise SamestepError(
            "torch failed on a model's tensor that samestep had made copy-on-write, to see whether "
            "fn writes it. If fn calls resize_ on a tensor of the model, assign a new one instead."
        ) from error
    if "does not have a deterministic implementation" in str(error):
        raise SamestepError(
            f"{str(error).split()[0]} has no deterministic kernel on this GPU. Use another "
            "operation, or give up equal bits with samestep.Run(..., deterministic=False)."
        ) from error
    if "backward through the graph a second time" in str(error):
        raise SamestepError(
            "The loss's graph was already used. If fn calls loss.backward(), remove that and "
            "return the loss: run.step(fn, batch, optimizer) differentiates it. If fn uses a "
            "tensor that was computed outside it, compute it inside or detach it. If it calls "
            "autograd.grad, pass retain_graph=True."
        ) from error
