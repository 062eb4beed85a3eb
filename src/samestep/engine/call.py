"""One batch on every lane: what a training step and an evaluation have in common."""

import zlib
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from functools import partial
from itertools import chain
from operator import itemgetter
from typing import Any, NamedTuple

import torch
from torch import nn

from samestep.base import codec, compat, seeds, targets
from samestep.base.digests import checksum
from samestep.base.errors import Repeat, SamestepError
from samestep.base.nests import leaves
from samestep.base.scalars import Scalar
from samestep.base.stopwatch import COMPUTE, DATA, OTHER, WAITING, Stopwatch
from samestep.comm.membership import Membership
from samestep.data.batch import Batch, describe, filled_in, note_use, parts_of, pass_of, rows_of
from samestep.engine.agreement import Agreement
from samestep.engine.carry import Carried, Carry, carried_by
from samestep.engine.guards import LostGradients, StockLoops
from samestep.engine.precision import Precision
from samestep.lanes.lane import Lane, Running, current
from samestep.lanes.rounds import Gathered, Rounds
from samestep.lanes.scheduler import Scheduler, Threads, refuse_to_wait
from samestep.lanes.world import lanes_as_world
from samestep.parallel.sharded.gatherer import Gatherer
from samestep.state import additions
from samestep.state.agreement import ModuleComparison, edited_places, require_same_draws
from samestep.state.modules import ModuleState, StateReport
from samestep.state.reach import A_LOOP, LoopBody
from samestep.state.tracked import Tracked
from samestep.trace.file import Trace
from samestep.watchdog.signals import Signals


class Runner:
    """What all of a run's calls share."""

    def __init__(
        self, tracked: Tracked, membership: Membership, agreement: Agreement, precision: Precision
    ) -> None:
        self.tracked, self.comm, self.membership = tracked, tracked.comm, membership
        self.agreement, self.precision = agreement, precision
        self.stopwatch, self.signals = Stopwatch(), Signals()
        self.stock_loops, self.lost_gradients = StockLoops(), LostGradients(tracked)
        self.threads, self.gatherer = Threads(), Gatherer(self.comm)
        self.modules = ModuleState(tracked, membership)
        # After a `Repeat`: the `_marks` of the parts.
        self.repeated: list[Any] | None = None
        # Without one, no step is hashed.
        self.trace: Trace | None = None


class HostedLane(Running):
    """In its `with` block a lane has its seeds, the step's module state and its own rank."""

    runner: Runner
    part: Any
    seed: int
    batch_size: int
    # What is called when the lane's code has run well.
    finish: Callable[["HostedLane"], None] | None

    def __enter__(self) -> None:
        self.runner.modules.start_lane(self.lane.index)
        seeds.seed_all(self.seed, self.device)
        targets.prepare_compiler()
        current.running = self

    def __exit__(self, kind: object, error: BaseException | None, trace: object) -> None:
        runner, index = self.runner, self.lane.index
        try:
            if error is None:
                runner.gatherer.refuse_writes()
                if self.finish:
                    self.finish(self)
                runner.modules.end_lane(index, is_first_here=index == runner.membership.hosted[0])
        except Exception as refusal:
            error = refusal
            raise
        finally:
            # Or a cast made under the caller's autocast would outlive the weight's update.
            torch.clear_autocast_cache()
            runner.gatherer.end_lane()
            current.running = None
            self.tokens.clear()
            if isinstance(error, Exception):
                _explain(error, index, self.batch_size)
                # For the report, which is written when the lane is long gone.
                vars(error).update(samestep_lane=index, samestep_evaluating=not self.training)


class _CallReport(NamedTuple):
    payload: Any
    # Checksums of what must be the same everywhere.
    facts: int
    edits: int
    buffer_layout: int
    # What lane 0 has left in the modules. Its tensors are the last so many.
    modules: StateReport | None
    module_tensors: int
    # The lanes' shares of torchmetrics objects, what they have collected, and for the mirrors their
    # own state. Their tensors come before those.
    shares: codec.Packet | None
    stop_signal: int
    busy_us: int


class Call:
    """It is `start`; `run`, or a loop in `one_by_one`; `all_gather`; and `keep` or `drop`.

    One that isn't started runs no lane, and only gives all processes the same module state.
    """

    def __init__(self, runner: Runner, operation: str, modules: list[nn.Module]) -> None:
        """`operation` names it in messages, and must be the same on every process."""
        self._runner, self._operation, self._modules = runner, operation, modules
        self._batch: Batch | None = None
        self.lanes: list[HostedLane] = []
        # For an audit: the lanes that run here in place of the hosted ones, with their parts.
        self.seated: dict[int, Any] | None = None
        # Each lane's additions: of the hosted lanes, and after `all_gather` of all.
        self._added: list[tuple[int, list[Any]]] = []
        # What the other processes' lanes carry, where that is mirrored.
        self._carried: list[tuple[Carry, Carried]] = []

    def start(
        self, batch: Batch, key: int, trained: Iterable[int] | None, fn: Any, collects: str = ""
    ) -> None:
        """Reads the parts, and makes the lanes, which are seeded from `key`.

        `trained` has the ids of the parameters that get gradients, and is None in an evaluation.
        Without `fn`, the lanes run the body of the script's loop. `collects` names other code that
        stands for a loop on one device: see `additions`.
        """
        runner, training, in_loop = self._runner, trained is not None, fn is None
        has_lanes = runner.membership.lanes > 1
        code = runner.modules.reach.body() if in_loop and has_lanes else fn
        if not isinstance(batch, Batch):
            raise SamestepError(
                f"run.{self._operation.split()[0]} needs a batch from run.loader or run.split, not "
                f"a {type(batch).__name__}. For tensors that every process holds, pass "
                "run.split(batch)."
            )
        runner.stopwatch.switch(DATA)
        parts = parts_of(batch)
        runner.stopwatch.switch(COMPUTE)
        self._batch, filled = batch, filled_in(batch)
        self._open(f"{self._operation} on {describe(batch)}", filled, trained or (), code)
        runner.gatherer.begin(self._rounds)
        runner.agreement.note_call(batch, self._modules if training else [])
        self._scheduler = Scheduler(self._rounds, runner.threads, runner.modules.set_aside)
        wait = refuse_to_wait if in_loop else self._scheduler.wait
        finish = None
        if has_lanes and (in_loop or collects or runner.modules.reach.asks_for_lane):
            body = code if isinstance(code, LoopBody) else None
            finish = partial(_collect, self._added, body, A_LOOP if in_loop else collects)
        at_home = zip(runner.membership.filled(filled), parts, strict=False)
        for index, part in at_home if self.seated is None else self.seated.items():
            rows = rows_of(batch, index)
            lane = Lane(index, runner.membership.lanes, rows.start, len(rows))
            hosted = HostedLane(lane, filled, runner.comm.device, training, pass_of(batch), wait)
            hosted.runner, hosted.part, hosted.batch_size = runner, part, batch.size
            hosted.seed = seeds.derive(key, index)
            hosted.finish = finish
            self.lanes.append(hosted)

    def _open(self, operation: str, filled: int, trained: Iterable[int], code: Any = None) -> None:
        runner = self._runner
        self._code = code
        self._rounds = Rounds(runner.comm, operation, filled, runner.gatherer.serve)
        groups = [g for each in runner.tracked.optimizers().values() for g in each.param_groups]
        trained = {*map(id, [p for g in groups for p in g["params"] if p.requires_grad]), *trained}
        changes, tensors = runner.modules.look(self._modules, code)
        runner.tracked.written.note_from_script(changes, runner.modules.attributes.modules)
        self._edited = edited_places(changes, tensors, trained)
        runner.modules.begin(trained)

    def align(self, fn: Any) -> None:
        """Every process calls this, and gets what the loop has done to process 0's modules."""
        self._open(self._operation, 0, (), fn)
        if self._runner.comm.size > 1:
            self.all_gather(None, [])
        self._runner.modules.end()

    def run(self, work: Callable[[HostedLane], None]) -> None:
        """Calls `work` for each lane. One that waits in a collective lets the next one run."""
        with self._world():
            self._scheduler.run(self.lanes, work)

    @contextmanager
    def one_by_one(self) -> Iterator[None]:
        """Around a loop over `lanes` whose body is the script's, in which no lane can wait."""
        modes = compat.set_engine_modes(optimizes_scripts=False, uses_threads=False)
        try:
            with self._world():
                yield
        finally:
            compat.set_engine_modes(*modes)

    def _world(self) -> AbstractContextManager[None]:
        """On a CPU, torch's SyncBatchNorm runs only without a group. One lane needs none."""
        is_alone = self._runner.membership.lanes == 1 and self._runner.comm.device.type == "cpu"
        if is_alone and any(isinstance(each, nn.SyncBatchNorm) for each in self._modules):
            return nullcontext()
        return lanes_as_world()

    def all_gather(self, payload: Any, tensors: Sequence[torch.Tensor]) -> Gathered:
        """Every process calls this. It compares them, and leaves lane 0's module state in all."""
        runner, has_run = self._runner, self._batch is not None
        modules, agreement, stopwatch = runner.modules, runner.agreement, runner.stopwatch
        repeated, runner.repeated = runner.repeated, None
        if repeated is not None and repeated != self._marks():
            raise SamestepError(
                "A forward pass on some processes has left the model otherwise there, and the call "
                "can't be repeated with process 0's, since it edits its part in place. Run that "
                "pass on every process."
            )
        report, own = modules.report()
        edits = modules.heads
        if self._edited:
            edits = zlib.crc32(repr(sorted(self._edited.items())).encode(), edits)
        checksums = agreement.checksum() if has_run else 0, edits, modules.tensors.flat.layout
        tensors, shares = [*tensors], [modules.meters.shares, self._added, *self._for_mirrors()]
        packet = (
            codec.pack(shares, "The state of a metric or a lane", tensors) if any(shares) else None
        )
        busy = stopwatch.busy_us() if has_run else 0
        mine = _CallReport(
            payload, *checksums, report, len(own), packet, runner.signals.received, busy
        )
        try:
            stopwatch.switch(WAITING)
            envelopes, sent = self._rounds.finish(mine, [*tensors, *own])
            runner.gatherer.end()
            stopwatch.switch(OTHER)
            fields = zip(*envelopes, strict=True)
            payloads, facts, all_edits, layouts, reports, counts, packets, signals, busy_us = fields
            runner.tracked.own.unmirrored.clear()
            if any(packets):
                pairs = [pair for pair in zip(packets, sent, strict=True) if pair[0]]
                lists = [codec.unpack(*pair, runner.comm.device) for pair in pairs]
                metered, added, *mirrored = (chain(*each) for each in zip(*lists, strict=True))
                modules.meters.keep([*metered])
                self._added = sorted(added, key=itemgetter(0))
                if mirrored:
                    self._mirror(*mirrored)
            if has_run:
                stopwatch.met(busy_us)
            runner.signals.agreed = max(signals)
            alike, comparison = len(set(layouts)) == 1, None
            if len({*zip(facts, all_edits, layouts, strict=True)}) > 1:
                sent = [[each.clone() for each in theirs] for theirs in sent]  # all-gathers follow
                if len(set(facts)) > 1:
                    agreement.explain()
                if len(set(all_edits)) > 1 or not alike:
                    comparison = ModuleComparison(modules, list(self._edited))
            if agreement.drew_apart and (code := _name_of(self._code)) not in agreement.checked:
                sent = [[each.clone() for each in theirs] for theirs in sent]
                agreement.checked.add(code)
                require_same_draws(modules, agreement.drew_apart)
            modules.keep(reports[0], sent[0][len(sent[0]) - counts[0] :], alike)
            if comparison:
                comparison.settle(has_run, agreement.where(), may_repeat=repeated is None)
        except Repeat:
            runner.repeated = self._marks()
            raise
        except BaseException:
            modules.end(undo=True)
            raise
        finally:
            if has_run:
                agreement.forget()
        return payloads, sent

    def _for_mirrors(self) -> list[list[Any]]:
        """What the hosted lanes have left of their own: in the modules, and in carries."""
        runner = self._runner
        if not runner.membership.is_mirrored or self.seated is not None:
            return []
        names = {id(value): name for name, value in runner.tracked.objects.items()}
        carried = [(names[id(carry)], *left) for carry, left in carried_by(self.lanes)]
        own = runner.tracked.own
        return [own.left(runner.modules.attributes.modules), carried, own.with_objects()]

    def _mirror(
        self, own: Iterable[Any], carried: Iterable[Any], unmirrored: Iterable[int]
    ) -> None:
        tracked, hosted = self._runner.tracked, self._runner.membership.hosted
        modules = self._runner.modules.attributes.modules
        tracked.own.mirror(modules, [each for each in own if each[0] not in hosted])
        tracked.own.unmirrored.update(unmirrored)
        lefts = ((tracked.objects[name], Carried(*left)) for name, *left in carried)
        self._carried = [each for each in lefts if each[1].lane not in hosted]

    def keep_carried(self, training: bool, unless: Scalar = False) -> None:
        """The condition is read only if some lane carries something."""
        if (carried := carried_by(self.lanes) + self._carried) and not unless:
            for carry, left in carried:
                carry.keep(left, training)

    def _marks(self) -> list[Any]:
        """They change when a part is edited."""
        parts = [each.part for each in self.lanes]
        return [
            checksum(parts),
            *(compat.version(e) for e in leaves(parts) if not e.is_inference()),
        ]

    def keep(self, undo: Scalar = False) -> None:
        """With `undo` the metrics are kept, and the modules' other state isn't."""
        if self._batch and self._runner.membership.is_mirrored:
            note_use(self._batch)
        self._runner.modules.meters.commit()
        self._runner.modules.end(undo)
        for _, added in self._added:
            additions.put(self._runner.modules, added)

    def drop(self) -> None:
        """Puts the modules back as the call found them. After `keep` it does nothing."""
        self._runner.modules.end(undo=True)
        self._runner.gatherer.release()
        self._runner.stopwatch.switch(OTHER)
        if self._batch is not None:
            self._runner.agreement.forget()


def _name_of(code: Any) -> Any:
    """It is the same for a function that the script makes anew in each step."""
    return code.names if isinstance(code, LoopBody) else getattr(code, "__code__", type(code))


def _collect(added: list[Any], body: LoopBody | None, where: str, lane: HostedLane) -> None:
    modules = lane.runner.modules
    if body:
        body.refuse_carried(modules.reach.bounds.ignored)
    taken = additions.take_by_lane(modules, lane.lane.index) if modules.reach.asks_for_lane else []
    if taken := taken + (additions.take(modules, where, lane.training) if where else []):
        added.append((lane.lane.index, taken))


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
            "operation, or give up equal bits with samestep.Run(..., deterministic='warn')."
        ) from error
    if "backward through the graph a second time" in str(error):
        raise SamestepError(
            "The loss's graph was already used. If fn calls loss.backward(), remove that and "
            "return the loss: run.step(fn, batch, optimizer) differentiates it. If fn uses a "
            "tensor that was computed outside it, compute it inside or detach it. If it calls "
            "autograd.grad, pass retain_graph=True."
        ) from error
