"""`samestep inspect`."""

import argparse
import json
from pathlib import Path
from typing import Any

from samestep import statuses


def add_to(commands: Any) -> None:
    summary = "list and verify a run's checkpoints"
    parser = commands.add_parser("inspect", help=summary, description=summary)
    parser.add_argument("dir", type=Path, metavar="DIR", help="a run's folder, or one checkpoint")
    parser.add_argument("--json", action="store_true", help="print a JSON list")
    parser.set_defaults(command=command)


def command(options: argparse.Namespace) -> int:
    from samestep.checkpoint.reading import inspect

    rows = inspect(options.dir)
    print(json.dumps(rows, indent=2) if options.json else "\n".join(_lines(rows)))
    return 0 if all(row["ok"] for row in rows) else statuses.FAILED


def _lines(rows: list[dict[str, Any]]) -> list[str]:
    lines, settings = [], {}
    for row in rows:
        if not row["ok"]:
            lines.append(f"{row['name']:<17} DAMAGED: {row['problem']}")
            continue
        settings = row["settings"]
        digests = "  ".join(f"{name} {value}" for name, value in row["digests"].items())
        lines.append(
            f"{row['name']:<17} ok  {row['epochs']} epochs  {row['bytes'] / 1e6:.1f} MB  "
            f"{row['saved_at']}  {digests}{'  (best)' * row['best']}"
        )
    return lines + [", ".join(f"{k} {v}" for k, v in settings.items())] * bool(settings)
