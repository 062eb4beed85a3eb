"""The flags that a launcher adds to a script's own."""

import argparse


def add_launcher_flags(parser: argparse.ArgumentParser) -> None:
    """Makes `parser` accept the flag that `python -m torch.distributed.launch` adds.

    A `Run` reads its place from the environment, so the script needn't use the value.
    """
    parser.add_argument("--local-rank", "--local_rank", type=int, help=argparse.SUPPRESS)
