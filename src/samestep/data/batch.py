"""Global batches, of which this process holds its own lanes' parts, and their sources."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Generator
from typing import Any, NamedTuple, NoReturn

import numpy as np
import torch

from samestep import seeds
from samestep.errors import SamestepError
from samestep.nests import map_leaves
from samestep.partition import share


class LaneAssignment(NamedTuple):
    """The run's lanes, those of this process, and where their parts go."""

    lanes: int
    hosted: range
    device: torch.device

    def filled(self, size: int) -> range:
        """The hosted lanes that get samples from a batch of `size`."""
        return range(self.hosted.start, min(self.hosted.stop, size))

    def place(self, part: Any) -> Any:
        if self.device.type == "cpu":
            return part
        return map_leaves(self._copy, part)

    def _copy(self, tensor: torch.Tensor) -> torch.Tensor:
        # Only a copy from pinned memory lets the host run ahead.
        pinned = tensor.pin_memory() if tensor.is_cpu and not tensor.is_sparse else tensor
        return pinned.to(self.device, non_blocking=True)


class Batch:
    """What loaders and `run.split` yield. Give it to `run.step` or `run.backward`.

    `size` counts the samples in all lanes, and `index` is the batch's place in its pass.
    """

    def __init__(
        self,
        size: int,
        index: int,
        pass_name: str,
        assignment: LaneAssignment,
        read_parts: Callable[[], list[Any]],
        read_whole: Callable[[], Any],
        on_trained: Callable[[], None] | None = None,
        samples: Any = None,
    ) -> None:
        self.size = size
        self.index = index
        self._pass_name = pass_name
        self._remark = ""
        self._assignment = assignment
        self._read_parts = read_parts
        self._read_whole = read_whole
        self._on_trained = on_trained
        self._samples = samples
        self._parts: list[Any] | None = None
        self._counted_in = -1

    def whole(self) -> Any:
        """All the samples, collated as one batch. One process may call this alone."""
        with seeds.preserved():
            return self._assignment.place(self._read_whole())

    def __repr__(self) -> str:
        return f"Batch(size={self.size}, index={self.index})"

    def _refuse(self, *_: object) -> NoReturn:
        raise SamestepError(
            "A Batch can't be unpacked or indexed, because each process holds only its lanes' "
            "parts. Unpack it inside the function that you give to run.step or run.evaluate:\n"
            "    def loss(batch):\n"
            "        inputs, targets = batch\n"
            "        ...\n"
            "    run.step(loss, batch, optimizer)\n"
            "To look at the samples, use batch.whole()."
        )

    __iter__ = __getitem__ = _refuse


def parts_of(batch: Batch) -> list[Any]:
    """The parts of the hosted lanes that aren't empty. The first call may reseed the generators."""
    if batch._parts is None:
        batch._parts = [batch._assignment.place(part) for part in batch._read_parts()]
    return batch._parts


def pass_of(batch: Batch) -> str:
    """The loader's pass that made the batch, or "" for a split one. Checkpoints store this."""
    return batch._pass_name


def remark_on(batch: Batch, remark: str) -> None:
    batch._remark = f" {remark}"


def describe(batch: Batch) -> str:
    """The processes compare this text in each call."""
    if not batch._pass_name:
        return f"a split batch ({batch.size} samples)"
    return f"batch {batch.index}{batch._remark} of {batch._pass_name} ({batch.size} samples)"


def samples_of(batch: Batch, rows: range) -> list[int]:
    """The dataset's indices of `rows`, or the rows themselves where there is no dataset."""
    return list(rows) if batch._samples is None else batch._samples[rows].tolist()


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


def split(whole: Any, assignment: LaneAssignment) -> Batch:
    sizes: list[int] = []
    map_leaves(lambda leaf: sizes.append(len(leaf)), whole, _has_rows)
    if len(set(sizes)) != 1 or not sizes[0]:
        found = f"their first dimensions are {sizes}" if sizes else "it found none"
        raise SamestepError(
            f"run.split needs tensors with one row for each sample, and at least one row; {found}. "
            "Keep values that aren't per sample out of the batch."
        )

    def part(lane: int) -> Any:
        rows = share(sizes[0], assignment.lanes, lane)

        def cut(leaf: Any) -> Any:
            # A copy, or an in-place edit in `fn` would reach only this process's batch.
            piece = leaf[rows.start : rows.stop]
            if isinstance(piece, torch.Tensor):
                return piece.clone()
            return piece.copy() if isinstance(piece, np.ndarray) else piece

        return map_leaves(cut, whole, _has_rows)

    parts = [part(lane) for lane in assignment.filled(sizes[0])]
    return Batch(sizes[0], 0, "", assignment, lambda: parts, lambda: whole)


class Source(ABC):
    """Makes the batches of any pass, from any place in it."""

    # What fixes the order of the samples. A resume refuses a change to these.
    settings: dict[str, Any]
    # Batches in a pass, if that is known.
    length: int | None

    @abstractmethod
    def batches(
        self, key: int, number: int, start: int
    ) -> Generator[tuple[int, Callable[[], list[Any]], Callable[[], Any], Any], None, None]:
        """For each batch: its size, what reads its parts and its whole, and its sample indices."""
