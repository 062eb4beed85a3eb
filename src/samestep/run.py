"""`Run`: the public interface. It calls the engine, the position, checkpoints and logs in turn."""

import atexit
import builtins
import os
import sys
from collections.abc import Callable, Generator, Iterable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager, suppress
from functools import cached_property, partial
from pathlib import Path
from typing import Any, NoReturn, TypeVar

import torch
from torch import nn
from torch.optim import Optimizer

from samestep import config
from samestep.base import patches, records, seeds, targets
from samestep.base.errors import Repeat, SamestepError, fail_in_an_exit_handler, forget_notices
from samestep.base.stopwatch import NO_BLOCK, profiled
from samestep.checkpoint import pretrained, reading, restoring, stores
from samestep.checkpoint.best import Best
from samestep.checkpoint.checkpointer import EngineParts, Policy
from samestep.checkpoint.directory import RunDirectory, require_shared
from samestep.checkpoint.manager import CheckpointManager
from samestep.checkpoint.register import Register, register_in
from samestep.comm import devices, placement, values
from samestep.comm.communicator import END
from samestep.comm.connect import Connection, connect
from samestep.config import Options
from samestep.data.batch import Batch, split
from samestep.data.stream import Stream
from samestep.data.workers import end_workers
from samestep.engine import temporaries
from samestep.engine.carry import Carry, forget_evaluation
from samestep.engine.engine import Engine, checked_arguments
from samestep.engine.evaluation import Score
from samestep.engine.parts import refusing_loop_edits
from samestep.engine.passes import Request
from samestep.engine.result import Result
from samestep.engine.step import Step
from samestep.lanes import world
from samestep.lanes.lane import current, require_outside
from samestep.lanes.process_group import View
from samestep.logs import event_file, pictures, rows
from samestep.logs.capture import Log
from samestep.logs.monitor import Layout
from samestep.logs.output import Output, Recording
from samestep.logs.progress import Progress
from samestep.logs.rows import LossWindow
from samestep.metrics import Tally
from samestep.parallel.sharded import model as sharded
from samestep.parallel.sharded.shards import shards_of
from samestep.position.guards import is_failing
from samestep.position.loader import Loader, evaluation_pass, loader_for
from samestep.position.loops import Observer
from samestep.position.record import EVALUATE, TRAIN
from samestep.position.state import TrainState
from samestep.state.account import Account
from samestep.state.manual_seed import ManualSeed
from samestep.survival.survivor import Survivor, restart_if_shrunk
from samestep.survival.takeover import Takeover
from samestep.trace import arithmetic
from samestep.trace.file import Trace
from samestep.trace.rows import FILE as TRACE
from samestep.watchdog.alone import LoneWatchdog
from samestep.watchdog.client import Watchdog

Model = TypeVar("Model", bound=nn.Module)

_open_runs: list["Run"] = []


class Run:
    """Joins the launcher's processes, or runs alone, and seeds torch, NumPy and `random`.

    Every process makes the same calls to `track`, `step`, `backward`, `parts`, `evaluate`, `save`,
    `main_first`, `gather`, `broadcast` and `reduce`. It cleans up at exit, after a `with` block,
    or when the process makes another `Run`.

    Args:
        dir: The folder for checkpoints and metrics.jsonl, or "s3://bucket/name". Without it nothing
            is written.
        seed: It fixes the weights' first values, the samples' order and each lane's random numbers.
            By default that of a `torch.manual_seed` above, or the checkpoint's, or 0.
        lanes: The parts of each batch, and the most processes that the run can use.
        threads: torch's threads in each process: 1 unless set, or "auto". It affects the bits.
        save_every: Steps between checkpoints, besides those at each epoch's end.
        keep: How many of the last checkpoints to keep, or "all".
        best: Also keep the best by a figure of `evaluate` or `log`, as in ("accuracy", "max").
        resume: A checkpoint to go on from, in place of the newest in `dir`.
        default_lanes: The lanes if neither the script, the launcher nor a checkpoint gives any.
        device: "auto", "cpu" or "cuda".
        transport: "auto", "alone", "shared" or "network", all with the same bits; or "backend".
        deterministic: On a GPU, use only kernels that repeat their bits. "warn" also allows an
            operation that has none.
        precision: "bf16" or "fp16" runs `fn` under autocast; "fp16" also scales the loss.
        skip_nonfinite: Leave out a step whose loss or gradient is NaN or infinite, and don't raise.
            `state["skipped_steps"]` counts them.
        timeout_s: How long a process may be frozen, stuck, cut off or yet to join.
            A slow one is no error.
        progress: With a folder, show a bar on a terminal, and a line every 5 s anywhere else.
        log_every: Steps between the rows of the mean loss in metrics.jsonl, or None for none.
        loss_name: The name that the mean loss has in those rows.
        tensorboard: Also write what is logged as TensorBoard's event files, in `dir`/tensorboard.
        hyperparameters: Whose learning rate, weight decay and schedule a resume goes on with, where
            the script has been edited: "checkpoint" or "script". Without it, an edit is refused.
        compress: "bf16" sums and sends gradients at half the size. It changes the bits, which are
            still the same on any number of processes.
        on_change: What a resume does if it can't reproduce the run: "stop" or "continue". By
            default SAMESTEP_ON_CHANGE says, and else it stops.
        audit_every: Steps between audits, in which two processes also compute each other's lanes.
    """

    def __init__(
        self,
        dir: str | os.PathLike[str] | None = None,
        *,
        seed: int | None = None,
        lanes: int | None = None,
        threads: int | str | None = None,
        save_every: int | None = None,
        keep: int | str = 3,
        best: tuple[str, str] | None = None,
        resume: str | os.PathLike[str] | None = None,
        default_lanes: int | None = None,
        device: str = "auto",
        transport: str = "auto",
        precision: str = "fp32",
        skip_nonfinite: bool = False,
        timeout_s: float = 60.0,
        deterministic: bool | str = True,
        progress: bool = True,
        log_every: int | None = 100,
        loss_name: str = "loss/mean",
        tensorboard: bool = False,
        hyperparameters: str | None = None,
        compress: str | None = None,
        on_change: str | None = None,
        audit_every: int | None = None,
    ) -> None:
        given = {name: value for name, value in locals().items() if name not in ("self", "dir")}
        placement.refuse_in_a_rank("samestep.Run")
        placement.refuse_below_a_replay()
        given["store"] = store = None if dir is None else stores.place(dir).absolute()
        folder = stores.local_copy_of(store) if store and stores.is_remote(store) else store
        given["resume"] = None if resume is None else stores.place(resume).absolute()
        if transport == "auto":
            given["transport"] = os.environ.get("SAMESTEP_TRANSPORT") or transport
        given["on_change"] = on_change or os.environ.get("SAMESTEP_ON_CHANGE") or "stop"
        options = Options(folder, **given)
        self.options, self._best, self.dir = options, Best(options.best), folder
        self._manual_seed = ManualSeed(seed)
        for each in _open_runs[::-1]:
            each._end(each._uncaught(), "the process had made another Run", at_exit=False)
        restart_if_shrunk()
        if options.tensorboard:
            event_file.require_tensorboard()
        place = config.without_surplus(placement.detect(), options)
        # Each part puts its own clean-up on the stack, so an error here undoes those before it.
        with ExitStack() as stack:
            forget_notices()
            connection = self._join(place, stack)
            # What replaces the connection after a loss is taken down in its turn.
            successors = stack.enter_context(ExitStack())
            directory, progress_bar = self._open_folder(place, stack)
            saved = directory.checkpoint.state if directory and directory.checkpoint else {}
            self._start_engine(saved, stack)
            self._resume_or_begin(directory, progress_bar, stack)
            if self.engine.precision.scales or "loss scale" in saved.get("objects", ()):
                self._track({"loss scale": self.engine.precision})
            if self._is_main and options.threads is None:
                config.mention_idle_cores(self.settings, place.local_size, self.device)
            if self._outlives:
                self._stand_by(connection, directory, successors, stack)
            self.cleanup = stack.pop_all()
        self._await_the_end()

    # Setting up.

    def _join(self, place: placement.Placement, stack: ExitStack) -> Connection:
        options, self._watchdog = self.options, None
        placement.take_place()
        self._outlives = place.size > 1 and placement.least_processes() > 0
        connection = connect(place, options.device, options.transport, options.timeout_s, stack)
        self._comm = comm = connection.comm
        self.device, self.devices = comm.device, connection.devices
        if options.deterministic:
            devices.make_deterministic(comm.device, stack, options.deterministic == "warn")
        if comm.size > 1:
            watchdog = Watchdog(comm, connection.address, options.timeout_s, self._outlives)
            self._watchdog = watchdog
            stack.push(lambda kind, error, trace: watchdog.close(error))
        else:
            stack.callback(LoneWatchdog(comm, options.timeout_s).close)
        stack.callback(end_workers)
        options.require_same(comm)
        stack.enter_context(world.redirecting())
        return connection

    def _open_folder(
        self, place: placement.Placement, stack: ExitStack
    ) -> tuple[RunDirectory | None, Progress | None]:
        if not self.options.folder:
            return None, None
        folder, store = self.options.folder, self.options.store or self.options.folder
        directory = RunDirectory(folder, store, self._comm, self.options.timeout_s)
        stack.push(lambda kind, error, trace: directory.close(error))
        directory.open(self.options.resume)
        if not place.one_host and not stores.is_remote(directory.store):
            require_shared(directory.path, self._comm)
        progress = Progress(sys.stderr) if self.options.progress and place.rank == 0 else None
        log = Log(directory.path / "logs", place.rank, progress)
        stack.callback(log.close)
        if self._watchdog:
            self._watchdog.log_to(log.path)
        return directory, progress

    def _start_engine(self, saved: dict[str, Any], stack: ExitStack) -> None:
        comm = self._comm
        stack.callback(self._manual_seed.stop_watching)
        seed, before = self._manual_seed.settle(saved, comm), saved.get("settings", {})
        self.settings = settings = config.settle(self.options, seed, before, comm)
        self.lanes, self.threads = settings.lanes, settings.threads
        stack.callback(torch.set_num_threads, torch.get_num_threads())
        stack.callback(targets.release_compiler)
        torch.set_num_threads(settings.threads)
        if comm.links and comm.links.shared:
            comm.links.shared.allow_spinning(settings.threads)
        if comm.size > 1 and self.options.promises_bits(self.device):
            arithmetic.require_alike(self.conditions["arithmetic"], comm)
        self.engine = Engine(comm, self.options, settings, self._outlives)
        stack.callback(self.engine.close)
        stack.callback(self._manual_seed.close, self.engine.draws)

    @cached_property
    def conditions(self) -> dict[str, Any]:
        """All that the bits depend on, besides the script."""
        options = self.options
        return restoring.conditions(self.settings, self.device, options.precision, options.compress)

    def new_trace(self, path: Path | None) -> Trace:
        """From now on the steps leave their rows there. Without a path, none is hashed."""
        on_change = self.options.on_change if self.options.promises_bits(self.device) else None
        trace = Trace(path or Path(os.devnull), self._comm, self.conditions, on_change)
        self.engine.trace = trace if path else None
        return trace

    def _resume_or_begin(
        self, directory: RunDirectory | None, progress: Progress | None, stack: ExitStack
    ) -> None:
        """The position, and what a run with a folder has: checkpoints, rows and progress."""
        options, settings, engine = self.options, self.settings, self.engine
        recording, self._checkpoints = None, None
        self.account = Account(engine.tracked, engine.state, engine.membership)
        engine.tracked.reach.bounds = self.account.bounds
        if directory:
            policy = Policy(
                options,
                self._best,
                LossWindow(),
                self.conditions,
                self._manual_seed,
                self.new_trace(directory.path / TRACE),
                self._outlives,
            )
            parts = EngineParts(
                engine.tracked,
                engine.state,
                engine.signals,
                engine.draws,
                engine.stopwatch,
                engine.settle,
                engine.modules.note_script_edits,
                engine.trace_weights,
            )
            # If the folder has a checkpoint, this reads it and takes its position.
            self._checkpoints = manager = CheckpointManager(directory, policy, parts, self.account)
            stack.push(lambda kind, error, trace: manager.close(error))
            self.position = manager.position
            if self._is_main or self._outlives:
                recording = Recording(directory.path, manager.log, policy.window)
        else:
            self.position = TrainState(settings.seed, engine.draws, engine.stopwatch, Observer())
        self._output = Output(self.position, options.log_every, options.loss_name, recording)
        if self._is_main:
            self._output.become_main(Layout(engine.membership, self.transport), progress)
        if engine.trace:
            engine.trace.on_event = self._output.note
        stack.push(lambda kind, error, trace: self._output.close(engine.signals.has_stopped, error))
        if self._watchdog:
            self._watchdog.count(self.position.steps)

    def _stand_by(
        self,
        connection: Connection,
        directory: RunDirectory | None,
        successors: ExitStack,
        stack: ExitStack,
    ) -> None:
        """From now on the run outlives the loss of any process."""

        def on_regrouped() -> None:
            self._watchdog = survivor.watchdog
            if self._is_main:
                self._output.become_main(Layout(self.engine.membership, self.transport), None)
                self._output.print_missed(self._comm.attempts.commits)

        assert self._watchdog
        registers, takeover = self._for_losses(directory, on_regrouped)
        survivor = Survivor(connection, self._watchdog, registers, takeover, self.options.timeout_s)
        successors.push(lambda kind, error, trace: survivor.close(error))
        stack.push(lambda kind, error, trace: survivor.restart_if_lost(error))

    def _for_losses(
        self, directory: RunDirectory | None, on_regrouped: Callable[[], None]
    ) -> tuple[Callable[[str], Register], Takeover]:
        """Where those who are left agree, and what they do then. A front has its own."""
        parts = self.engine, self.position, self._checkpoints, self._output
        registers = register_in(directory, is_one_host=len(self._comm.hosts) == 1)
        return registers, Takeover(*parts, on_regrouped)

    # Where the run stands.

    @property
    def world_size(self) -> int:
        return self._comm.size

    @property
    def transport(self) -> str:
        return self._comm.transport

    @property
    def _is_main(self) -> bool:
        return self._comm.rank == 0

    @property
    def rank(self) -> int:
        """This process's number. Nothing that is trained may depend on it."""
        self.engine.draws.note_branch()
        return self._comm.rank

    @property
    def is_main(self) -> bool:
        return self.rank == 0

    @property
    def steps(self) -> int:
        """The batches trained on so far, across resumes."""
        return self.position.steps_here

    @property
    def replaying(self) -> bool:
        """Whether a resumed script is on its way to the checkpoint, in code that has run before."""
        return self.position.catching_up

    @property
    def state(self) -> dict[str, Any]:
        """The loop's own values, saved with the run. Give them a first value with `setdefault`."""
        self.engine.count_skipped_steps()
        if not self.position.has_trained:
            records.defined(self.engine.state)  # a checkpoint's, whose class comes below `Run`
        return self.engine.state

    @property
    def is_open(self) -> bool:
        return not self._ended_because

    def require_open(self, call: str) -> None:
        """It also refuses a call from inside a lane."""
        require_outside(f"run.{call}")
        if self._ended_because:
            raise SamestepError(f"run.{call} was called after {self._ended_because}.")

    # Data and models.

    def loader(self, dataset: Any, batch_size: int | None = None, **options: Any) -> Loader:
        """Global batches of `batch_size`. It takes DataLoader's arguments, such as `shuffle`.

        `transform` gets each whole collated batch before it is cut into lanes, as mixup needs.
        With `split="lanes"`, each lane reads its own shards of an IterableDataset.
        """
        self.require_open("loader")
        parts = self.position, self.engine.membership, self._comm
        return self._know(loader_for(dataset, batch_size, options, *parts))

    def stream(self, tokens: Any, rows: int, block: int) -> Loader:
        """Cuts one sequence (a file of bytes, or integers) into `rows`, and walks along them.

        A part is `(inputs, targets)`, with `block` columns. Each lane keeps its rows. Where a row
        has ended, its targets are -100.
        """
        self.require_open("stream")
        source = Stream(tokens, membership := self.engine.membership, rows, block)
        return self._know(Loader(source, source.tokens, self.position, membership))

    def _know(self, loader: Loader) -> Loader:
        self.account.loaders[loader.name] = loader
        return self._output.know(loader)

    def carry(self, name: str = "carry") -> Carry:
        """State that each lane keeps from batch to batch, in `.value`. It is tracked as `name`."""
        self.require_open("carry")
        if name in self.engine.tracked.objects:
            raise SamestepError(f"{name!r} is tracked already. Give each carry its own name.")
        self._track({name: (carry := Carry(self._comm, self.engine.membership))})
        return carry

    def split(self, batch: Any) -> Batch:
        """Cuts into lanes a batch that every process holds: any nest of tensors, by rows."""
        self.require_open("split")
        if not (origins := self.position.iterators.origins()):
            batch = self.position.request_split(batch)
        return split(batch, self.engine.membership, origins)

    def lanes_as_ranks(self) -> AbstractContextManager[None]:
        """In this block torch.distributed's world is the lanes, as it is inside `fn`.

        Build in it the modules that read the world size, or make a group, in their constructor.
        """
        self.require_open("lanes_as_ranks")
        return world.lanes_as_ranks(View(0, self.lanes, self.lanes, self.device))

    def shard(
        self,
        model: Model,
        units: type[nn.Module] | Sequence[type[nn.Module]] | None = None,
        weights: str | os.PathLike[str] | None = None,
    ) -> Model:
        """Spreads the model's weights, gradients and optimizer state over the processes.

        It changes no bit. Call it before you make the optimizer. It returns the same model, on
        `device`. One that was built on the meta device is initialised here.

        Args:
            units: The classes of the modules that are gathered one at a time. By default those
                that repeat in a list, such as a transformer's blocks.
            weights: A safetensors file or a Hugging Face folder, of which each process reads its
                own share.
        """
        self.require_open("shard")
        stored = None if weights is None else pretrained.open_weights(weights)
        self.engine.shard(model, units, stored, sharded.shard)
        return model

    def gathered(self, module: nn.Module) -> AbstractContextManager[None]:
        """In this block a sharded module's weights are whole. Every process enters it.

        Edits are kept, and must be the same on every process.
        """
        self.require_open("gathered")
        if not isinstance(module, nn.Module):
            raise SamestepError(
                f"run.gathered takes the weights' module, not a {type(module).__name__}."
            )
        if self._checkpoints:
            self._checkpoints.prelude.use_models()
        return sharded.gathered(shards_of(module))

    def track(self, **objects: Any) -> None:
        """Keeps these equal across processes, saves them, and restores them from a checkpoint."""
        self.require_open("track")
        self._track(objects)

    def ignore(self, *names_or_objects: Any) -> None:
        """Leaves these out of checkpoints: an object, or any variable or attribute of a name."""
        self.require_open("ignore")
        for each in names_or_objects:
            self.account.ignore(each)

    def _track(self, objects: dict[str, Any]) -> None:
        tracked, modules = self.engine.tracked, self.engine.modules
        with self._aside():
            modules.note_script_edits()
            tracked.add(objects, self.position.context)
            if self._checkpoints:
                self._checkpoints.on_track(list(objects))  # a resume restores most of them here
            modules.look(tracked.modules())  # the loop's edits count from here
            modules.tensors.note_versions()
        if not (self.position.has_looped or self.position.has_trained):
            self._manual_seed.on_track(tracked.modules())

    def _aside(self) -> AbstractContextManager[None]:
        """Around the run's own work on the tracked objects. See `checkpoint/prelude.py`."""
        return self._checkpoints.prelude.paused() if self._checkpoints else NO_BLOCK

    # Training.

    def step(
        self,
        fn: Callable[[Any], Any],
        batch: Batch,
        optimizer: Optimizer | Sequence[Optimizer],
        *,
        clip: float | None = None,
    ) -> Result:
        """Calls `fn` on each lane's part and updates the weights once, after clipping to `clip`.

        Several optimizers share one gradient and one norm. A `clip` of 0 is none.
        """
        with profiled("samestep.step"):
            return self.train_on(Request("step", fn, batch, *checked_arguments(optimizer, clip)))

    def backward(self, fn: Callable[[Any], Any], batch: Batch) -> Result:
        """Adds the whole batch's gradient to `.grad` of the tracked models."""
        with profiled("samestep.backward"):
            return self.train_on(Request("backward", fn, batch))

    def train_on(self, request: Request) -> Result:
        """A whole step, for `step`, `backward` and a framework."""
        if self._is_repeat(request):
            return self._repeat(request)
        try:
            with self._begin(request) as step:
                step.run_lanes()
                step.reduce()
                step.commit()
        except Repeat:
            return self.train_on(request)
        return step.result

    @contextmanager
    def _begin(self, request: Request) -> Iterator[Step]:
        """Around each step: the checkpoints before it, and the position and the logs after it."""
        position, checkpoints, steps = self.position, self._checkpoints, self.position.steps
        if not position.has_trained:
            self._manual_seed.before_first_step(self.engine.draws, is_new_run=not position.calls)
        position.before_training()
        if checkpoints and checkpoints.schedule.is_stopping:
            request = request._replace(stop=checkpoints.schedule.stop)
        attempts = self._comm.attempts
        with attempts.attempt(), checkpoints.training_call() if checkpoints else NO_BLOCK:
            number = request.step or position.step_of(request.batch)
            step = self.engine.begin(request, position.calls, number - 1)
            try:
                yield step
            except BaseException as error:
                step.drop()
                if isinstance(error, Exception | GeneratorExit) and not attempts.is_loss(error):
                    position.after_failed_call()
                raise
            position.trained(request.batch, step.result)
        if self._watchdog:
            self._watchdog.count(position.steps)
        # A batch that it has seen before adds no samples.
        self._output.after_call(step.result, request.batch.size * (position.steps > steps))

    def _is_repeat(self, request: Request) -> bool:
        """Whether a resume is running this call again, on its way to the checkpoint."""
        self.require_open(request.what)
        return self.position.has_answer(TRAIN)

    def _repeat(self, request: Request) -> Result:
        """It trains nothing, and gives what the call gave the first time."""
        if self._checkpoints:
            self._checkpoints.datasets.require_same()
        result = Result(*self.position.answer(TRAIN))
        self.position.trained(request.batch, result)
        return result

    def parts(self, batch: Batch) -> Iterator[Any]:
        """Each hosted lane's part, for a loop body that calls `loss.backward()`.

        After the loop the whole batch's gradient has been added to `.grad`. Under
        `torch.no_grad()` the loop is one batch of an evaluation.
        """
        self.require_open("parts")
        return self._parts(batch)

    def _parts(self, batch: Batch) -> Iterator[Any]:
        self.engine.loops.require_none_left_early()
        try:
            parts = self._train_parts if torch.is_grad_enabled() else self._score_parts
            yield from temporaries.of_the_first_lane(parts(batch))
        except Repeat:
            yield from self._parts(batch)
        except GeneratorExit:
            if not is_failing():  # no error can be raised from here
                self.position.fault = self.engine.loops.note_left_early()
            raise

    def _train_parts(self, batch: Batch) -> Generator[Any, None, None]:
        engine, position = self.engine, self.position
        if not position.has_trained:
            engine.loops.untracked_scalers = self.account.find(torch.amp.GradScaler)
        request = engine.loops.request(batch)
        with refusing_loop_edits(engine.tracked, engine.state):
            if is_repeat := self._is_repeat(request):
                # The code below the loop may use the body's variables.
                yield from engine.rehearse(request, position.calls, position.steps)
                result = self._repeat(request)
            else:
                with self._begin(request) as step:
                    yield from step.parts()
                    step.reduce()
                    step.commit()
                result = step.result
        engine.loops.add_training(request, result, is_repeat)

    def _score_parts(self, batch: Batch) -> Generator[Any, None, None]:
        engine, position, checkpoints = self.engine, self.position, self._checkpoints
        if not engine.loops.is_evaluating and not position.has_answer(EVALUATE):
            position.before_evaluation()
        with self._aside():
            scoring = engine.begin_scoring(batch, self._evaluation_key())
            with position.paused(), seeds.preserved(self.device):
                yield from scoring.parts()
        engine.loops.add_evaluation(scoring.add_to(Tally()).totals())
        if checkpoints and engine.signals.agreed and checkpoints.schedule.may_stop_evaluation():
            checkpoints.schedule.stop_evaluation()

    def record(self, values: Mapping[str, Any] | None = None, /, **more: Any) -> None:
        """In a `parts` loop: this part's metrics, in any form that `evaluate`'s `fn` may return."""
        if current.running is None or current.running.body is None:
            raise SamestepError(
                "run.record belongs inside `for part in run.parts(batch):`. In a function that is "
                "given to step or evaluate, return the metrics. Elsewhere use run.log."
            )
        current.running.body.record({**(values or {}), **more})

    def figures(self) -> dict[str, Any]:
        """What `parts` loops have recorded since the last call, over all lanes and batches.

        In training that includes the `loss`. An evaluation's figures are kept apart from
        training's, and are what the first call after it gives.
        """
        self.require_open("figures")
        loops = self.engine.loops
        loops.require_none_left_early()
        if not loops.has_scores:
            return loops.take_figures()
        scores = loops.take_figures()
        forget_evaluation(self.engine.tracked.objects.values())
        return self._evaluated(dict(self.position.answer(EVALUATE) or scores))

    # Evaluation.

    def evaluate(self, fn: Score, loader: Iterable[Batch]) -> dict[str, Any]:
        """The metrics that `fn` returns, over the whole set, in eval mode and without gradients."""
        self.require_open("evaluate")
        self.engine.settle()
        position, checkpoints, key = self.position, self._checkpoints, self._evaluation_key()
        if not position.has_answer(EVALUATE):
            position.before_evaluation()
        elif (recorded := position.answer(EVALUATE)) is not None:
            return self._evaluated(dict(recorded))
        if isinstance(loader, Loader):
            loader = evaluation_pass(loader, seeds.named(key, "data"))
        may_stop = checkpoints.schedule.may_stop_evaluation if checkpoints else bool
        try:
            with profiled("samestep.evaluate"), position.paused(), self._aside():
                scores = self.engine.evaluate(fn, loader, key, may_stop)
        except Exception:
            position.evaluated(None)
            raise
        if scores is None:
            assert checkpoints
            checkpoints.schedule.stop_evaluation()
        return self._evaluated(scores)

    def score(self, fn: Score, batch: Batch, key: int) -> dict[str, Any]:
        """For a framework: one batch of its own evaluation loop, seeded from `key`."""
        self.require_open("evaluate")
        scoring = self.engine.begin_scoring(batch, key)
        with seeds.preserved(self.device):
            scoring.run_lanes(fn)
        return scoring.add_to(Tally()).result()

    def _evaluation_key(self) -> int:
        # A baseline above the loop gets the first weights in a resume, and so the first numbers.
        is_baseline = self._checkpoints and self._checkpoints.prelude.use_models()
        calls = 0 if is_baseline else self.position.calls
        return seeds.derive(self.engine.draws.next_evaluation(), calls)

    def _evaluated(self, scores: dict[str, Any]) -> dict[str, Any]:
        self.position.evaluated(scores := self.position.as_recorded(scores))
        self._best.observe(scores, self.position.calls)
        return scores

    def hand_over(self, lanes: int | None) -> tuple[int, Path | None, int | None]:
        """A framework takes over the loop and the seeding of the script's own code.

        It gets the lanes that a batch is sized for. Under `samestep check` it also gets a folder
        for its files, and the most batches that a pass may have.
        """
        self.engine.stock_loops.is_on, self.engine.draws.is_quiet = False, True
        return self.lanes, None, None

    # Loops and output.

    def epochs(self, count: int, *, name: str = "epochs") -> Iterator[int]:
        """Like `range(count)`, but it goes on from the checkpoint, and saves after each epoch."""
        self.require_open("epochs")
        return self.position.loop(count, name, is_epochs=True)

    def range(self, count: int, *, name: str = "steps") -> Iterator[int]:
        """Like `range(count)`, but it goes on from the checkpoint. Each iteration is one step."""
        self.require_open("range")
        return self.position.loop(count, name, is_epochs=False)

    def log(self, values: Mapping[str, Any], *, show: bool = True) -> None:
        """Adds a row to metrics.jsonl and, with `show`, prints it, on the main process alone."""
        if current.running and current.running.body:
            require_outside("run.log")
        if self._is_main or self._outlives:
            with NO_BLOCK if self._is_main else suppress(SamestepError):  # the main one raises
                row = self._output.log(values)
                if show:
                    self.print(rows.line(row))

    def log_image(self, name: str, image: Any) -> Path | None:
        """Logs [H, W], [C, H, W] or a batch of those as a grid: bytes, or floats from 0 to 1.

        The main process of a run with a folder gets the path of the PNG file.
        """
        return self._output.log_file(name, "image", partial(pictures.png, image), ".png")

    def log_confusion(
        self, name: str, labels: Any, predictions: Any, classes: Sequence[object]
    ) -> None:
        """Logs a confusion matrix, from each sample's true and predicted index into `classes`.

        The row names a JSON file with `classes`, and `cells` of `[true, predicted, count]`.
        """
        counts = partial(pictures.confusion, labels, predictions, classes)
        self._output.log_file(name, "confusion", counts, ".json")

    def set_progress(self, *, total: int | None = None, unit: str | None = None) -> None:
        """Tells the bar the last step, and which metric of `fn` to count in place of samples."""
        self._output.set_progress(total, unit)

    def print(self, *values: object, **options: Any) -> None:
        """`print`, on the main process alone."""
        if self._is_main:
            builtins.print(*values, **{"flush": True, **options})
        elif self._outlives and "file" not in options:
            self._output.stand_by(self._comm.attempts.commits, values, options)

    # Checkpoints, and values between the processes.

    def save(self) -> None:
        """Saves now. It counts the current step or epoch as done, so call it last in the body."""
        self.require_open("save")
        checkpoints = self._checkpoints
        if checkpoints is None:
            raise SamestepError("run.save() needs a folder, as in samestep.Run('runs/name').")
        with self._aside():
            checkpoints.save()

    def load(self, model: nn.Module, *, best: bool = False, name: str | None = None) -> int:
        """`samestep.load` from this run's folder, once all that it has saved is on the disk."""
        self.require_open("load")
        checkpoints = self._checkpoints
        if checkpoints is None or (store := self.options.store) is None:
            raise SamestepError("run.load() needs a folder. For another, use samestep.load.")
        objects = self.engine.tracked.objects
        name = name or next((key for key, each in objects.items() if each is model), None)
        with self._aside():
            checkpoints.schedule.flush()
            return reading.load(store, model, best=best, name=name)

    @contextmanager
    def main_first(self) -> Iterator[None]:
        """The main process runs the block, and then the others do: for a download or a cache."""
        self.require_open("main_first")
        comm = self._comm
        comm.all_gather("main_first")
        if not self._is_main:
            comm.all_gather("the end of main_first")
        # A run that an earlier release began must draw its splits as it did then.
        with self.engine.draws.aside() if self._manual_seed.counts else NO_BLOCK:
            yield
        if self._is_main:
            comm.all_gather("the end of main_first")
        comm.all_gather("the return from main_first")

    def gather(self, value: Any) -> list[Any]:
        """Every process's `value`, in order of rank. It takes what a checkpoint can store."""
        self.require_open("gather")
        return values.gather(self._comm, value)

    def broadcast(self, value: Any) -> Any:
        """The main process's `value`."""
        self.require_open("broadcast")
        return self._comm.attempts.repeat(partial(values.broadcast, self._comm, value))

    def reduce(self, value: Any, op: str = "sum") -> Any:
        """The sum, mean, max or min of every process's number or tensor."""
        self.require_open("reduce")
        return values.reduce(self._comm, value, op)

    # The end.

    def __enter__(self) -> "Run":
        return self

    def __exit__(self, kind: type | None, error: BaseException | None, trace: object) -> None:
        if isinstance(error, SystemExit) and not error.code:
            error, self.position.failed = None, False
        self._end(error, "the run's `with` block had ended", at_exit=False)

    def _await_the_end(self) -> None:
        """A run ends once: after its `with` block, before the next `Run`, or when Python exits."""
        self._ended_because, self._pid = "", os.getpid()
        self._earlier_error = getattr(sys, "last_value", None)
        _open_runs.append(self)
        atexit.register(self._at_exit)
        if self._checkpoints:
            self.cleanup.enter_context(patches.EXIT.apply(partial(self._exit, sys.exit)))

    def _exit(self, plain: Callable[[Any], NoReturn], status: Any = None, /) -> NoReturn:
        # Inside a loop, a plain exit is the script's way to leave it, as a `break` is.
        self.position.exits_well = not status
        self.position.failed |= bool(status)
        plain(status)

    def _uncaught(self) -> BaseException | None:
        """In a notebook, that of a cell."""
        error = getattr(sys, "last_value", None)
        return None if error is self._earlier_error else error

    def _at_exit(self) -> None:
        try:
            self._end(self._uncaught(), "the run had ended", at_exit=True)
        except Exception as error:
            fail_in_an_exit_handler(error)

    def _end(self, error: BaseException | None, cause: str, at_exit: bool) -> None:
        """`error` is what ends the script, if it doesn't end well."""
        if self._ended_because or os.getpid() != self._pid:  # a forked child doesn't own the run
            return
        self._ended_because, self._earlier_error = cause, None
        _open_runs.remove(self)
        atexit.unregister(self._at_exit)
        engine, checkpoints = self.engine, self._checkpoints
        if error is not None:
            if checkpoints and isinstance(error, Exception):
                checkpoints.after_failure()
            self.cleanup.__exit__(type(error), error, error.__traceback__)
            return
        with self.cleanup:
            engine.loops.require_none_left_early()
            if engine.signals.has_stopped:
                return
            self._comm.poll(END)
            engine.settle()
            if checkpoints:
                checkpoints.finish()  # the last save
            if not at_exit:
                engine.make_optimizers_whole()
            if self._outlives:
                # So that none has left while another may yet call the roll. It is no attempt, since
                # some may be past it, and running the script's last lines with their old ranks.
                self._comm.all_gather(END)
            placement.mark("finished")  # no host that joins now may interrupt what follows
        if not at_exit:
            engine.signals.obey()
