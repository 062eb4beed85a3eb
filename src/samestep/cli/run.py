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
    add_script(parser)
    parser.set_defaults(command=command)


def add_script(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("-m", "--module", action="store_true", help="SCRIPT is a module's name")
    # One argument for both, or argparse would swallow a `--` that follows the script.
    parser.add_argument("script", nargs=argparse.REMAINDER, metavar="SCRIPT [ARGS]")
    parser.usage = "%(prog)s [OPTIONS] SCRIPT [ARGS]"


def python_arguments(options: argparse.Namespace) -> list[str]:
    words: list[str] = options.script[options.script[:1] == ["--"] :]
    if not words or not (options.module or Path(words[0]).exists()):
        problem = f"There is no script {words[0]!r}" if words else "The script is missing"
        raise SamestepError(
            f"{problem}. Give the options first, then the script and its arguments."
        )
    return ["-m"] * options.module + words


def command(options: argparse.Namespace) -> int:
    return processes.launch(options, python_arguments(options))
