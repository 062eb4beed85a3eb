"""The flags for processes and hosts that commands share, and the launch that they describe."""

import argparse
import gc
import importlib
import logging
import os
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

from samestep.base.errors import SamestepError

if TYPE_CHECKING:
    from samestep.launching.rendezvous import Rendezvous

_SETTINGS = {"join_timeout": 600.0, "last_call_timeout": 5.0}


def whole(text: str, minimum: int = 1) -> int:
    if not text.isdecimal() or int(text) < minimum:
        raise argparse.ArgumentTypeError(
            f"needs a whole number of at least {minimum}, not {text!r}"
        )
    return int(text)


def add_flags(parser: argparse.ArgumentParser, default: int | None = 1) -> None:
    parser.add_argument(
        "-n",
        "--nproc-per-node",
        "--nproc_per_node",
        dest="processes",
        type=lambda text: text if text == "auto" else whole(text),
        default=default,
        metavar="N",
        help=f"how many processes, or 'auto' for one a GPU or core (default: {default or 1})",
    )
    parser.add_argument(
        "--lanes", type=whole, help="parts of each batch; the result depends on this, not on -n"
    )
    parser.add_argument(
        "--max-restarts",
        "--max_restarts",
        type=lambda text: whole(text, 0),
        metavar="K",
        help="start again from the last checkpoint after up to K crashes (default: 0; with "
        "--nnodes MIN:MAX or --min-processes: 3)",
    )
    parser.add_argument(
        "--min-processes",
        type=whole,
        metavar="K",
        help="if processes die or freeze, the others take over, for as long as K are left",
    )
    parser.add_argument(
        "--master-port",
        "--master_port",
        type=lambda text: whole(text, 0),
        default=0,
        metavar="PORT",
        help="the store's port (default: a free port; 29500 for several hosts)",
    )
    _add_host_flags(parser)


def must_launch(options: argparse.Namespace) -> bool:
    """For a command that is its own script: False inside the processes that it has launched."""
    if (
        options.processes == 1
        and not (options.max_restarts or options.min_processes)
        and options.nnodes == (1, 1)
    ):
        return False
    if "SAMESTEP_REPLAY" in os.environ:
        return False
    from samestep.comm.placement import detect

    # A lone task of a scheduler may start processes of its own.
    place = detect()
    return place.launcher not in ("torchrun", "samestep run") and place.size == 1


def import_agent(options: argparse.Namespace) -> None:
    """And with it torch."""
    if options.nnodes != (1, 1):
        # Or torch warns of each connection from an address that has no name. It reads this once.
        os.environ.setdefault("TORCH_CPP_LOG_LEVEL", "ERROR")
    # On macOS this module warns, as it is imported, of a feature that samestep doesn't use.
    logging.getLogger("torch.distributed.elastic.multiprocessing.redirects").disabled = True
    # Importing torch makes many objects and no garbage, and the processes wait for it.
    gc.disable()
    importlib.import_module("samestep.launching.agent")
    gc.freeze()
    gc.enable()


def launch(
    options: argparse.Namespace, python_arguments: Sequence[str], regroup_s: float | None = None
) -> int:
    import_agent(options)
    from samestep.launching import agent

    processes = options.processes or 1
    if options.lanes:
        os.environ["SAMESTEP_LANES"] = str(options.lanes)
    if processes == "auto":
        processes = agent.automatic_count(options.lanes)
        os.environ["SAMESTEP_AUTO"] = "1"
    elastic = options.nnodes[0] < options.nnodes[1]
    if elastic:
        os.environ["SAMESTEP_AUTO"] = "1"  # a host may join a run that has no lanes left for it
    if least := options.min_processes:
        _prepare_for_losses(options, least, processes)
    restarts = 3 * bool(elastic or least) if options.max_restarts is None else options.max_restarts
    hosts = rendezvous(options)
    hosts.outlives = bool(least)
    return agent.launch(python_arguments, processes, hosts, restarts, regroup_s)


def _prepare_for_losses(options: argparse.Namespace, least: int, processes: int) -> None:
    from samestep.comm.placement import LEAST

    fewest, most = (1, 1) if options.standalone else options.nnodes
    if least > processes * most:
        raise SamestepError(
            f"--min-processes {least} is more than the {processes * most} that this run can have. "
            "It counts the processes of all hosts together."
        )
    options.nnodes = max(fewest, -(-least // processes)), most
    os.environ[LEAST] = str(least)
    # By default torch ends a process whose peer under NCCL has failed. This only aborts the group.
    os.environ.setdefault("TORCH_NCCL_ASYNC_ERROR_HANDLING", "2")


def _counts(text: str) -> tuple[int, int]:
    fewest, _, most = text.partition(":")
    if not (fewest + most).isdecimal() or not 1 <= int(fewest or 0) <= int(most or fewest):
        raise argparse.ArgumentTypeError(f"needs N or MIN:MAX, not {text!r}")
    return int(fewest), int(most or fewest)


def _settings(text: str) -> dict[str, float]:
    given = dict(item.partition("=")[::2] for item in text.split(",") if item)
    if unknown := given.keys() - _SETTINGS.keys():
        raise argparse.ArgumentTypeError(f"takes {' and '.join(_SETTINGS)}, not {min(unknown)!r}")
    return {**_SETTINGS, **{name: float(value) for name, value in given.items()}}


def _add_host_flags(parser: argparse.ArgumentParser) -> None:
    group = parser.add_argument_group("several hosts")

    def add(name: str, **options: Any) -> None:
        group.add_argument(*dict.fromkeys([f"--{name}", f"--{name.replace('-', '_')}"]), **options)

    add("nnodes", type=_counts, default=(1, 1), metavar="N|MIN:MAX", help="how many hosts")
    add("node-rank", type=int, metavar="R", help="this host's place; 0 is the master")
    add("master-addr", metavar="HOST", help="the first host")
    add("rdzv-endpoint", metavar="HOST[:PORT]", help="the same, with 29400 as the default port")
    add("rdzv-id", default="none", metavar="NAME", help="the same on all hosts of a run")
    add("rdzv-backend", choices=["c10d", "static"], help="both mean a store on the first host")
    add("rdzv-conf", type=_settings, default=_SETTINGS, metavar="K=V,..", help=", ".join(_SETTINGS))
    add("standalone", action="store_true", help="one host, whatever the other flags say")


def rendezvous(options: argparse.Namespace) -> "Rendezvous":
    from samestep.launching.hosts import Cluster, ManyHosts
    from samestep.launching.rendezvous import OneHost

    if options.standalone or options.nnodes == (1, 1):
        return OneHost(options.master_port)
    address, port = options.master_addr, options.master_port or 29500
    if options.rdzv_endpoint:
        address, _, text = options.rdzv_endpoint.partition(":")
        port = int(text or 29400) if (text or "1").isdecimal() else 0
    if not address or not 0 < port < 65536:
        raise SamestepError(
            "Several hosts need a rendezvous. Give each the same --rdzv-endpoint HOST:PORT, or "
            "--master-addr HOST, naming the first host."
        )
    fewest, most = options.nnodes
    timeouts = options.rdzv_conf["join_timeout"], options.rdzv_conf["last_call_timeout"]
    return ManyHosts(
        Cluster(
            address,
            port,
            fewest,
            most,
            options.node_rank,
            options.rdzv_id,
            *timeouts,
            bool(options.min_processes),
        )
    )
