"""Connects each process to process 0, for their daemons to talk over."""

import contextlib
import os
import secrets
import socket
from typing import NamedTuple

from samestep.base.errors import (
    PeerError,
    SamestepError,
    numbered,
)
from samestep.comm.clock import RunningClock
from samestep.comm.communicator import Communicator
from samestep.comm.connect import host_name

_CONNECT_LIMIT_S = 30.0
_HELLO_LIMIT_S = 5.0


class Wiring(NamedTuple):
    # Process 0 has one for each other process, in order of rank. The others have one.
    connections: list[socket.socket]
    hosts: list[str]
    # Whether this process's daemon speaks for its host when process 0's can't.
    speaks: bool


def connect(comm: Communicator, address: str) -> Wiring:
    """Every process calls this. Process 0's port is open only until all have connected."""
    places, hosts = zip(*comm.payloads("Run()", [host_name(), socket.gethostname()]), strict=True)
    if comm.rank == 0:
        address, token = "127.0.0.1" if len(set(places)) == 1 else address, secrets.token_hex(16)
        with socket.create_server((address, 0), backlog=1024) as listener:
            comm.payloads("Run()", [*listener.getsockname(), token])
            return Wiring(accept_all(listener, token, comm.size), list(hosts), True)
    address, port, token = comm.payloads("Run()", None)[0]
    if address == "0.0.0.0":
        address = os.environ.get("MASTER_ADDR") or hosts[0]
    connection = connect_to_hub(address, port, token, comm.rank)
    return Wiring([connection], list(hosts), places.index(places[comm.rank], 1) == comm.rank)


def connect_to_hub(address: str, port: int, token: str, rank: int) -> socket.socket:
    try:
        connection = socket.create_connection((address, port), _CONNECT_LIMIT_S)
        connection.sendall(_hello(token, rank))
    except OSError as error:
        raise SamestepError(
            f"Process {rank} can't reach the watchdog of process 0 at {address}:{port} "
            f"({error}). Let the hosts reach each other on any port."
        ) from error
    return connection


def _hello(token: str, rank: int) -> bytes:
    return f"{token}{rank:08}".encode()


def accept_all(listener: socket.socket, token: str, size: int) -> list[socket.socket]:
    expected = {_hello(token, rank): rank for rank in range(1, size)}
    found: dict[int, socket.socket] = {}
    clock = RunningClock()
    listener.settimeout(0.5)
    while expected and clock.now() < _CONNECT_LIMIT_S:
        with contextlib.suppress(OSError), listener.accept()[0] as connection:
            connection.settimeout(_HELLO_LIMIT_S)
            # Unbuffered, since all that follows is for the daemon.
            if rank := expected.pop(connection.recv(len(_hello(token, 0))), None):
                found[rank] = connection.dup()
    if expected:
        for connection in found.values():
            connection.close()
        raise PeerError(
            f"{numbered('Process', list(expected.values())[:32])} didn't reach the watchdog of "
            "process 0. See their output, and let the hosts reach each other on any port."
        )
    return [found[rank] for rank in sorted(found)]
