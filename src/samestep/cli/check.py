"""`samestep check`."""

import argparse
from typing import Any

from samestep.cli import processes, run


def add_to(commands: Any) -> None:
    summary = "test that a script gives the same bits on several processes and after a resume"
    parser = commands.add_parser("check", help=summary, description=summary)
    add = parser.add_argument
    add("-n", type=processes.whole, default=3, help="processes, up to the lanes (default: 3)")
    add("--steps", type=processes.whole, default=8, help="how many to compare (default: 8)")
    add("--lanes", type=processes.whole, default=4, help="if the script sets none (default: 4)")
    run.add_script(parser)
    parser.set_defaults(command=command)


def command(options: argparse.Namespace) -> int:
    from samestep.check.verdict import check

    return check(run.python_arguments(options), options.n, options.steps, options.lanes)
