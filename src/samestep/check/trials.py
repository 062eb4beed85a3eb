"""Runs the script in a scratch folder, and finds the first difference between two such trials."""

import json
import os
import subprocess
import sys
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple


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
        return len({row["call"] for row in self.of_kind("lane")})


@dataclass(frozen=True)
class Script:
    arguments: Sequence[str]
    calls: int
    default_lanes: int
    scratch: Path

    def run(self, name: str, processes: int = 1, hash_seed: int = 1, **orders: Any) -> Trial:
        """A second trial of the same name resumes the first, and adds to its records."""
        trial = Trial(self.scratch / name)
        trial.folder.mkdir(exist_ok=True)
        orders = {
            "folder": str(trial.folder / "run"),
            "trace": str(trial.folder),
            "calls": self.calls,
            "default_lanes": self.default_lanes,
            "lanes": None,
            "stop_at": None,
            "keep_gradient": False,
            **orders,
        }
        variables = {"SAMESTEP_CHECK": json.dumps(orders), "PYTHONHASHSEED": str(hash_seed)}
        trial.status, trial.output = _execute(self.arguments, processes, variables)
        for path in sorted(trial.folder.glob("*.jsonl")):
            trial.rows += map(json.loads, path.read_text().splitlines())
        return trial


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


class Difference(NamedTuple):
    step: int
    kind: str
    what: str


def _facts(trial: Trial) -> Iterator[tuple[tuple[int, int, int], str, str, Any]]:
    """Each recorded value, with a key that sorts them in the order in which they come about."""
    for row in trial.rows:
        call, lane = row.get("call", 0), row.get("lane", 0)
        if row["kind"] == "call":
            for name, value in row["weights"].items():
                yield (call, 0, 0), "weight", f"the weight {name}", value
            for name, value in row["settings"].items():
                yield (call, 1, 0), "setting", f"the optimizer's {name}", value
        elif row["kind"] == "part":
            yield (call, 2, lane), "batch", f"lane {lane}'s batch", row["digest"]
        elif row["kind"] == "lane":
            yield (call, 3, lane), "loss", f"lane {lane}'s loss", (row["loss"], row["count"])
            for name, value in row["gradients"].items():
                yield (call, 4, lane), "gradient", f"lane {lane}'s gradient of {name}", value


def first_difference(reference: Trial, other: Trial) -> Difference | None:
    """A value that one trial has and the other lacks differs too."""
    found: list[dict[tuple[Any, str, str], set[Any]]] = [{}, {}]
    for values, trial in zip(found, (reference, other), strict=True):
        for order, kind, what, value in _facts(trial):
            values.setdefault((order, kind, what), set()).add(value)
    steps = {
        row["call"]: row["step"] for trial in (other, reference) for row in trial.of_kind("call")
    }
    for key in sorted({**found[0], **found[1]}, key=lambda key: key[0]):
        if found[0].get(key) != found[1].get(key):
            (call, _, _), kind, what = key
            if key not in found[0] or key not in found[1]:
                return Difference(steps[call] + 1, "missing", f"{what}, which only one run has")
            # The weights at the start of a step are the outcome of the one before.
            return Difference(steps[call] + (kind != "weight"), kind, what)
    return None
