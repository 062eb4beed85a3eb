"""`samestep report`."""

import argparse
from pathlib import Path
from typing import Any


def add_to(commands: Any) -> None:
    summary = "write one HTML page about finished or running runs"
    parser = commands.add_parser("report", help=summary, description=summary)
    add = parser.add_argument
    add("dirs", type=Path, nargs="+", metavar="DIR", help="a run's folder; several are overlaid")
    add(
        "-o",
        "--out",
        type=Path,
        metavar="FILE",
        help="(default: DIR/report.html, and ./report.html for several)",
    )
    parser.set_defaults(command=command)


def command(options: argparse.Namespace) -> int:
    from samestep.report import page

    home = options.dirs[0] if len(options.dirs) == 1 else Path()
    target = options.out or home / "report.html"
    page.write(options.dirs, target)
    print(f"wrote {target}")
    return 0
