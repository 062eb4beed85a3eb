"""The lines of trace.jsonl, and what it means if two of them differ. This needs no torch.

A line is a JSON object: a `Row`, the run's `conditions`, or the mark of a `change`. It ends with
`crc`, the CRC-32 of all before that, so a cut or damaged line is passed over. The hashes find
accidents, and wouldn't stand an attack.
"""

import json
import zlib
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import IO, Any, NamedTuple

from samestep.base import limits
from samestep.base.errors import numbered

FILE = "trace.jsonl"
# A row is made of a call that was committed, unless it has one of these kinds. The next row takes
# the place of such a one. They are the step after a stop, a step with a NaN, and the last weights.
TRIAL, FAILED, END = "trial", "failed", "end"
_MOST_SLOTS = 64
_FIRST = "the first weights differ"


class Row(NamedTuple):
    """One call to `step` or `backward`. Both counts begin at 1, and the rest are hex digits."""

    call: int
    step: int
    # Of the weights that the call began with, and of the optimizers' hyper-parameters.
    weights: str
    settings: str
    # See `of_lanes`.
    data: str
    loss: str
    gradient: str
    kind: str = ""

    @property
    def seal(self) -> str:
        """By this a checkpoint knows its own row. Data that had no effect isn't in it."""
        return self.weights + self.loss[:8] + self.gradient

    def line(self) -> bytes:
        call, step, weights, settings, data, loss, gradient, kind = self
        text = (
            f'{{"call":{call},"step":{step},"weights":"{weights}","settings":"{settings}",'
            f'"data":"{data}","loss":"{loss}","gradient":"{gradient}"'
        )
        return _checked(text + f',"kind":"{kind}"' if kind else text)


def note(**fields: Any) -> bytes:
    """The line for anything but a call."""
    return _checked(json.dumps(fields, separators=(",", ":"))[:-1])


def _checked(opening: str) -> bytes:
    data = opening.encode()
    return b'%b,"crc":"%08x"}\n' % (data, zlib.crc32(data))


def parse(line: bytes) -> Row | dict[str, Any] | None:
    """None for a line that is cut short or damaged."""
    opening, _, rest = line.rpartition(b',"crc":"')
    if rest.rstrip() != b'%08x"}' % zlib.crc32(opening):
        return None
    try:
        fields = limits.parse_json(opening + b"}", FILE)
        return Row(**fields) if "call" in fields else dict(fields)
    except (ValueError, TypeError):  # a later release's
        return None


def entries(file: IO[bytes], name: Path) -> Iterator[Row | dict[str, Any]]:
    return filter(None, map(parse, limits.lines(file, name)))


def short(*values: Any) -> str:
    return f"{zlib.crc32(repr(values).encode()):08x}"


def of_lanes(values: Sequence[Any]) -> str:
    """A hash of all, the lanes' number, and a few digits for each. Many lanes share their slots."""
    size, digits = _slots(len(values))
    slots = (short(values[at : at + size])[:digits] for at in range(0, len(values), size))
    return f"{short(values)} {len(values)} {''.join(slots)}"


def _slots(lanes: int) -> tuple[int, int]:
    """The lanes in a slot, and its digits."""
    return -(-lanes // _MOST_SLOTS) or 1, 4 if 2 * lanes <= _MOST_SLOTS else 2


def _lanes_that_differ(first: str, second: str) -> str:
    (_, count, ours), (_, other_count, theirs) = first.split(" "), second.split(" ")
    size, digits = _slots(int(count))
    differing = [
        lane
        for lane in range(int(count))
        if ours[(at := lane // size * digits) : at + digits] != theirs[at : at + digits]
    ]
    if count != other_count or len(differing) == int(count) > 1:
        return "all lanes"
    if len(differing) > 8:
        return f"{len(differing)} lanes, from lane {differing[0]} on"
    return "one of " * (size > 1) + numbered("lane", differing) if differing else "some lane"


class Parting(NamedTuple):
    """Where two runs first differ, and in what."""

    step: int
    # "weights", "settings", "update", "data", "loss" or "gradient".
    cause: str
    what: str
    hint: str

    def __str__(self) -> str:
        where = f"in step {self.step}" if self.step else "before the first step"
        return f"{where}: {self.what}"


class Comparison:
    """It takes two runs' rows for one call after another, until they part.

    Data only explains a difference: a path or a time in a sample is harmless.
    """

    def __init__(self) -> None:
        self._last: Row | None = None
        # The last step whose hyper-parameters differed.
        self._other_settings: int | None = None

    def add(self, first: Row, second: Row) -> Parting | None:
        last, self._last = self._last, first
        parting = _parting(first, second, last if last and last.call + 1 == first.call else None)
        # Of many weights only some are hashed, so an update may first show in a loss.
        step = self._other_settings
        if parting and parting.cause in ("update", "loss") and step and step + 1 >= first.step:
            return other_settings(step, "the update differs, on an equal gradient: ")
        if first.settings != second.settings and END not in (first.kind, second.kind):
            self._other_settings = first.step
        return parting


def other_settings(step: int, effect: str = "") -> Parting:
    hint = "Look at the optimizer's arguments, the schedule and the clipping."
    return Parting(step, "settings", f"{effect}a hyper-parameter differs", hint)


def _parting(first: Row, second: Row, before: Row | None) -> Parting | None:
    if first.weights != second.weights:
        if before is None:
            what = "the weights that it begins with differ" if first.call > 1 else _FIRST
            hint = "Look at the code that builds, loads or edits the model, and at the seed."
            return Parting(first.step * (first.call > 1), "weights", what, hint)
        hint = "Look at the optimizer, its state, and code that edits weights between steps."
        return Parting(before.step, "update", "the update differs, on an equal gradient", hint)
    if first.seal == second.seal or END in (first.kind, second.kind):
        return None
    if first.data != second.data:
        what = f"the data of {_lanes_that_differ(first.data, second.data)} differs"
        hint = "Look at the dataset, its order and its augmentation, and for an unseeded generator."
        return Parting(first.step, "data", what, hint)
    if first.loss != second.loss:
        what = f"the loss of {_lanes_that_differ(first.loss, second.loss)} differs, on equal data"
        hint = "Look at the model's code, the loss and what they read, and at the kernels."
        return Parting(first.step, "loss", what, hint)
    hint = "Look at hooks, backward functions and the kernels, or for faulty hardware."
    return Parting(first.step, "gradient", "the gradient differs, on equal data and losses", hint)


def changed(old: dict[str, Any], new: dict[str, Any]) -> list[str]:
    """The names of those conditions that both have, and differ in."""
    return [name for name in old if old[name] != new.get(name, old[name])]
