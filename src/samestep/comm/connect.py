"""Joins the other processes, and chooses the devices and the transport."""

import os
import socket
from contextlib import ExitStack
from typing import NamedTuple

import torch
import torch.distributed as dist

from samestep.base.errors import SamestepError, notice
from samestep.base.partition import rails, runs
from samestep.comm import devices, shared
from samestep.comm.communicator import Communicator, Links
from samestep.comm.group import Groups
from samestep.comm.network import Network
from samestep.comm.placement import Placement
from samestep.comm.transfers import Transfers
from samestep.comm.wire import Message

TRANSPORTS = ("auto", "alone", "shared", "network", "backend")


class Connection(NamedTuple):
    comm: Communicator
    devices: list[torch.device]
    # Where the other processes reach this one; empty if that isn't known.
    address: str


class _Introduction(NamedTuple):
    host: str
    visible: devices.Visible


def host_name() -> str:
    """Containers on one machine may share a name, and not a network."""
    return f"{socket.gethostname()} {os.path.realpath('/proc/self/ns/net').rpartition('/')[2]}"


def connect(
    place: Placement, device: str, transport: str, timeout_s: float, stack: ExitStack
) -> Connection:
    """Every process calls this. `stack` gets what takes the connection down."""
    kind = devices.resolve(device)
    visible = devices.look(kind, stack)
    if place.size == 1:
        own, _ = devices.choose(kind, [visible], 0)
        devices.make_current(own[0])
        return Connection(Communicator("alone", own[0]), own, "")
    if transport == "alone":
        raise SamestepError(
            f"transport='alone' needs one process, and there are {place.size}. Use 'auto'."
        )
    say = notice if place.rank == 0 else lambda text: None
    groups = Groups(place, kind, timeout_s, stack)
    stack.push(lambda _, error, __: groups.close(failed=error is not None))
    network = Network(groups, place.rank)
    mine = _Introduction(f"{host_name()} {os.environ.get('GROUP_RANK')}", visible)
    everyone = [_Introduction(*m.payload) for m in network.exchange(Message("Run()", mine, ()))]
    hosts = runs(each.host for each in everyone)

    seen = [devices.Visible(*each.visible) for each in everyone]
    if len({bool(each.names) for each in seen}) > 1:
        raise SamestepError("Only some processes see a GPU. Give all one, or pass device='cpu'.")
    own, shares_a_device = devices.choose(kind, seen, place.rank)
    if shares_a_device:
        say("there are more processes than GPUs, so they share: the same bits, but slower.")
        groups.share_default(own[0], stack)
    backend = "gloo" if shares_a_device else dist.Backend.default_device_backend_map[kind]
    devices.make_current(own[0])
    transfers = Transfers(groups, own[0], backend)
    stack.callback(transfers.close)

    if transport == "backend":
        say("transport='backend' gives up equal bits: its sums depend on the process count.")
    if transport == "shared" and (len(hosts) > 1 or kind != "cpu"):
        raise SamestepError("Shared memory serves CPU processes of one host. Use transport='auto'.")
    name, memory = "backend" if transport == "backend" else "network", None
    if transport in ("auto", "shared") and kind == "cpu":
        made = shared.connect(network, next(host for host in hosts if place.rank in host))
        if isinstance(made, str) and transport == "shared":
            raise SamestepError(f"Shared memory can't be used ({made}). Use transport='auto'.")
        if isinstance(made, str):
            say(f"shared memory can't be used ({made}); using the network, with the same bits.")
        elif len(hosts) < place.size:
            name, memory = "shared" if len(hosts) == 1 else "shared+network", made
    if memory:
        stack.callback(memory.close)
    parties = [] if name in ("shared", "backend") else rails(hosts) + hosts * (name == "network")
    transfers.connect([groups.everyone, *(each for each in parties if len(each) > 1)])
    links = Links(hosts, network, transfers, memory)
    return Connection(Communicator(name, own[0], links), own, groups.address)
