"""One call of `fn` on every lane of a batch: what step, backward and evaluate have in common."""

from collections.abc import Callable, Sequence
from contextlib import nullcontext
from typing import Any, NamedTuple

import torch
from torch import nn

from samestep import _torch, seeds
from samestep.checkpoint.signals import Signals
from samestep.comm.communicator import Communicator
from samestep.data.batch import Batch, LaneAssignment, describe, parts_of, pass_of
from samestep.errors import SamestepError
from samestep.lanes.buffers import Buffers, Changes
from samestep.lanes.lane import Lane, Running
from samestep.lanes.rounds import Gathered, Rounds
from samestep.lanes.scheduler import Scheduler, Threads
from samestep.lanes.world import lanes_as_world
from samestep.partition import share
from samestep.stopwatch import COMPUTE, DATA, OTHER, WAITING, Stopwatch


class Call(NamedTuple):
    """A call whose hosted lanes have run."""

    lanes: list[Running]
    # What each of them returned.
    reports: list[Any]
    rounds: Rounds
    # As they were before the call; and what lane 0 has done to them, if it is hosted here.
    buffers: Buffers
    changes: Changes | None
    changed: list[torch.Tensor]
    busy_us: int


class _Envelope(NamedTuple):
    payload: Any
    buffer_layout: int
    buffer_changes: Changes | None
    buffer_tensors: int
    stop_signal: int
    busy_us: int


class Runner:
    def __init__(
        self, comm: Communicator, assignment: LaneAssignment, stopwatch: Stopwatch, signals: Signals
    ) -> None:
        self.comm, self.assignment, self.stopwatch = comm, assignment, stopwatch
        self.threads = Threads()
        self._signals = signals
        self._buffers = Buffers([], comm.device)

    def run(
        self,
        operation: str,
        batch: Batch,
        key: int,
        modules: list[nn.Module],
        work: Callable[[Running, Any], Any],
        training: bool,
    ) -> Call:
        """Calls `work` on each hosted lane's part, seeded from `key`. Then call `all_gather`."""
        if not isinstance(batch, Batch):
            raise SamestepError(
                f"run.{operation.split()[0]} needs a batch from run.loader or run.split, not a "
                f"{type(batch).__name__}. For tensors that every process holds, pass "
                "run.split(batch)."
            )
        count, _, device = self.assignment
        self.stopwatch.switch(DATA)
        parts = parts_of(batch)
        self.stopwatch.switch(COMPUTE)
        self._buffers = buffers = Buffers(modules, device, self._buffers)
        filled, lanes = min(count, batch.size), []
        rounds = Rounds(self.comm, f"{operation} on {describe(batch)}", filled)
        scheduler = Scheduler(rounds, self.threads, modules, buffers)
        for index in self.assignment.filled(batch.size):
            rows = share(batch.size, count, index)
            lane = Lane(index, count, rows.start, len(rows))
            lanes.append(Running(lane, filled, device, training, pass_of(batch), scheduler.wait))
        reports: list[Any] = [None] * len(lanes)
        changes: Changes | None = None
        changed: list[torch.Tensor] = []

        def run_lane(running: Running) -> None:
            nonlocal changes, changed
            index = running.lane.index
            position = index - lanes[0].lane.index
            if position:
                buffers.restore()
            seeds.seed_all(seeds.derive(key, index), device)
            _torch.use_static_shapes()
            try:
                reports[position] = work(running, parts[position])
            except Exception as error:
                _explain(error, index, batch.size)
                # For the report, which is written when the lane is long gone.
                vars(error).update(samestep_lane=index, samestep_evaluating=not training)
                raise
            finally:
                # Or a cast made under the caller's autocast would outlive the weight's update.
                torch.clear_autocast_cache()
            if index == 0 and buffers:
                changes, changed = buffers.changes()

        try:
            with nullcontext() if _needs_no_world(count, modules, device) else lanes_as_world():
                scheduler.run(lanes, run_lane)
        except BaseException:
            buffers.restore()
            self.stopwatch.switch(OTHER)
            raise
        return Call(lanes, reports, rounds, buffers, changes, changed, self.stopwatch.busy_us())

    def all_gather(self, call: Call, payload: Any, tensors: Sequence[torch.Tensor]) -> Gathered:
        """Every process ends a call with this. It leaves lane 0's buffers in all of them."""
        buffers, signal = call.buffers, self._signals.received
        mine = _Envelope(
            payload, buffers.layout, call.changes, len(call.changed), signal, call.busy_us
        )
        self.stopwatch.switch(WAITING)
        envelopes, sent = call.rounds.finish(mine, [*tensors, *call.changed])
        self.stopwatch.switch(OTHER)
        payloads, layouts, changes, counts, signals, busy_us = zip(*envelopes, strict=True)
        self.stopwatch.met(busy_us)
        self._signals.agreed = max(signals)
        if changes[0]:
            changed = sent[0][len(sent[0]) - counts[0] :]
            buffers.share(Changes(*changes[0]), changed, self.comm, len(set(layouts)) == 1)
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
