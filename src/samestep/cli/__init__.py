"""The `samestep` command. Nothing here imports torch before a command needs it."""

import argparse
import sys
from collections.abc import Sequence

from samestep import statuses
from samestep.cli import check, doctor, export, inspect, run, train
from samestep.errors import SamestepError, report


def main(arguments: Sequence[str] | None = None) -> int:
    parser = argparse.ArgumentParser(
        prog="samestep",
        description="Data-parallel PyTorch training with the same bits on any number of processes.",
    )
    # torch.distributed.launch puts this before all other arguments, and sets LOCAL_RANK too.
    parser.add_argument("--local-rank", "--local_rank", help=argparse.SUPPRESS)
    commands = parser.add_subparsers(required=True, metavar="COMMAND")
    for command in (run, check, train, inspect, export, doctor):
        command.add_to(commands)
    parser.set_defaults(arguments=list(sys.argv[1:] if arguments is None else arguments))
    options = parser.parse_args(arguments)
    try:
        status: int = options.command(options)
    except SamestepError as error:
        report(error)
        return statuses.FAILED
    except KeyboardInterrupt:
        return statuses.INTERRUPTED
    return status
