"""Finds the network interface by which this host reaches the master."""

import socket
import struct
import sys

_SIOCGIFADDR = 0x8915


def own_address(master: str) -> str | None:
    """This host's IPv4 address on the way to `master`. Connecting a UDP socket sends nothing."""
    with socket.socket(socket.AF_INET, socket.SOCK_DGRAM) as probe:
        try:
            probe.connect((master, 1))
        except OSError:
            return None
        address: str = probe.getsockname()[0]
    return address


def name_of(address: str) -> str | None:
    """Other systems than Linux only tell the loopback interface. gloo chooses for the rest."""
    if sys.platform != "linux":
        return socket.if_indextoname(1) if address.startswith("127.") else None
    import fcntl

    with socket.socket(socket.AF_INET, socket.SOCK_DGRAM) as probe:
        for _, name in socket.if_nameindex():
            try:
                reply = fcntl.ioctl(probe, _SIOCGIFADDR, struct.pack("256s", name.encode()))
            except OSError:
                continue  # it has no address
            if socket.inet_ntoa(reply[20:24]) == address:
                return name
    return None
