"""Joins the launcher's processes in a torch.distributed group."""

import contextlib
import functools
import os
import socket
import sys
from collections.abc import Iterator
from datetime import timedelta

import torch
import torch.distributed as dist

from samestep.comm import interface
from samestep.comm.placement import Placement
from samestep.comm.roll_call import roll_call
from samestep.comm.store import open_store
from samestep.errors import SamestepError

_CONNECT_LIMIT_S = 300.0
# A live process may keep the others waiting for long: a download, an evaluation, a debugger.
WAIT_LIMIT_S = 24 * 3600.0


class Group:
    """A gloo group for samestep's own traffic, beside a default group that the script may use.

    A default group that exists already is used, and left alive.
    """

    def __init__(self, placement: Placement, device: torch.device, timeout_s: float) -> None:
        self.placement = placement
        # Where the other processes reach this one; empty if that isn't known.
        self.address = ""
        self._owns_default = not dist.is_initialized()
        limit = timedelta(seconds=WAIT_LIMIT_S)
        if self._owns_default:
            server = _connect(placement)
            store = dist.PrefixStore(roll_call(server, placement, timeout_s), server)
            self.address = "127.0.0.1" if placement.one_host else _own_address(placement, store)
            if name := interface.name_of(self.address):
                os.environ.setdefault("GLOO_SOCKET_IFNAME", name)
                os.environ.setdefault("NCCL_SOCKET_IFNAME", name)
            with _without_greeting():
                dist.init_process_group(
                    "cpu:gloo,cuda:nccl" if device.type == "cuda" else "gloo",
                    store=store,
                    rank=placement.rank,
                    world_size=placement.size,
                    timeout=limit,
                )
        with _polite_threads(), _without_greeting():
            self.gloo: dist.ProcessGroup = dist.new_group(backend="gloo", timeout=limit)

    def close(self) -> None:
        # A process that exits with a live gloo group sometimes dies of SIGABRT.
        if dist.is_initialized():
            dist.destroy_process_group(None if self._owns_default else self.gloo)
        del self.gloo


@contextlib.contextmanager
def _without_greeting() -> Iterator[None]:
    """In some older releases gloo prints a line on standard output for each process and group."""
    if not (torch.__version__ >= "2.7" and torch.__version__ < "2.13") or sys.__stdout__ is None:
        yield
        return
    kept = os.dup(1)
    try:
        with open(os.devnull, "wb") as nowhere:
            os.dup2(nowhere.fileno(), 1)
        yield
    finally:
        os.dup2(kept, 1)
        os.close(kept)


@contextlib.contextmanager
def _polite_threads() -> Iterator[None]:
    """Threads that start in the block won't preempt a running one when they wake.

    gloo's socket thread otherwise preempts the caller, and then spins for a lock that the caller
    holds. With every core busy, that costs a time slice for each message.
    """
    if not hasattr(os, "SCHED_BATCH") or not os.path.isdir("/proc/self/task"):
        yield
        return
    before = set(os.listdir("/proc/self/task"))
    yield
    for thread in set(os.listdir("/proc/self/task")) - before:
        with contextlib.suppress(OSError):
            os.sched_setscheduler(int(thread), os.SCHED_BATCH, os.sched_param(0))


def _own_address(placement: Placement, store: dist.Store) -> str:
    """The master's name may mean loopback on its own host, so the last process says what it saw."""
    if placement.rank == placement.size - 1:
        store.set("master", socket.gethostbyname(placement.address))
    return interface.own_address(store.get("master").decode()) or ""


@functools.cache
def _connect(placement: Placement) -> dist.Store:
    """The launcher's store. It is kept, because a later `Run` must find the same server."""
    address, port = placement.address, placement.port
    if not address or not port:
        raise SamestepError(
            f"This is process {placement.rank} of {placement.size}, but MASTER_ADDR and "
            "MASTER_PORT don't say where to meet. Set both, or use `samestep run -n N`."
        )
    serves = placement.rank == 0 and os.environ.get("TORCHELASTIC_USE_AGENT_STORE") != "True"
    try:
        private = serves and placement.one_host and address in ("127.0.0.1", "localhost")
        listener = socket.create_server(("127.0.0.1", port), backlog=1024) if private else None
        return open_store(address, port, _CONNECT_LIMIT_S, serve=serves, listener=listener)
    except (RuntimeError, OSError) as error:
        raise SamestepError(
            f"Process {placement.rank} can't {'listen on' if serves else 'reach'} "
            f"{address}:{port}. Check MASTER_ADDR and MASTER_PORT. ({error})"
        ) from None
