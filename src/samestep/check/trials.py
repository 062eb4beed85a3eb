"""Runs the script in a scratch folder, and reads what it recorded."""

import json
import os
import subprocess
import sys
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any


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
