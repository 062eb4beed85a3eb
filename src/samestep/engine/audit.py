"""Has two processes compute each other's lanes, to find a device that computes wrongly.

Two lanes change places for a pass that is then dropped. All other lanes run in it too, since those
two may wait for them in a collective. So an audit costs about one step.
"""

import socket
from collections.abc import Iterator
from contextlib import ExitStack
from typing import Any

import torch

from samestep.base.errors import SamestepError
from samestep.comm import values
from samestep.data.batch import Batch, filled_in, parts_of
from samestep.engine import twins
from samestep.engine.backlog import Backlog
from samestep.engine.call import Runner
from samestep.engine.carry import Carry
from samestep.engine.hooks import GradientHooks
from samestep.engine.passes import Passes, Sink, Task
from samestep.engine.step import Step
from samestep.state.own import OwnValues
from samestep.trace import hashes

_OPERATION = "an audit"


def is_possible(runner: Runner, batch: Any) -> bool:
    """Whether the batch gives work to several processes."""
    return isinstance(batch, Batch) and len(set(_hosts(runner, batch))) > 1


def _hosts(runner: Runner, batch: Batch) -> list[int]:
    """The process of each lane that has samples."""
    ranks = {e: rank for rank, lanes in enumerate(runner.membership.lanes_by_rank) for e in lanes}
    return [ranks[lane] for lane in range(filled_in(batch))]


class _Hasher:
    """Hashes these lanes' gradients, and passes all on to `sink`."""

    def __init__(self, lanes: tuple[int, int], sink: Sink | None) -> None:
        self._lanes, self._sink = lanes, sink
        self._sums: list[tuple[int, int, hashes.Hash]] = []

    def add(self, lane: int, index: int, gradient: torch.Tensor) -> None:
        if lane in self._lanes:
            self._sums.append((lane, index, hashes.of_nest(gradient.detach())))
        if self._sink:
            self._sink.add(lane, index, gradient)

    def end_lane(self, lane: int) -> None:
        if self._sink:
            self._sink.end_lane(lane)

    def gather(self, runner: Runner) -> dict[int, int]:
        """Every process calls this, and gets each of the lanes' hash."""
        mine = [(lane, (2 * index + 1) * each.wait()) for lane, index, each in self._sums]
        found = dict.fromkeys(self._lanes, 0)
        for theirs in runner.comm.payloads(_OPERATION, mine):
            for lane, term in theirs:
                found[lane] += term
        return found


class AuditedStep(Step):
    """It has compared by the time that its lanes have run, so `reduce` has nothing left to do."""

    def __init__(
        self, runner: Runner, hooks: GradientHooks, backlog: Backlog, task: Task, number: int
    ) -> None:
        """`number` counts the audits, and so decides whose turn it is."""
        super().__init__(runner, hooks, backlog, task, begins=False)
        self._hosts = hosts = _hosts(runner, task.request.batch)
        turn, lane = divmod(number, len(hosts))
        others = [each for each in range(len(hosts)) if hosts[each] != hosts[lane]]
        self._pair = lane, others[(turn + lane) % len(others)]

    def run_lanes(self) -> None:
        for _ in self.parts():
            pass

    def parts(self) -> Iterator[Any]:
        runner, (first, second) = self.runner, self._pair
        lanes = runner.membership.filled(len(self._hosts))
        # `fn` may edit its part in place, so each pass needs copies of its own.
        self._parts: dict[int, tuple[twins.PartLayout, list[torch.Tensor]]] = {}
        for lane, part in zip(lanes, parts_of(self.request.batch), strict=False):
            tensors: list[torch.Tensor] = []
            self._parts[lane] = twins.take_apart(part, tensors), tensors
        elsewhere = _Hasher(self._pair, None)
        yield from self._swapped(self._pair, elsewhere)
        self.sink = at_home = _Hasher(self._pair, self.sink)
        self.begin_sum()
        yield from _run(self)
        super().reduce()
        ours, theirs = at_home.gather(runner), elsewhere.gather(runner)
        for lane, other in (first, second), (second, first):
            if ours[lane] != theirs[lane]:
                self.drop()
                yield from self._blame(lane, self._hosts[other], ours[lane], theirs[lane])
        if runner.trace and not runner.comm.rank:
            runner.trace.on_event("audit", step=self.task.step, lanes=self._pair)

    def reduce(self) -> None:
        pass

    def _swapped(self, pair: tuple[int, int], hasher: _Hasher) -> Iterator[Any]:
        runner, parts = self.runner, self._parts
        tracked, modules = runner.tracked, runner.modules.attributes.modules
        carries = [each for each in tracked.objects.values() if isinstance(each, Carry)]
        own = tracked.own.saved({each: str(position) for position, each in enumerate(modules)})
        # A process has at most one of the two.
        leaving = next((lane for lane in pair if lane in parts), None)
        form, tensors = (None, []) if leaving is None else parts[leaving]
        seated = {k: twins.put_together(*each) for k, each in parts.items() if k != leaving}
        messages = runner.comm.all_gather(_OPERATION, form, tensors)
        if (guest := None if leaving is None else sum(pair) - leaving) is not None:
            seated[guest] = twins.put_together(*messages[self._hosts[guest]][1:])
        state = (
            [e for e in own if e[0] == leaving],
            [e.of_lanes.get(-1 if leaving is None else leaving) for e in carries],
        )
        states = values.gather(runner.comm, state, _OPERATION)
        with ExitStack() as undo:
            if guest is not None:
                its_own, carried = states[self._hosts[guest]]
                own += its_own
                for carry, value in zip(carries, carried, strict=True):
                    if guest not in runner.membership.held:
                        undo.callback(carry.of_lanes.pop, guest, None)
                    carry.of_lanes.update({guest: value} if value else {})
            undo.callback(setattr, tracked, "own", tracked.own)
            tracked.own = OwnValues()
            undo.callback(tracked.own.stop_watching)
            tracked.own.load({str(k): each for k, each in enumerate(modules)}, own, [*seated])
            passes = Passes(runner, self.hooks, self.task, hasher)
            passes.call.seated = dict(sorted(seated.items()))
            undo.callback(passes.call.drop)
            yield from _run(passes)
            passes.call.all_gather(None, [])

    def _blame(self, lane: int, auditor: int, ours: int, theirs: int) -> Iterator[Any]:
        runner, hosts, host = self.runner, self._hosts, self._hosts[lane]
        names = runner.comm.payloads(_OPERATION, _describe(runner))
        found = (
            f"An audit failed in step {self.task.step}: {names[host]} and {names[auditor]} got "
            f"different gradients for lane {lane}."
        )
        verdict = "One of the two computes wrongly. With a third process, an audit says which."
        if others := [each for each, rank in enumerate(hosts) if rank not in (host, auditor)]:
            hasher = _Hasher(pair := (lane, others[0]), None)
            yield from self._swapped(pair, hasher)
            third = hosts[others[0]]
            right = {ours: host, theirs: auditor}.get(hasher.gather(runner)[lane])
            verdict = (
                f"Process {third} got yet another. Look for what no seed governs in fn; if the "
                "lanes share values in a collective, any device may be at fault."
                if right is None
                else f"Process {third} agrees with process {right}, so "
                f"{names[host + auditor - right]} computes wrongly."
            )
        raise SamestepError(
            f"{found} {verdict}\nNo weight was changed in this step. Unless fn reads the rank or "
            "the time, take that device out, and resume from a checkpoint before its last good "
            "audit."
        )


def _run(passes: Passes) -> Iterator[Any]:
    if passes.request.fn:
        Passes.run_lanes(passes)
    else:
        yield from Passes.parts(passes)


def _describe(runner: Runner) -> str:
    device = runner.comm.device
    kind = "" if device.type == "cpu" else torch.get_device_module(device).get_device_name(device)
    where = f"host {socket.gethostname()}, {device} {kind}".strip()
    return f"process {runner.comm.rank} ({where})"
