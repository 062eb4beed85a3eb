"""`samestep doctor`."""

import argparse
from typing import Any

from samestep.cli import processes


def add_to(commands: Any) -> None:
    summary = "show the launcher, hosts, devices and transport, and measure the links"
    parser = commands.add_parser("doctor", help=summary, description=summary)
    parser.usage = "%(prog)s [OPTIONS]"
    processes.add_flags(parser, default=2)
    parser.add_argument("--transport", choices=["auto", "shared", "network"], default="auto")
    parser.add_argument("--device", choices=["auto", "cpu", "cuda"], default="auto")
    parser.set_defaults(command=command)


def command(options: argparse.Namespace) -> int:
    if processes.must_launch(options):
        return processes.launch(options, ["-m", "samestep", *options.arguments])
    from samestep.check.doctor import examine

    examine(options.device, options.transport)
    return 0
