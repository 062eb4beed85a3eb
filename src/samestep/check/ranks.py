"""`samestep check --ranks`: runs a script on two counts, and compares every rank's calls."""

import subprocess
import sys
import tempfile
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

from samestep.base import limits, statuses
from samestep.base.errors import SamestepError, numbered

_SHOWN_LINES = 100
_OWN_FILES = (
    "If the second run finds the first one's files, write {run} in the script's arguments: it "
    "stands for 1 and then 2, as in --out check-{run}."
)


class CallRow(NamedTuple):
    """One call of one rank. The first two fields are the same for all members of its group."""

    channel: int
    number: int
    began: float
    name: str
    site: str
    is_pickle: bool
    checksum: str


class RankParting(NamedTuple):
    """Where a rank's calls first differ. One of the rows may be missing."""

    rank: int
    ordinal: int
    first: CallRow | None
    second: CallRow | None

    @property
    def row(self) -> CallRow:
        row = self.first or self.second
        assert row
        return row


Trace = list[list[CallRow]]


def check_ranks(arguments: Sequence[str], ranks: int, at_once: int) -> int:
    counts = 1, max(2, min(at_once, ranks))
    first, second = (_trace(arguments, ranks, n, run) for run, n in enumerate(counts, 1))
    if not any(first) and not any(second):
        raise SamestepError(
            "The script made no call to torch.distributed, so there is nothing to compare. Give it "
            "the flags that it gets under torchrun; or if it starts another script, check that."
        )
    return compare(first, second, [f"with -n {each}" for each in counts], f" {_OWN_FILES}")


def compare(first: Trace, second: Trace, labels: Sequence[str], advice: str = "") -> int:
    """Prints the findings, and returns the exit status."""
    if len(first) != len(second):
        print(f"FAILED: there are {len(first)} ranks {labels[0]}, and {len(second)} {labels[1]}.")
        return statuses.FAILED
    partings = list(_partings(first, second, of_pickles=False))
    if pickles := list(_partings(first, second, of_pickles=True)):
        rank, ordinal, *_ = earliest = min(pickles, key=_order)
        print(
            f"rank {rank} sent another Python object in collective {ordinal}, at "
            f"{earliest.row.site}. That is harmless for a time or a name, and not for a result."
        )
    if partings:
        print(_explained(min(partings, key=_order), partings, labels) + advice)
        return statuses.FAILED
    print("ok: the same bits in every collective of tensors.")
    return 0


def _order(parting: RankParting) -> tuple[bool, float]:
    """A cause comes before its effects, and the first run shows the order."""
    return not parting.first, parting.row.began


def _trace(arguments: Sequence[str], ranks: int, count: int, run: int) -> Trace:
    arguments = [each.replace("{run}", str(run)) for each in arguments]
    print(f"running {ranks} ranks, {count} at a time", flush=True)
    with tempfile.TemporaryDirectory(prefix="samestep-check-") as folder:
        flags = ["--ranks", str(ranks), "-n", str(count), "--trace", folder]
        done = subprocess.run(
            [sys.executable, "-m", "samestep", "run", *flags, *arguments],
            stdin=subprocess.DEVNULL,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            text=True,
            errors="replace",
        )
        if done.returncode:
            tail = "\n".join(done.stdout.splitlines()[-_SHOWN_LINES:])
            hint = f"\nThe first run had succeeded. {_OWN_FILES}" * (run > 1)
            raise SamestepError(f"The script failed with status {done.returncode}:\n{tail}{hint}")
        return read(Path(folder), ranks)


def has_trace(folder: Path) -> bool:
    return any(folder.glob("rank-*.jsonl"))


def read(folder: Path, ranks: int = 0) -> Trace:
    """A rank that has made no call has no file."""
    numbers = (each.stem.removeprefix("rank-") for each in folder.glob("rank-*.jsonl"))
    ranks = ranks or 1 + max((int(each) for each in numbers if each.isdecimal()), default=0)
    files = (folder / f"rank-{rank}.jsonl" for rank in range(ranks))
    found = (limits.json_rows(each) if each.exists() else () for each in files)
    return [sorted((CallRow(**row) for row in each), key=_began) for each in found]


def _began(row: CallRow) -> float:
    return row.began


def _partings(first: Trace, second: Trace, of_pickles: bool) -> Iterator[RankParting]:
    """Calls on different channels may overtake each other, so each is compared with its own."""
    for rank, runs in enumerate(zip(first, second, strict=True)):
        ours, theirs = ({row[:2]: row for row in rows} for rows in runs)
        for index, key in enumerate({**ours, **theirs}, 1):
            pair = ours.get(key), theirs.get(key)
            facts = {each and (each.name, each.checksum) for each in pair}
            if len(facts) > 1 and of_pickles == all(each and each.is_pickle for each in pair):
                yield RankParting(rank, index, *pair)
                break


def _explained(earliest: RankParting, partings: list[RankParting], labels: Sequence[str]) -> str:
    row, (_, index, first, second) = earliest.row, earliest
    ranks = sorted(each.rank for each in partings if each.row[:2] == row[:2])
    opening = f"FAILED: the runs part at collective {index}, {row.name}, at {row.site}."
    if first and second and first.name == second.name:
        return (
            f"{opening}\nThe input of {numbered('rank', ranks)} differs. Look there for what no "
            "seed governs: the time, a process id, os.urandom, an unseeded generator of its own, "
            "or the order of a folder's files."
        )
    made = (each.name if each else "no call" for each in (first, second))
    calls = ", and ".join(f"{name} {label}" for name, label in zip(made, labels, strict=True))
    return f"{opening}\nThere rank {earliest.rank} made {calls}. Look for a condition on the time."
