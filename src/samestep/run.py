"""`Run`, the front of the library. `session` builds the parts behind it."""

import builtins
import os
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, contextmanager
from pathlib import Path
from typing import Any, TypeVar

from torch import nn
from torch.optim import Optimizer

from samestep.base.errors import SamestepError
from samestep.base.stopwatch import named
from samestep.checkpoint import reading, stores
from samestep.comm import values
from samestep.config import Options
from samestep.data.batch import Batch, split
from samestep.ending import Ending
from samestep.engine import evaluation
from samestep.engine.carry import Carry
from samestep.engine.forward_backward import Request
from samestep.engine.result import Result
from samestep.engine.training import checked
from samestep.lanes import world
from samestep.lanes.lane import current, require_outside
from samestep.lanes.process_group import View
from samestep.lanes.scheduler import Yielding, finish
from samestep.logs import pictures, rows
from samestep.parallel.sharded import model as sharded
from samestep.parallel.sharded.shards import shards_of
from samestep.position.loader import Loader
from samestep.session import Session

Model = TypeVar("Model", bound=nn.Module)


class Run:
    """Joins the launcher's processes, or runs alone, and seeds torch, NumPy and `random`.

    Every process makes the same calls to `track`, `step`, `backward`, `parts`, `evaluate`, `save`,
    `main_first`, `gather`, `broadcast` and `reduce`. It cleans up at exit, after a `with` block,
    or when the process makes another `Run`.

    Args:
        dir: The folder for checkpoints and metrics.jsonl, or "s3://bucket/name". Without it nothing
            is written.
        seed: It fixes the weights' first values, the samples' order and each lane's random numbers.
        lanes: The parts of each batch, and the most processes that the run can use.
        threads: torch's threads in each process: 1 unless set, or "auto". It affects the bits.
        save_every: Steps between checkpoints, besides those at each epoch's end.
        keep: How many of the last checkpoints to keep, or "all".
        best: Also keep the best by a figure of `evaluate` or `log`, as in ("accuracy", "max").
        resume: A checkpoint to go on from, in place of the newest in `dir`.
        default_lanes: The lanes if neither the script, the launcher nor a checkpoint gives any.
        device: "auto", "cpu" or "cuda".
        transport: "auto", "alone", "shared" or "network", all with the same bits; or "backend".
        deterministic: On a GPU, use only kernels that repeat their bits.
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
            the script has been edited: "checkpoint" or "script".
        compress: "bf16" sums and sends gradients at half the size. It changes the bits, which are
            still the same on any number of processes.
    """

    def __init__(
        self,
        dir: str | os.PathLike[str] | None = None,
        *,
        seed: int = 0,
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
        deterministic: bool = True,
        progress: bool = True,
        log_every: int | None = 100,
        loss_name: str = "loss/mean",
        tensorboard: bool = False,
        hyperparameters: str = "checkpoint",
        compress: str | None = None,
    ) -> None:
        given = {name: value for name, value in locals().items() if name not in ("self", "dir")}
        given["store"] = store = None if dir is None else stores.place(dir).absolute()
        folder = stores.local_copy_of(store) if store and stores.is_remote(store) else store
        given["resume"] = None if resume is None else stores.place(resume).absolute()
        if transport == "auto":
            given["transport"] = os.environ.get("SAMESTEP_TRANSPORT") or transport
        options = Options(folder, **given)
        Ending.end_the_last()
        self._session = session = Session(options)
        self.world_size, self._is_main = session.comm.size, session.comm.rank == 0
        self.dir = folder
        self.device, self.devices = session.comm.device, session.devices
        self.lanes, self.threads = session.settings.lanes, session.settings.threads
        self.transport = session.comm.transport
        self._ending = Ending(session)

    @property
    def rank(self) -> int:
        """This process's number. Nothing that is trained may depend on it."""
        self._session.draws.note_branch()
        self._session.train_state.note_question("rank")
        return self._session.comm.rank

    @property
    def is_main(self) -> bool:
        return self.rank == 0

    @property
    def steps(self) -> int:
        """The batches trained on so far, across resumes."""
        self._session.train_state.note_question("steps")
        return self._session.train_state.steps

    @property
    def replaying(self) -> bool:
        """Whether a resumed script is on its way to the checkpoint, in code that has run before."""
        return self._session.train_state.catching_up

    @property
    def state(self) -> dict[str, Any]:
        """The loop's own values, saved with the run. Give them a first value with `setdefault`."""
        return self._session.state

    def _open(self, call: str) -> Session:
        require_outside(f"run.{call}")
        if self._ending.has_come:
            raise SamestepError(f"run.{call} was called after {self._ending.cause}.")
        return self._session

    def loader(self, dataset: Any, batch_size: int | None = None, **options: Any) -> Loader:
        """Global batches of `batch_size`. It takes DataLoader's arguments, such as `shuffle`.

        `transform` gets each whole collated batch before it is cut into lanes, as mixup needs.
        With `split="lanes"`, each lane reads its own shards of an IterableDataset.
        """
        return self._open("loader").loader(dataset, batch_size, options)

    def stream(self, tokens: Any, rows: int, block: int) -> Loader:
        """Cuts one sequence (a file of bytes, or integers) into `rows`, and walks along them.

        A part is `(inputs, targets)`, with `block` columns. Each lane keeps its rows. Where a row
        has ended, its targets are -100.
        """
        return self._open("stream").stream(tokens, rows, block)

    def carry(self, name: str = "carry") -> Carry:
        """State that each lane keeps from batch to batch, in `.value`. It is tracked as `name`."""
        return self._open("carry").carry(name)

    def split(self, batch: Any) -> Batch:
        """Cuts into lanes a batch that every process holds: any nest of tensors, by rows."""
        train_state = self._open("split").train_state
        if not (origins := train_state.iterators.origins()):
            train_state.request_split()
        return split(batch, self._session.assignment, origins)

    def lanes_as_ranks(self) -> AbstractContextManager[None]:
        """In this block torch.distributed's world is the lanes, as it is inside `fn`.

        Build in it the modules that read the world size, or make a group, in their constructor.
        """
        self._open("lanes_as_ranks")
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
        self._open("shard").shard(model, units, weights, sharded.shard)
        return model

    def gathered(self, module: nn.Module) -> AbstractContextManager[None]:
        """In this block a sharded module's weights are whole. Every process enters it.

        Edits are kept, and must be the same on every process.
        """
        self._open("gathered")
        if not isinstance(module, nn.Module):
            raise SamestepError(
                f"run.gathered takes the weights' module, not a {type(module).__name__}."
            )
        return sharded.gathered(shards_of(module))

    def track(self, **objects: Any) -> None:
        """Keeps these equal across processes, saves them, and restores them from a checkpoint."""
        self._open("track").track(objects)

    def _train(self, request: Request) -> Yielding[Result]:
        """All training comes through here, so `samestep check` sees it."""
        return self._open(request.what).train(request)

    def _scored(self, scores: dict[str, Any]) -> dict[str, Any]:
        """And all that is evaluated."""
        return scores

    def _for_a_framework(self, lanes: int | None) -> tuple[int, Path | None, int | None]:
        """The lanes that a batch is sized for; and under the check, a folder and a pass's end."""
        self._session.stock_loops.speaks = False
        return self.lanes, None, None

    @named("samestep.step")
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
        return finish(self._train(Request("step", fn, batch, *checked(optimizer, clip))))

    @named("samestep.backward")
    def backward(self, fn: Callable[[Any], Any], batch: Batch) -> Result:
        """Adds the whole batch's gradient to `.grad` of the tracked models."""
        return finish(self._train(Request("backward", fn, batch)))

    def parts(self, batch: Batch) -> Iterator[Any]:
        """Each hosted lane's part, for a loop body that calls `loss.backward()`.

        After the loop the whole batch's gradient has been added to `.grad`. Under
        `torch.no_grad()` the loop is one batch of an evaluation.
        """
        return self._open("parts").parts(batch, self._train)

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
        session = self._open("figures")
        return self._scored(session.figures()) if session.recorded.has_scores else session.figures()

    def evaluate(self, fn: evaluation.Score, loader: Iterable[Batch]) -> dict[str, Any]:
        """The metrics that `fn` returns, over the whole set, in eval mode and without gradients."""
        return self._scored(self._open("evaluate").evaluate(fn, loader))

    def epochs(self, count: int, *, name: str = "epochs") -> Iterator[int]:
        """Like `range(count)`, but it goes on from the checkpoint, and saves after each epoch."""
        return self._open("epochs").train_state.loop(count, name, is_epochs=True)

    def range(self, count: int, *, name: str = "steps") -> Iterator[int]:
        """Like `range(count)`, but it goes on from the checkpoint. Each iteration is one step."""
        return self._open("range").train_state.loop(count, name, is_epochs=False)

    def log(self, values: Mapping[str, Any], *, show: bool = True) -> None:
        """Adds a row to metrics.jsonl and, with `show`, prints it, on the main process alone."""
        if current.running and current.running.body:
            require_outside("run.log")
        if self._is_main:
            row = self._session.output.log(values)
            if show:
                self.print(rows.line(row))

    def log_image(self, name: str, image: Any) -> Path | None:
        """Logs [H, W], [C, H, W] or a batch of those as a grid: bytes, or floats from 0 to 1.

        The main process of a run with a folder gets the path of the PNG file.
        """
        if not self._is_main:
            return None
        return self._session.output.log_file(name, "image", pictures.png(image), ".png")

    def log_confusion(
        self, name: str, labels: Any, predictions: Any, classes: Sequence[object]
    ) -> None:
        """Logs a confusion matrix, from each sample's true and predicted index into `classes`."""
        if self._is_main:
            counts = pictures.confusion(labels, predictions, classes)
            self._session.output.log_file(name, "confusion", counts, ".json")

    def set_progress(self, *, total: int | None = None, unit: str | None = None) -> None:
        """Tells the bar the last step, and which metric of `fn` to count in place of samples."""
        self._session.output.set_progress(total, unit)

    def print(self, *values: object, **options: Any) -> None:
        """`print`, on the main process alone."""
        if self._is_main:
            builtins.print(*values, **{"flush": True, **options})

    def save(self) -> None:
        """Saves now. It counts the current step or epoch as done, so call it last in the body."""
        checkpoints = self._open("save").checkpoints
        if checkpoints is None:
            raise SamestepError("run.save() needs a folder, as in samestep.Run('runs/name').")
        checkpoints.save()

    def load(self, model: nn.Module, *, best: bool = False, name: str | None = None) -> int:
        """`samestep.load` from this run's folder, once all that it has saved is on the disk."""
        checkpoints = self._open("load").checkpoints
        if checkpoints is None or (store := self._session.options.store) is None:
            raise SamestepError("run.load() needs a folder. For another, use samestep.load.")
        checkpoints.flush()
        objects = self._session.tracked.objects
        name = name or next((key for key, each in objects.items() if each is model), None)
        return reading.load(store, model, best=best, name=name)

    @contextmanager
    def main_first(self) -> Iterator[None]:
        """The main process runs the block, and then the others do: for a download or a cache."""
        comm = self._open("main_first").comm
        comm.all_gather("main_first")
        if not self._is_main:
            comm.all_gather("the end of main_first")
        yield
        if self._is_main:
            comm.all_gather("the end of main_first")
        self._session.draws.follow_main()

    def gather(self, value: Any) -> list[Any]:
        """Every process's `value`, in order of rank. It takes what a checkpoint can store."""
        return values.gather(self._open("gather").comm, value)

    def broadcast(self, value: Any) -> Any:
        """The main process's `value`."""
        return values.broadcast(self._open("broadcast").comm, value)

    def reduce(self, value: Any, op: str = "sum") -> Any:
        """The sum, mean, max or min of every process's number or tensor."""
        return values.reduce(self._open("reduce").comm, value, op)

    def __enter__(self) -> "Run":
        return self

    def __exit__(self, kind: type | None, error: BaseException | None, trace: object) -> None:
        self._ending.after_block(error)
