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
from samestep.comm.group import Groups, Renewal
from samestep.comm.network import Network
from samestep.comm.placement import Placement
from samestep.comm.store import open_store
from samestep.comm.transfers import Transfers
from samestep.comm.wire import Message

TRANSPORTS = ("auto", "alone", "shared", "network", "backend")


class Connection(NamedTuple):
    comm: Communicator
    devices: list[torch.device]
    # The transport that was asked for, and what this process's device is called among the others.
    wanted: str
    device_name: list[str]
    groups: Groups | None
    # It takes the links down.
    stack: ExitStack

    @property
    def address(self) -> str:
        """Where the other processes reach this one; empty if that isn't known."""
        return self.groups.address if self.groups else ""

    def close(self, error: BaseException | None) -> None:
        self.stack.__exit__(type(error) if error else None, error, None)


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
        return Connection(Communicator("alone", own[0]), own, transport, [], None, ExitStack())
    if transport == "alone":
        raise SamestepError(
            f"transport='alone' needs one process, and there are {place.size}. Use 'auto'."
        )
    groups = Groups(place, kind, timeout_s, stack)
    links = stack.enter_context(ExitStack())
    return _link(groups, kind, visible, None, transport, links)


def reconnect(
    first: Connection,
    rank: int,
    size: int,
    store: tuple[str, int],
    listener: socket.socket | None,
    timeout_s: float,
) -> Connection:
    """Every process that is left after a loss calls this. It keeps its devices.

    The one with the `listener` serves the new `store`.
    """
    assert first.groups
    server = open_store(*store, timeout_s, serve=listener is not None, listener=listener)
    renewal = Renewal(server, first.address, first.groups.owns_default)
    kind, visible = first.comm.device.type, devices.Visible(first.device_name)
    with ExitStack() as stack:
        groups = Groups(Placement(rank=rank, size=size), kind, timeout_s, stack, renewal)
        connection = _link(groups, kind, visible, first.devices, first.wanted, stack)
        return connection._replace(stack=stack.pop_all())


def _link(
    groups: Groups,
    kind: str,
    visible: devices.Visible,
    own: list[torch.device] | None,
    transport: str,
    stack: ExitStack,
) -> Connection:
    rank, size = groups.rank, len(groups.everyone)
    say = notice if rank == 0 and not own else lambda text: None
    stack.push(lambda _, error, __: groups.close(failed=error is not None))
    if own and size == 1:
        return Connection(Communicator("alone", own[0]), own, transport, [], groups, stack)
    network = Network(groups, rank)
    mine = _Introduction(f"{host_name()} {os.environ.get('GROUP_RANK')}", visible)
    everyone = [_Introduction(*m.payload) for m in network.exchange(Message("Run()", mine, ()))]
    hosts = runs(each.host for each in everyone)

    seen = [devices.Visible(*each.visible) for each in everyone]
    if len({bool(each.names) for each in seen}) > 1:
        raise SamestepError("Only some processes see a GPU. Give all one, or pass device='cpu'.")
    chosen, shares_a_device = devices.choose(kind, seen, rank)
    own, device_name = own or chosen, visible.names[chosen[0].index or 0 :][:1]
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
        made = shared.connect(network, next(host for host in hosts if rank in host))
        if isinstance(made, str) and transport == "shared":
            raise SamestepError(f"Shared memory can't be used ({made}). Use transport='auto'.")
        if isinstance(made, str):
            say(f"shared memory can't be used ({made}); using the network, with the same bits.")
        elif len(hosts) < size:
            name, memory = "shared" if len(hosts) == 1 else "shared+network", made
    if memory:
        stack.callback(memory.close)
    parties = [] if name in ("shared", "backend") else rails(hosts) + hosts * (name == "network")
    transfers.connect([groups.everyone, *(each for each in parties if len(each) > 1)])
    links = Links(hosts, network, transfers, memory)
    return Connection(Communicator(name, own[0], links), own, transport, device_name, groups, stack)
