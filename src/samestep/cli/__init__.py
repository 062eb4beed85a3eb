"""The `samestep` command. Nothing here imports torch before a command needs it."""

import argparse
import sys
from collections.abc import Sequence
from typing import Any

import samestep
from samestep.base import errors, statuses
from samestep.cli import commands
from samestep.cli.parser import Parser
from samestep.launching.flags import add_launcher_flags

_STATUSES = (
    f"exit status: 0 done; {statuses.FAILED} failed; {statuses.BAD_USAGE} a wrong flag or config "
    f"file; {statuses.STOPPED} saved and stopped on a signal; 128+N ended by signal N"
)


class _Version(argparse.Action):
    """argparse's own action would look the version up for every command, which takes time."""

    def __call__(self, parser: argparse.ArgumentParser, *_: Any, **__: Any) -> None:
        print(f"samestep {samestep.__version__}")
        parser.exit()


def build_parser() -> Parser:
    parser = Parser(
        prog="samestep",
        description="Data-parallel PyTorch training with the same bits on any number of processes.",
        epilog=_STATUSES,
    )
    parser.add_argument("--version", action=_Version, nargs=0, help="show the version and exit")
    add_launcher_flags(parser)
    commands.add_to(parser.add_subparsers(metavar="COMMAND"))
    return parser


def main(arguments: Sequence[str] | None = None) -> int:
    parser = build_parser()
    parser.set_defaults(arguments=list(sys.argv[1:] if arguments is None else arguments))
    options = parser.parse_args(arguments)
    if "command" not in options:  # argparse would say this ahead of a mistyped flag
        parser.error("the following arguments are required: COMMAND")
    try:
        samestep._require_posix()
        status: int = options.command(options)
    except errors.SamestepError as error:
        errors.report(error)
        return statuses.FAILED
    except KeyboardInterrupt:
        return statuses.INTERRUPTED
    return status
