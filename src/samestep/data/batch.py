"""Global batches, of which this process holds its own lanes' parts, and their sources."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Generator, Iterable, Sequence
from typing import Any, NamedTuple, NoReturn

import numpy as np
import torch

from samestep.base import compat, seeds
from samestep.base.digests import checksum, row_sums
from samestep.base.errors import NeedsRestart, SamestepError
from samestep.base.nests import leaves, map_leaves
from samestep.base.partition import share
from samestep.comm.membership import Membership
from samestep.data.memory import Memory


def _on_device(part: Any, device: torch.device) -> Any:
    def copied(tensor: torch.Tensor) -> torch.Tensor:
        # Only a copy from pinned memory lets the host run ahead.
        pinned = tensor.pin_memory() if tensor.is_cpu and not tensor.is_sparse else tensor
        return pinned.to(device, non_blocking=True)

    return part if device.type == "cpu" else map_leaves(copied, part)


class Parts(NamedTuple):
    """The parts of the hosted lanes that aren't empty."""

    parts: list[Any]
    # Checksums of what every process must have read alike, by what the message calls it.
    content: dict[str, int]
    # Why another reading would give other samples.
    fault: str = ""


class Made(NamedTuple):
    """A batch as its source gives it."""

    size: int
    # For the lanes that are hosted then. It is called again if those change.
    read_parts: Callable[[], Parts]
    read_whole: Callable[[], Any]
    # The dataset's indices, if there are such.
    samples: Any = None
    # The sizes of the parts that aren't empty, unless they are as `share` makes them.
    sizes: list[int] | None = None
    # Whether the samples of all parts have one shape, as after a default collation.
    is_stacked: bool = False


class Uses(NamedTuple):
    """What a batch tells its pass: that it was trained on, or read whole."""

    trained: Callable[[], None] | None = None
    whole: Callable[[], None] | None = None


class Batch:
    """What loaders and `run.split` yield. Give it to `run.step` or `run.backward`.

    `size` counts the samples in all lanes, and `index` is the batch's place in its pass.
    """

    def __init__(
        self,
        made: Made,
        index: int,
        pass_name: str,
        membership: Membership,
        uses: Uses,
    ) -> None:
        self.size = made.size
        self._index = index
        self._made, self._pass_name, self._membership = made, pass_name, membership
        self._on_trained, self._on_whole = uses
        self._parts: list[Any] | None = None
        self._content: dict[str, int] = {}
        self._fault = ""
        self._sums: torch.Tensor | None = None
        # The generation of the membership for which the parts were read, and their `_marks`.
        self._counted_in, self._generation, self._marks = -1, -1, list[Any]()
        self._is_edited = False

    @property
    def index(self) -> int:
        return self._index

    def whole(self) -> Any:
        """All the samples, collated as one batch. One process may call this alone."""
        if self._on_whole:
            self._on_whole()
        with seeds.preserved():
            return _on_device(self._made.read_whole(), self._membership.device)

    def __repr__(self) -> str:
        return f"Batch(size={self.size}, index={self._index})"

    def _refuse(self, *_: object) -> NoReturn:
        raise SamestepError(
            "A Batch can't be unpacked or indexed, because each process holds only its lanes' "
            "parts. Unpack it inside the function that you give to run.step or run.evaluate:\n"
            "    def loss(batch):\n"
            "        inputs, targets = batch\n"
            "        ...\n"
            "    run.step(loss, batch, optimizer)\n"
            "Or keep the loop's body, under `for inputs, targets in run.parts(batch):`. "
            f"{_WHOLE}"
        )

    __iter__ = __getitem__ = _refuse

    @classmethod
    def __torch_function__(cls, *_: object, **__: object) -> NoReturn:
        raise SamestepError(
            f"A Batch isn't a tensor. Give it to run.parts, run.step or run.evaluate. {_WHOLE}"
        )

    def __getattr__(self, name: str) -> NoReturn:
        if name.startswith("_") or not hasattr(torch.Tensor, name):
            raise AttributeError(f"'Batch' object has no attribute {name!r}")
        raise _NoTensor(f"A Batch isn't a tensor, and has no {name!r}. {_WHOLE}")


class _NoTensor(SamestepError, AttributeError):
    pass


_WHOLE = (
    "For the samples themselves use batch.whole(), as in "
    "update_bn((batch.whole() for batch in loader), model)."
)


def parts_of(batch: Batch) -> list[Any]:
    """The parts of the hosted lanes that aren't empty. The first call may reseed the generators."""
    membership = batch._membership
    if batch._parts is None or batch._generation != membership.generation:
        if batch._is_edited:
            raise NeedsRestart(
                "An earlier call has edited this batch's parts in place, and the lanes have been "
                "dealt out anew since. Let fn edit a copy."
            )
        parts, batch._content, batch._fault = batch._made.read_parts()
        batch._parts = [_on_device(part, membership.device) for part in parts]
        batch._generation = membership.generation
        batch._marks = _marks_of(batch._parts) if membership.is_mirrored else []
    return batch._parts


def _marks_of(parts: Any) -> list[Any]:
    return [(id(e), e.is_inference() or compat.version(e)) for e in leaves(parts)]


def note_use(batch: Batch) -> None:
    """A call has been committed. Parts that it has edited can't be read again."""
    batch._is_edited |= batch._marks != _marks_of(batch._parts)


def require_repeatable(batch: Batch) -> None:
    """After `parts_of`."""
    if batch._fault:
        raise SamestepError(batch._fault)


def rows_of(batch: Batch, lane: int) -> range:
    if (sizes := batch._made.sizes) is None:
        return share(batch.size, batch._membership.lanes, lane)
    return range(start := sum(sizes[:lane]), start + sizes[lane])


def is_stacked(batch: Batch) -> bool:
    return batch._made.is_stacked


def filled_in(batch: Batch) -> int:
    """How many lanes have samples. They are the first ones."""
    return len(batch._made.sizes or ()) or min(batch.size, batch._membership.lanes)


def content_of(batch: Batch) -> dict[str, int]:
    """After `parts_of`. The processes compare this."""
    where = f", in {describe(batch)}," * bool(batch._pass_name)
    return {what + where: value for what, value in batch._content.items()}


def sums_on_device(batch: Batch) -> torch.Tensor | None:
    """Checksums of what a split batch holds on a GPU, where the processes compare them."""
    return batch._sums


def pass_of(batch: Batch) -> str:
    """The loader's pass that made the batch, or "" for a split one. Checkpoints store this."""
    return batch._pass_name


def index_of(batch: Batch) -> int:
    return batch._index


def is_from_split(batch: Batch) -> bool:
    """Whether it was split from data that no loader of the run has just given."""
    return not (batch._pass_name or batch._on_trained)


def whole_of(batch: Batch) -> Any:
    """What was given to `run.split`."""
    return batch._made.read_whole()


def describe(batch: Batch) -> str:
    """The processes compare this text in each call."""
    if not batch._pass_name:
        return f"a split batch ({batch.size} samples)"
    return f"batch {batch._index} of {batch._pass_name} ({batch.size} samples)"


def samples_of(batch: Batch, rows: range) -> list[int]:
    """The dataset's indices of `rows`, or the rows themselves where there is no dataset."""
    samples = batch._made.samples
    return list(rows) if samples is None else samples[rows].tolist()


def is_counted(batch: Batch, iteration: int) -> bool:
    """Whether it has been trained on already, in this iteration of the script's loops."""
    return isinstance(batch, Batch) and batch._counted_in == iteration


def mark_trained(batch: Batch, iteration: int) -> bool:
    """Moves the batch's loader past it, and says whether it counts as a new step.

    A batch that is kept for a later iteration of a loop counts again there, as it does after a
    resume, when the script has made it anew.
    """
    if batch._on_trained:
        batch._on_trained()
        batch._on_trained = None
    new, batch._counted_in = batch._counted_in != iteration, iteration
    return new


def _has_rows(value: object) -> bool:
    if isinstance(value, torch.Tensor | np.ndarray):
        return value.ndim > 0
    if isinstance(value, list):
        return bool(value) and all(isinstance(item, str | bytes | int | float) for item in value)
    return isinstance(value, tuple) and bool(value) and all(isinstance(i, str) for i in value)


def rows_in(whole: Any, maker: str) -> int:
    sizes = list(map(len, leaves(whole, _has_rows)))
    if len(set(sizes)) != 1 or not sizes[0]:
        found = f"their first dimensions are {sizes}" if sizes else "it found none"
        raise SamestepError(
            f"{maker} tensors with one row for each sample, and at least one row; {found}. "
            "Keep values that aren't per sample out of the batch."
        )
    return sizes[0]


def cut(whole: Any, rows: range) -> Any:
    def copied(leaf: Any) -> Any:
        # Or an in-place edit in `fn` would reach only this process's batch.
        piece = leaf[rows.start : rows.stop]
        if isinstance(piece, torch.Tensor):
            return piece.clone()
        return piece.copy() if isinstance(piece, np.ndarray) else piece

    return map_leaves(copied, whole, _has_rows)


def cut_transformed(whole: Any, size: int, lanes: int, hosted: Iterable[int]) -> list[Any]:
    """The parts of what a loader's `transform` has returned."""
    if (rows := rows_in(whole, "A loader's transform must return")) != size:
        raise SamestepError(
            f"The loader's transform made {rows} rows of {size} samples. Keep one row for each, "
            "or use run.split(transform(batch.whole()))."
        )
    return [cut(whole, share(size, lanes, lane)) for lane in hosted]


def split(whole: Any, membership: Membership, on_trained: Callable[[], None] | None) -> Batch:
    size = rows_in(whole, "run.split needs")
    # The script may edit its own tensors after this.
    source = cut(whole, range(size)) if membership.is_mirrored else whole

    def parts_now() -> list[Any]:
        return [cut(source, share(size, membership.lanes, e)) for e in membership.filled(size)]

    first, content = {membership.generation: parts_now()}, dict[str, int]()

    def read() -> Parts:
        return Parts(first.pop(membership.generation, []) or parts_now(), content)

    made = Made(size, read, lambda: whole, is_stacked=True)
    batch = Batch(made, 0, "", membership, Uses(on_trained))
    if membership.is_shared:
        content["The content of the batch given to run.split"] = checksum(whole)
        there = [
            each for each in leaves(whole) if not each.is_cpu and each.dim() and not each.is_sparse
        ]
        if there:
            batch._sums = torch.cat([row_sums(each).to(membership.device) for each in there])
    return batch


class Keys(NamedTuple):
    """The seeds of a pass. In an evaluation the order is the loader's, and the draws are new."""

    order: int
    draws: int


class Source(ABC):
    """Makes the batches of any pass, from any place in it."""

    # What fixes the order of the samples. A resume refuses a change to these.
    settings: dict[str, Any]
    # Batches in a pass, if that is known.
    length: int | None
    memory: Memory | None = None
    # The script's objects on which the `fingerprint` depends.
    roots: Sequence[Any] = ()
    # Or else one that the first batch has left, on the process of lane 0.
    first_read: Any = None

    @abstractmethod
    def batches(self, keys: Keys, number: int, start: int) -> Generator[Made, None, None]:
        """Those of pass `number`, from batch `start` on."""

    def fingerprint(self) -> Any:
        """JSON data by which a later start knows the data again, if that takes no reading."""
        return None

    def matches(self, fingerprint: Any) -> bool | None:
        """It may read samples. None if it can't tell."""
        return bool(self.fingerprint() == fingerprint)
