"""`samestep run`."""

import argparse
from pathlib import Path
from typing import Any

from samestep.cli import processes
from samestep.errors import SamestepError


def add_to(commands: Any) -> None:
    summary = "run a script on several processes"
    parser = commands.add_parser("run", help=summary, description=summary, allow_abbrev=False)
    processes.add_flags(parser)
    parser.add_argument("-m", "--module", action="store_true", help="SCRIPT is a module's name")
    parser.add_argument("script", metavar="SCRIPT")
    passed_on = parser.add_argument("rest", nargs=argparse.REMAINDER, metavar="ARGS")
    passed_on.required = False
    parser.set_defaults(command=command)


def command(options: argparse.Namespace) -> int:
    if not options.module and not Path(options.script).exists():
        raise SamestepError(
            f"There is no script {options.script!r}. The form is `samestep run -n N train.py ARGS`."
        )
    return processes.launch(options, ["-m"] * options.module + [options.script, *options.rest])
