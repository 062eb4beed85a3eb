"""One call of `fn` on every lane of a batch: what step, backward and evaluate have in common."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import nn

from samestep import seeds
from samestep.comm import Communicator, Message
from samestep.data.batch import Batch, LaneAssignment, describe, parts_of, pass_of
from samestep.errors import SamestepError
from samestep.lanes.buffers import Buffers
from samestep.lanes.lane import Lane, Running
from samestep.lanes.rounds import Rounds
from samestep.lanes.scheduler import Scheduler, Threads
from samestep.partition import share
from samestep.step import fetching
from samestep.step.compiling import use_static_shapes
from samestep.stopwatch import COMPUTE, DATA, OTHER, WAITING, Stopwatch


class Caller:
    def __init__(
        self, transport: Communicator, assignment: LaneAssignment, stopwatch: Stopwatch
    ) -> None:
        self.transport = transport
        self.stopwatch = stopwatch
        self.assignment = assignment
        self.threads = Threads()
        # Whether values stay tensors until the call ends, since reading one waits for the GPU.
        self.defers = assignment.device.type != "cpu"
        # The signal that asked this process to stop, and the one that all processes know of.
        self.signal_here = 0
        self.signal_agreed = 0
        # For state that lanes carry: what kind of call is running, and who hears of its end.
        self.training = True
        self.pass_name = ""
        self.buffers_before = Buffers([])
        self.after_call: list[Callable[[bool], None]] = []

    def settle(self, succeeded: bool) -> None:
        for listener in self.after_call:
            listener(succeeded)

    def call(
        self,
        what: str,
        batch: Batch,
        key: int,
        modules: list[nn.Module],
        work: Callable[[Running, Any], None],
        outcome: Callable[[Rounds], tuple[Any, Sequence[torch.Tensor]]],
    ) -> list[Message]:
        """Every process calls this. It runs `work` on each hosted lane's part, seeded from `key`.

        It returns every process's `outcome`, and leaves lane 0's buffers in all of them.
        """
        if not isinstance(batch, Batch):
            raise SamestepError(
                f"run.{what.split()[0]} needs a batch from run.loader or run.split, not a "
                f"{type(batch).__name__}. For tensors that every process holds, pass "
                "run.split(batch)."
            )
        self.settle(succeeded=False)  # what a call that raised has left
        self.training = what != "evaluate"
        self.pass_name = pass_of(batch)
        count, _, device = self.assignment
        indices = self.assignment.filled(batch.size)
        stopwatch = self.stopwatch
        stopwatch.switch(DATA)
        parts = parts_of(batch)
        stopwatch.switch(COMPUTE)
        self.buffers_before = buffers = Buffers(modules)
        kept: list[Any] = [[], []]

        def run_lane(running: Running) -> None:
            index = running.lane.index
            if index != indices.start:
                buffers.restore()
            seeds.seed_all(seeds.derive(key, index), device)
            use_static_shapes()
            try:
                work(running, parts[index - indices.start])
            except Exception as error:
                if "Expected more than 1 value per channel" in str(error):
                    raise _one_sample(index, batch.size) from error
                if "does not have a deterministic implementation" in str(error):
                    raise SamestepError(
                        f"{str(error).split()[0]} has no deterministic kernel on this GPU. Use "
                        "another operation, or give up equal bits with "
                        "samestep.Run(..., deterministic=False)."
                    ) from error
                # For the report, which is written when the lane is long gone.
                vars(error).update(samestep_lane=index, samestep_evaluating=not self.training)
                raise
            finally:
                # Or a cast made under the caller's autocast would outlive the weight's update.
                torch.clear_autocast_cache()
            if index == 0 and buffers:
                kept[:] = buffers.changes()

        rows = [share(batch.size, count, index) for index in indices]
        lanes = [Lane(i, count, r.start, len(r)) for i, r in zip(indices, rows, strict=True)]
        filled = min(count, batch.size)
        rounds = Rounds(self.transport, f"{what} on {describe(batch)}", filled)
        try:
            Scheduler(rounds, self.threads, modules, device).run(lanes, filled, run_lane)
        except BaseException:
            buffers.restore()
            stopwatch.switch(OTHER)
            raise
        busy_us = stopwatch.busy_us()
        payload, tensors = outcome(rounds)
        tensors = [*tensors, *kept[1]]
        if self.defers:
            stopwatch.switch(COMPUTE)
            tensors = fetching.fetch(tensors)
        stopwatch.switch(WAITING)
        mine = [payload, kept[0], self.signal_here, busy_us]
        messages = rounds.finish(mine, tensors)
        stopwatch.switch(OTHER)
        stopwatch.met([message.payload[3] for message in messages])
        if buffers:
            changes = messages[0].payload[1]
            sent = sum(cpu is not None for _, cpu in changes)
            buffers.apply(changes, messages[0].tensors[len(messages[0].tensors) - sent :], device)
        if not self.training:
            self.settle(succeeded=True)
        self.signal_agreed = max(message.payload[2] for message in messages)
        return [Message(each.operation, each.payload[0], each.tensors) for each in messages]


def _one_sample(lane: int, size: int) -> SamestepError:
    return SamestepError(
        f"Batch norm sees one lane at a time, and lane {lane} has one sample of this batch's "
        f"{size}. Use samestep.nn.SyncBatchNorm, through "
        "samestep.nn.convert_sync_batchnorm(model); or drop_last=True, with at least two samples "
        "a lane."
    )
