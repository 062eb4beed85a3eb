"""How bytes get from one process to another: alone, shared memory or the network."""

import torch

from samestep.comm import shared
from samestep.comm.alone import Alone
from samestep.comm.base import END, Channel, Communicator, Message, Repeated, Route
from samestep.comm.group import Group
from samestep.comm.network import Network
from samestep.errors import SamestepError, notice

__all__ = ["END", "Channel", "Communicator", "Message", "Repeated", "Route", "connect"]

CHOICES = ("auto", "alone", "shared", "network", "backend")


def connect(wanted: str, group: Group | None, device: torch.device) -> Communicator:
    """Every process calls this. `group` is None for a process that has no others."""
    if wanted not in CHOICES:
        raise SamestepError(f"transport must be one of {', '.join(CHOICES)}, not {wanted!r}.")
    if group is None:
        return Alone()
    network = Network(group)
    if wanted == "alone":
        raise SamestepError(
            f"transport='alone' needs one process, and there are {network.size}. Use 'auto'."
        )
    if wanted == "backend":
        network.use_backend_sums()
        if network.rank == 0:
            notice("transport='backend' gives up equal bits: its sums depend on the process count.")
    if wanted in ("network", "backend") or (wanted == "auto" and device.type != "cpu"):
        return network
    hosts = shared.find_hosts(network)
    if wanted == "shared" and (len(hosts) > 1 or device.type != "cpu"):
        raise SamestepError("Shared memory serves CPU processes of one host. Use transport='auto'.")
    made = shared.over(network, next(host for host in hosts if network.rank in host))
    if isinstance(made, str):
        if wanted == "shared":
            raise SamestepError(f"Shared memory can't be used ({made}). Use transport='auto'.")
        if network.rank == 0:
            notice(f"shared memory can't be used ({made}); using the network, with the same bits.")
    elif made and len(hosts) == 1:
        return made
    elif len(hosts) < network.size:
        network.share_memory(hosts, made)
    return network
