"""Runs the script in a scratch folder, and finds the first difference between two such trials."""

import json
import os
import subprocess
import sys
import tempfile
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from itertools import product
from pathlib import Path
from typing import Any, NamedTuple

from samestep.trace.rows import Comparison, Row


class Orders(NamedTuple):
    """What a trial's `Run` is to do. Calls to step and backward count on from run to run."""

    default_lanes: int
    # The script ends after so many calls. Without it, once it has come far enough.
    calls: int | None
    # Each pass over a loader ends after so many batches.
    batches: int | None
    folder: str = ""
    lanes: int | None = None
    stop_at: int | None = None
    # Record whole gradients at the first weights, and not the bits of training.
    for_objective: bool = False


@dataclass
class Trial:
    folder: Path
    rows: list[dict[str, Any]] = field(default_factory=list)
    status: int = 0
    output: str = ""

    def of_kind(self, kind: str) -> list[dict[str, Any]]:
        return [row for row in self.rows if row["kind"] == kind]

    @property
    def calls(self) -> int:
        return max((row["call"] + 1 for row in self.of_kind("step")), default=0)

    @property
    def notices(self) -> dict[str, str]:
        return {row["topic"]: row["text"] for row in self.of_kind("notice")}


@dataclass(frozen=True)
class CheckedScript:
    arguments: Sequence[str]
    orders: Orders
    scratch: Path

    def run(self, name: str, processes: int = 1, hash_seed: int = 1, **changes: Any) -> Trial:
        """A second trial of the same name resumes the first, and adds to its records."""
        trial = Trial(self.scratch / name)
        trial.folder.mkdir(exist_ok=True)
        orders = self.orders._replace(folder=str(trial.folder), **changes)
        variables = {"SAMESTEP_CHECK": json.dumps(orders), "PYTHONHASHSEED": str(hash_seed)}
        trial.status, trial.output = _execute(self.arguments, processes, variables)
        for path in sorted(trial.folder.glob("*.jsonl")):
            trial.rows += map(json.loads, path.read_text().splitlines())
        return trial


@contextmanager
def scratch_folder() -> Iterator[Path]:
    """The models that trials have saved elsewhere go with it, unless they were written since."""
    with tempfile.TemporaryDirectory(prefix="samestep-check-") as name:
        try:
            yield Path(name)
        finally:
            records = (each.read_text().splitlines() for each in Path(name).glob("*/*.jsonl"))
            for line in (line for lines in records for line in lines):
                with suppress(OSError, ValueError):
                    row = json.loads(line)
                    if row["kind"] == "saved" and os.stat(row["path"]).st_mtime_ns == row["at"]:
                        os.remove(row["path"])


def _execute(
    arguments: Sequence[str], processes: int, variables: dict[str, str]
) -> tuple[int, str]:
    launcher = ["-m", "samestep", "run", "-n", str(processes)] if processes > 1 else []
    done = subprocess.run(
        [sys.executable, *launcher, *arguments],
        env={**os.environ, **variables},
        stdin=subprocess.DEVNULL,
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
        errors="replace",
    )
    return done.returncode, done.stdout


class Fact(NamedTuple):
    """The first two fields sort facts in the order in which they come about."""

    call: int
    stage: int
    kind: str
    what: str
    place: str = ""


class TrialParting(NamedTuple):
    call: int
    step: int
    kind: str
    what: str


def _facts(trial: Trial) -> Iterator[tuple[Fact, Any]]:
    for row in trial.rows:
        call = row.get("call", 0)
        if row["kind"] == "state":
            for name, value in row["weights"].items():
                yield Fact(call, 0, "weight", f"the value of {name}"), value
        elif row["kind"] == "evaluation":
            for name, value in row["scores"].items():
                yield Fact(call, 1, "score", f"an evaluation's {name}", row["place"]), value
        elif row["kind"] == "step":
            for name, value in row["settings"].items():
                yield Fact(call, 2, "setting", f"the optimizer's {name}"), repr(value)
            yield Fact(call, 3, "step", "this step"), Row(*row["row"])


def first_difference(reference: Trial, other: Trial) -> TrialParting | None:
    """A value that only one has differs too; but a resumed script may evaluate above its loop."""
    found: list[dict[Fact, set[Any]]] = [{}, {}]
    for values, trial in zip(found, (reference, other), strict=True):
        for fact, value in _facts(trial):
            values.setdefault(fact, set()).add(value)
    rows = [row for trial in (other, reference) for row in trial.rows if "step" in row]
    steps = {row["call"]: row["step"] for row in rows}
    for fact in sorted({**found[0], **found[1]}, key=lambda fact: fact[:2]):
        if found[0].get(fact) != found[1].get(fact):
            call, step = fact.call, steps[fact.call]
            if fact.kind == "step" and fact in found[0] and fact in found[1]:
                pairs = product(found[0][fact], found[1][fact])
                for parting in filter(None, (Comparison().add(*each) for each in pairs)):
                    kind = "weight" if parting.cause == "weights" else parting.cause
                    return TrialParting(
                        call, parting.step, kind, parting.what.replace(" differs", "")
                    )
            elif fact in found[0] and fact in found[1]:
                # The weights at the start of a step are the outcome of the one before.
                return TrialParting(call, step + (fact.stage > 1), fact.kind, fact.what)
            elif fact.kind != "score":
                return TrialParting(
                    call, step + 1, "missing", f"{fact.what}, which only one run has"
                )
    return None
