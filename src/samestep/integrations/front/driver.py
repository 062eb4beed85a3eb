"""A `Run` without a folder, driven by a framework's loop."""

import json
import os
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager, nullcontext
from functools import partial
from typing import Any, NoReturn, TypeVar

import torch
from torch import nn

import samestep
from samestep.base import codec, compat, limits, seeds
from samestep.base.errors import SamestepError, notice, notice_once
from samestep.checkpoint import entries, stores
from samestep.comm import placement
from samestep.comm.values import from_main
from samestep.data.batch import filled_in, index_of, parts_of
from samestep.engine.lane_sums import Accumulation, LaneSums
from samestep.engine.passes import Gradients, Request
from samestep.engine.result import Result
from samestep.integrations.front.buffers import OwnBuffers
from samestep.integrations.front.feeds import Feed
from samestep.integrations.front.folders import Folders
from samestep.integrations.front.lazy import LazyBatch
from samestep.integrations.front.outliving import LOSS, OutlivingRun
from samestep.integrations.front.restarts import restarts
from samestep.integrations.front.tracing import FrontTrace
from samestep.run import Run
from samestep.state import additions
from samestep.state.attributes import Reached
from samestep.state.draws import LARGEST_CHOSEN_SEED
from samestep.state.reach import A_STEP

# Those of `Run`'s arguments that the framework has no word for; and `no_sync`, a front's own.
OPTIONS = (
    "threads",
    "timeout_s",
    "deterministic",
    "transport",
    "skip_nonfinite",
    "compress",
    "no_sync",
    "on_change",
)
# The version of `state_dict`, which lies in users' checkpoints.
_FORMAT = 1
_STATE = "samestep's part of the checkpoint"

T = TypeVar("T")
Code = Callable[[Any], Mapping[str, Any]]


def check_options(options: Mapping[str, Any]) -> None:
    if unknown := sorted(options.keys() - {*OPTIONS}):
        raise SamestepError(
            f"samestep takes {', '.join(OPTIONS)} here, and {unknown[0]!r} isn't one of them."
        )
    if not isinstance(no_sync := options.get("no_sync", False), bool):
        raise SamestepError(f"no_sync must be True or False, not {no_sync!r}.")


class Front:
    """Every process makes the same calls."""

    def __init__(
        self,
        lanes: int | None,
        seed: int,
        device: str,
        options: Mapping[str, Any],
        cannot_outlive: str = "",
    ) -> None:
        """`cannot_outlive` names a setting with which any lost process means a restart."""
        check_options(options)
        self._cannot_outlive = cannot_outlive
        self._deal_batch: Callable[[], object] = bool
        self.seed, self._options = seed, {"lanes": lanes, "device": device, **options}
        self._no_sync, self._sums = bool(self._options.pop("no_sync", False)), LaneSums()
        self._run = self._new_run()
        # What has to be done again if another trainer's run comes in between.
        self._objects: dict[str, Any] = {}
        self._set_ups: dict[str, Callable[[], object]] = {}
        # The key of the evaluation that runs; and of the next, unless training comes first.
        self._evaluation, self._next_evaluation = 0, (-1, 0)
        # The conditions are taken now, before the framework sets any precision.
        self.trace = FrontTrace(self._run, self._no_sync)
        self._stop: Callable[[], NoReturn] | None = None
        self.device, self.folders = self._run.device, Folders()
        self._buffers = OwnBuffers()
        # Under `samestep check` the framework's files go to `scratch`, and it resumes from there.
        self.lanes, self.scratch, self._most_batches = self._run.hand_over(lanes)

    def _new_run(self) -> Run:
        torch.default_generator.manual_seed(self.seed)  # or `Run` would refuse another one
        options = {"seed": self.seed, **self._options}
        if placement.least_processes() and not self._cannot_outlive:
            return OutlivingRun(self._obstacle, self._deal, lambda: self.trace.steps(), **options)
        least = os.environ.pop(placement.LEAST, None)
        run: Run = samestep.Run(**options)
        if least:
            os.environ[placement.LEAST] = least
            if run.engine.comm.rank == 0:
                notice(f"with {self._cannot_outlive}, a loss restarts from the last checkpoint.")
        return run

    @property
    def is_open(self) -> bool:
        return self._run.is_open

    @property
    def run(self) -> Run:
        """Another trainer's run ends this one, which then begins again where it was."""
        if not self.is_open:
            old = self._run
            with seeds.preserved(self.device):
                self._run = new = self._new_run()
                new.hand_over(self.lanes)
                new.position.go_to(*old.position.counts)
            vars(new.engine.tracked.written).update(vars(old.engine.tracked.written))
            new.engine.tracked.reach = old.engine.tracked.reach
            new.engine.tracked.own = old.engine.tracked.own
            self.trace.move_to(new)
            self._run.track(**self._objects)
            for set_up in self._set_ups.values():
                set_up()
        return self._run

    @property
    def rank(self) -> int:
        return self._run.engine.comm.rank

    def set_up(self, name: str, set_up: Callable[[], object]) -> None:
        """Calls it now, and whenever the run begins again."""
        self._set_ups.pop(name, None)
        self.run.lanes  # noqa: B018  (another run's clean-up must come first)
        self._set_ups[name] = set_up
        set_up()

    def on_close(self, undo: Callable[[], object]) -> None:
        self.run.cleanup.callback(undo)

    def close(self, error: BaseException | None) -> None:
        self._run.__exit__(None, error, None)

    def say(self, topic: str, text: str) -> None:
        if self.rank == 0:
            notice_once(topic, text)

    def mention_no_seed(self, call: str) -> None:
        self.say(
            "no seed",
            "no seed was set before the model was built, so any weights that were drawn then "
            f"differ from run to run. Call {call} first.",
        )

    def barrier(self, name: str) -> None:
        if self.is_open:
            self.repeat(partial(self.run.engine.comm.all_gather, name))

    def gather(self, value: T) -> list[T]:
        """For a value that doesn't depend on the hosted lanes. Otherwise see `repeat`."""
        return self.repeat(partial(self.run.gather, value))

    def track(self, **objects: Any) -> None:
        """These take the place of all that was tracked."""
        self._objects = {}
        self.run.engine.tracked.objects.clear()
        self._objects = objects
        self.run.track(**objects)

    def track_more(self, **objects: Any) -> None:
        self.run.track(**objects)
        self._objects |= objects

    def feed(self, loader: Any, name: str, order_seed: int | None = None) -> Feed:
        """`name` seeds the samples' augmentation, and is "train" for what is trained on."""
        if isinstance(loader, Feed):
            return loader
        order = self.seed if order_seed is None else order_seed
        key = seeds.named(self.seed, f"the {name} loader")
        where = self.run.engine.membership, self.lanes, order, key, self._most_batches
        if name.startswith("train"):
            return Feed(loader, name, *where, lambda key: self.run.engine.draws.seed(key), None)
        return Feed(loader, name, *where, None, self._evaluation_key)

    def _evaluation_key(self) -> int:
        """It is new for each evaluation, the same after a resume, and follows the script's seed."""
        if (chosen := torch.initial_seed()) < LARGEST_CHOSEN_SEED:
            return seeds.named(chosen, "evaluate")
        calls, (after, key) = self._run.position.calls, self._next_evaluation
        return key if after == calls else seeds.derive(seeds.named(self.seed, "evaluate"), calls)

    def parts(self, batch: LazyBatch) -> dict[int, Any]:
        """Those of the hosted lanes that have samples, by lane."""
        membership, inner = self.run.engine.membership, batch.samestep_batch
        with seeds.preserved(self.device):
            return dict(zip(membership.filled(inner.size), parts_of(inner), strict=True))

    def last_lanes(self, batch: LazyBatch) -> list[int]:
        """Of each process, the last lane that has samples."""
        filled, membership = filled_in(batch.samestep_batch), self.run.engine.membership
        hosted = ([i for i in lanes if i < filled] for lanes in membership.lanes_by_rank)
        return sorted(each[-1] for each in hosted if each)

    def train(
        self,
        code: Code,
        batch: LazyBatch,
        scaler: Any,
        take: Callable[[Gradients], None] | None = None,
        takes_owned: bool = False,
        accumulates: bool = False,
    ) -> Result:
        """`code` gets each lane's part, calls `backward`, and returns metrics.

        With the GradScaler that it uses, an overflow is left to that. It `accumulates` if another
        batch comes before the update.
        """
        batch.samestep_require_unchanged()

        def in_lane(part: Any) -> Mapping[str, Any]:
            with self._buffers.in_lane():
                metrics = code(part)
            return {**metrics, **self._buffers.for_mirrors()} if self.outlives else metrics

        request = Request("step", in_lane, batch.samestep_batch, calls_backward=True, take=take)
        if scaler is not None and scaler.is_enabled():
            scale = scaler.scale(torch.ones((), device=self.run.device))
            request = request._replace(loss_scale=scale, keeps_nonfinite=True)
        # A resume without the option still finishes the update that was saved.
        if (self._no_sync and accumulates) or self._sums.has_begun:
            request = request._replace(accumulation=Accumulation(self._sums, not accumulates))
        run, request = self.run, request._replace(stop=self._stop, step=self.trace.before_step())
        with self._buffers.step(self._objects["model"], accumulates):
            result = run.train_on(request._replace(is_framework=True, takes_owned=takes_owned))
            self._buffers.mirror(result.metrics, self.device)
        return result

    def begin_update(self) -> None:
        """Where the framework zeroes `.grad`: it drops the lanes' sums of an unfinished update."""
        self._sums.clear()

    def score(self, code: Code, batch: LazyBatch) -> dict[str, Any]:
        """One batch of an evaluation. It changes nothing that is trained."""
        batch.samestep_require_unchanged()
        run, inner = self.run, batch.samestep_batch
        if index_of(inner) == 0:
            self._evaluation = self._evaluation_key()
            self._next_evaluation = run.position.calls, seeds.named(self._evaluation, "next")
            if torch.initial_seed() < LARGEST_CHOSEN_SEED:  # that seed has been used
                run.engine.draws.seed(seeds.named(self._evaluation, "the loop"))
        key = seeds.derive(self._evaluation, index_of(inner))
        return run.score(code, inner, key)

    def take_additions(self, training: bool, read: frozenset[str]) -> list[Any]:
        """In a lane: see `additions.take`. In training, what a layer collects stays the lane's."""
        modules = self.run.engine.modules
        others = range(1 if training else len(modules.attributes.modules))
        return additions.take(modules, A_STEP, training, others, read)

    def kept_by_lanes(self) -> set[str]:
        """The names of the attributes and variables in which a hosted lane differs from lane 0."""
        places = (place for each in self.run.engine.tracked.own.by_lane.values() for place in each)
        keys = (key for module, path in places for key in path[isinstance(module, Reached) :])
        return {key.rstrip("'") for key in keys if type(key) is str}

    def add(self, taken: list[Any]) -> None:
        additions.put(self.run.engine.modules, taken)

    # Lost processes.

    @property
    def outlives(self) -> bool:
        return self._run.engine.membership.is_mirrored

    def repeat(self, work: Callable[[], T]) -> T:
        """Calls `work` again if a process is lost in it. Any other all-gather means a restart."""
        return self._run.engine.comm.attempts.repeat(work)

    @contextmanager
    def dealing(self, deal: Callable[[], object]) -> Iterator[None]:
        """`deal` prepares a batch for the hosted lanes: now, and if those change in the block."""
        deal()
        self._deal_batch = deal
        try:
            yield
        finally:
            self._deal_batch = bool

    def _deal(self) -> None:
        if show_ranks := self._set_ups.get("ranks"):
            show_ranks()
        self._deal_batch()

    def _obstacle(self) -> str:
        return "with no_sync a lane's gradient so far has no mirror" * self._sums.has_begun

    def checkpoint_of_a_restart(
        self, folder: str, asked: object, exists: Callable[[str], bool]
    ) -> str | None:
        """Before each training. What it gives comes before the checkpoint that was `asked` for."""
        return restarts.begin(self.run.engine.comm, folder, asked, exists)

    @property
    def has_lost(self) -> bool:
        """Whether `signal` stands for a lost process."""
        return self._run.engine.signals.agreed > 0 and self._run.engine.signals.cause == LOSS

    # Stopping.

    @contextmanager
    def training(self) -> Iterator[None]:
        """In this block a signal to any process only sets `signal`, on all, with the next batch."""

        def listen() -> None:
            run = self.run
            signals, timeout_s = run.engine.signals, run.options.timeout_s
            run.engine.tracked.written.begin_loop(run.engine.settle_for_a_save)
            signals.is_busy = signals.training = True
            signals.install(self.rank == 0, timeout_s, lambda: run.engine.comm.calls)
            self.on_close(signals.restore)

        self.set_up("signals", listen)
        self.begin_update()
        try:
            with run.training() if isinstance(run := self._run, OutlivingRun) else nullcontext():
                yield
                self.trace.end()
            restarts.end()
            signals = self._run.engine.signals
            signals.is_busy, signals.agreed = False, 0
            signals.obey()
        finally:
            del self._set_ups["signals"]
            self._stop = None
            self._run.engine.signals.is_busy = False
            self._run.engine.signals.restore()

    @property
    def signal(self) -> int:
        return self._run.engine.signals.agreed

    def pass_signal_on(self) -> None:
        """Calls the handler that was there before."""
        signals = self.run.engine.signals
        signals.received, signals.agreed = signals.agreed, 0
        signals.obey()

    def stop(self, save: Callable[[], object], step: int, how: str, in_mid_epoch: bool) -> None:
        """In mid-epoch it may return. Then the next step is only tried, and ends the run."""
        with (signals := self.run.engine.signals).saving():
            save()
            self.barrier("save")

        def end() -> NoReturn:
            self._stop = None
            way_on = f"To go on, on any number of processes up to {self.lanes}, pass {how}."
            if cause == LOSS and restarts.newest[0] == step:
                way_on = "The launcher starts the script again from there."
            if self.rank == 0:
                notice(f"stopped by {cause} after step {step}, and saved. {way_on}")
            signals.stop()

        cause = signals.cause
        if not self.trace.wants_a_trial(in_mid_epoch and not self._stop):
            end()
        self._stop = end

    # Checkpoints.

    def from_main(self, name: str, compute: Callable[[], Any]) -> Any:
        """The main process computes, and all get its JSON data or its error."""
        return self.repeat(partial(from_main, self.run.engine.comm, name, compute))

    def claim(self, folder: str, file_system: Any = None) -> None:
        """Keeps other runs out of `folder` until `folders.release`. A URL has a `file_system`."""
        timeout_s = self.run.options.timeout_s
        self.from_main("the lock", lambda: self.folders.claim(folder, timeout_s, file_system))
        if file_system is None and isinstance(run := self._run, OutlivingRun):
            run.offer_folder(stores.place(folder).absolute())

    def module_states(self, *names: str) -> dict[str, dict[str, Any]]:
        """What these tracked modules' state dicts leave out, such as modes and metrics."""
        run = self._run
        run.engine.settle_for_a_save()
        tracked = run.engine.tracked
        states = {name: entries.capture_module(tracked.objects[name], tracked) for name in names}
        lanes = self.gather(self._buffers.by_lane)
        states["model"]["lanes' buffers"] = {k: v for each in lanes for k, v in each.items()}
        if sums := self._sums.saved(run.engine):
            states["model"]["lanes' sums"] = sums
        return states

    def state_dict(self, **own: Any) -> tuple[str, dict[str, torch.Tensor]]:
        """JSON, and the tensors that it names. They are the same on every process."""
        run, encoder = self._run, codec.Encoder()
        state = {"format": _FORMAT, "counts": run.position.counts, **self.trace.saved()}
        limits.require_shallow(data := encoder.encode({**state, **own}, "samestep"), _STATE)
        limits.require_size(len(text := json.dumps(data)), limits.STATE_BYTES, _STATE)
        return text, {k: v.to("cpu", copy=True).contiguous() for k, v in encoder.tensors.items()}

    def decode(self, text: str | bytes, tensors: Mapping[str, torch.Tensor]) -> dict[str, Any]:
        """What `state_dict` was given."""
        data = limits.parse_json(text, _STATE)
        state: dict[str, Any] = codec.decode(data, tensors.__getitem__, self.run.device)
        if state["format"] > _FORMAT:
            raise SamestepError("A later release of samestep wrote this checkpoint. Upgrade.")
        return state

    def load_state_dict(self, state: dict[str, Any]) -> None:
        """It goes to the place in the run at which what `decode` gives was saved."""
        run = self.run
        self.trace.resume(state)
        run.position.go_to(*state["counts"])
        self._next_evaluation = -1, 0

    def load_module_states(self, states: dict[str, dict[str, Any]]) -> None:
        run = self.run
        self._buffers = OwnBuffers()
        self._buffers.by_lane = states.get("model", {}).get("lanes' buffers", {})
        self._sums.load(states.get("model", {}).pop("lanes' sums", {}), run.engine)
        for name, extra in states.items():
            if (module := run.engine.tracked.objects.get(name)) is not None:
                extra["written"] = [e for e in extra.get("written", []) if self._fits(module, *e)]
                entries.load_written(module, extra, run.engine.tracked)
                entries.load_module_extras(module, extra)

    def load_buffers(self, model: nn.Module, extra: dict[str, Any]) -> None:
        """Before a framework loads the weights: a step may have registered or resized a buffer."""
        tables = compat.MODULE_ATTRIBUTES - {compat.PARAMETERS}
        written = [each for each in extra.get("written", []) if each[1][0] in tables]
        entries.load_written(model, {"written": written}, self.run.engine.tracked)

    def mention_recast(self, names: list[str]) -> None:
        if names:
            self.say(
                "another dtype",
                f"{names[0]} has another dtype or shape than it was saved with, so the bits will "
                "differ from those of an unbroken run.",
            )

    def _fits(self, model: nn.Module, name: str, path: tuple[Any, ...], *_: Any) -> bool:
        """Pruning stores a tensor under what is a parameter's name in a model as it is built."""
        module = dict(model.named_modules()).get(name)
        if module is None or path[0] not in dict(module.named_parameters(recurse=False)):
            return True
        self.say(
            "another form",
            f"{name}.{path[0]} was pruned or reparametrised when the checkpoint was saved, and "
            "isn't now. So the bits will differ from those of an unbroken run.",
        )
        return False

    def start_at(self, calls: int) -> None:
        """For a new run, or from a checkpoint that the framework alone has written."""
        self.run.position.go_to(calls, calls)
        self.trace.start()
        if calls:
            self.say(
                "a foreign checkpoint",
                "samestep didn't write this checkpoint, so the random numbers differ from those "
                "of its run. Resumes from the next ones are exact.",
            )
