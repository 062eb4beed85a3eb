"""torch.distributed's key-value store, through which processes and launchers find each other."""

import socket
from datetime import timedelta

import torch
import torch.distributed as dist


def open_store(
    address: str, port: int, timeout_s: float, *, serve: bool, listener: socket.socket | None
) -> dist.Store:
    """A server takes over `listener`. Without one it would listen on every interface."""
    return dist.TCPStore(
        address,
        port,
        is_master=serve,
        timeout=timedelta(seconds=timeout_s),
        wait_for_workers=False,
        master_listen_fd=listener.detach() if listener else None,
        # In older releases the libuv server can't take over a socket.
        use_libuv=listener is None or torch.__version__ >= "2.13",
    )
