"""`samestep run`."""

import argparse
import difflib
import glob
import os
import re
from pathlib import Path
from typing import Any

from samestep.cli import processes
from samestep.errors import SamestepError

_ORDER = "Give the options first, then the script and its arguments."


def add_to(commands: Any) -> None:
    summary = "run a script on several processes"
    parser = commands.add_parser("run", help=summary, description=summary)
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
    if not words:
        raise SamestepError(f"The script is missing. {_ORDER}")
    if not (options.module or os.path.exists(words[0])):
        raise SamestepError(f"There is no script {words[0]!r}. {_advice(Path(words[0]))}")
    return ["-m"] * options.module + words


def _advice(script: Path) -> str:
    if re.fullmatch(r"python[\d.]*|torchrun", script.name):
        return f"Leave {script.name} out, since samestep starts Python itself."
    neighbours = map(Path, glob.glob(os.path.join(glob.escape(str(script.parent)), "*.py")))
    by_stem = {each.stem: str(each) for each in neighbours}
    close = difflib.get_close_matches(script.stem, by_stem, n=1)
    return f"Did you mean {by_stem[close[0]]}?" if close else _ORDER


def command(options: argparse.Namespace) -> int:
    return processes.launch(options, python_arguments(options))
