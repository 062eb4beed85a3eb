"""How bytes get from one process to another: alone, shared memory or the network."""

import torch

from samestep.cluster.group import Group
from samestep.errors import SamestepError, notice
from samestep.transport import shared
from samestep.transport.alone import Alone
from samestep.transport.base import END, Channel, Message, Transport
from samestep.transport.network import Network

__all__ = ["END", "Channel", "Message", "Transport", "connect"]

CHOICES = ("auto", "alone", "shared", "network")


def connect(wanted: str, group: Group | None, device: torch.device) -> Transport:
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
    if wanted == "network":
        return network
    made = shared.over(network) if device.type == "cpu" else "it serves CPU runs only"
    if not isinstance(made, str):
        return made
    if wanted == "shared":
        raise SamestepError(f"Shared memory can't be used ({made}). Use transport='auto'.")
    if network.rank == 0 and device.type == "cpu" and group.placement.one_host:
        notice(f"shared memory can't be used ({made}); using the network, with the same bits.")
    return network
