"""The flags that `run` and `train` share, and the launch that they describe."""

import argparse
import gc
import logging
import os
from collections.abc import Sequence

from samestep.cli import hosts


def whole(text: str, minimum: int = 1) -> int:
    if not text.isdecimal() or int(text) < minimum:
        raise argparse.ArgumentTypeError(
            f"needs a whole number of at least {minimum}, not {text!r}"
        )
    return int(text)


def add_flags(parser: argparse.ArgumentParser, default: int = 1) -> None:
    parser.add_argument(
        "-n",
        "--nproc-per-node",
        "--nproc_per_node",
        dest="processes",
        type=lambda text: text if text == "auto" else whole(text),
        default=default,
        metavar="N",
        help="how many processes, or 'auto' for one a GPU or core (default: %(default)s)",
    )
    parser.add_argument(
        "--lanes", type=whole, help="parts of each batch; the result depends on this, not on -n"
    )
    parser.add_argument(
        "--max-restarts",
        "--max_restarts",
        type=lambda text: whole(text, 0),
        metavar="K",
        help="start again from the last checkpoint after up to K crashes (default: 0; elastic: 3)",
    )
    parser.add_argument(
        "--master-port",
        "--master_port",
        type=lambda text: whole(text, 0),
        default=0,
        metavar="PORT",
        help="where the processes meet (default: a free port; 29500 for several hosts)",
    )
    hosts.add_flags(parser)


def must_launch(options: argparse.Namespace) -> bool:
    """For a command that is its own script: False inside the processes that it has launched."""
    if options.processes == 1 and not options.max_restarts and options.nnodes == (1, 1):
        return False
    from samestep.comm.placement import detect

    # A lone task of a scheduler may start processes of its own.
    return "RANK" not in os.environ and detect().size == 1


def launch(options: argparse.Namespace, python_arguments: Sequence[str]) -> int:
    if options.nnodes != (1, 1):
        # Or torch warns of each connection from an address that has no name. It reads this once.
        os.environ.setdefault("TORCH_CPP_LOG_LEVEL", "ERROR")
    # On macOS this module warns, as it is imported, of a feature that samestep doesn't use.
    logging.getLogger("torch.distributed.elastic.multiprocessing.redirects").disabled = True
    # Importing torch makes many objects and no garbage, and the processes wait for it.
    gc.disable()
    from samestep.launching import agent

    gc.freeze()
    gc.enable()

    processes = options.processes
    if options.lanes:
        os.environ["SAMESTEP_LANES"] = str(options.lanes)
    if processes == "auto":
        processes = agent.automatic_count(options.lanes)
        os.environ["SAMESTEP_AUTO"] = "1"
    elastic = options.nnodes[0] < options.nnodes[1]
    if elastic:
        os.environ["SAMESTEP_AUTO"] = "1"  # a host may join a run that has no lanes left for it
    restarts = 3 * elastic if options.max_restarts is None else options.max_restarts
    return agent.launch(python_arguments, processes, hosts.rendezvous(options), restarts)
