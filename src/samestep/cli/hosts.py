"""torchrun's flags for several hosts, in both spellings."""

import argparse
from typing import TYPE_CHECKING, Any

from samestep.errors import SamestepError

if TYPE_CHECKING:
    from samestep.launching.rendezvous import Rendezvous

_SETTINGS = {"join_timeout": 600.0, "last_call_timeout": 5.0}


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


def add_flags(parser: argparse.ArgumentParser) -> None:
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
            "Several hosts need a meeting place. Give each the same --rdzv-endpoint HOST:PORT, or "
            "--master-addr HOST, naming the first host."
        )
    fewest, most = options.nnodes
    timeouts = options.rdzv_conf["join_timeout"], options.rdzv_conf["last_call_timeout"]
    return ManyHosts(
        Cluster(address, port, fewest, most, options.node_rank, options.rdzv_id, *timeouts)
    )
