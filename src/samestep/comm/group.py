"""Joins the launcher's processes in a torch.distributed group."""

import contextlib
import ctypes
import functools
import os
import socket
import sys
from collections.abc import Iterator, Sequence
from datetime import timedelta
from typing import Any, NamedTuple

import torch
import torch.distributed as dist

from samestep.base import compat, patches
from samestep.base.errors import BackendError, PeerError, SamestepError
from samestep.comm.devices import default_variable
from samestep.comm.placement import Placement
from samestep.comm.store import name_of, open_store, own_address, roll_call

_CONNECT_LIMIT_S = 300.0
# A live process may keep the others waiting for long: a download, an evaluation, a debugger.
# It is the watchdog that ends a run which is stuck. gloo's clock runs on through a pause by Ctrl-Z,
# so this is nearly the most milliseconds that fit in 31 bits.
WAIT_LIMIT_S = 24 * 24 * 3600.0
WAIT_LIMIT = timedelta(seconds=WAIT_LIMIT_S)
_AT_ONCE = timedelta(milliseconds=1)
# Nothing is sent under this tag.
_NO_TAG = 2**31 - 1


_ours: set[int] = set()


def is_ours(group: Any) -> bool:
    """Whether it is a group for samestep's own messages, whose ranks are always processes."""
    return id(group) in _ours


class Renewal(NamedTuple):
    """For the groups of those who are left after a loss. The default group is made anew too."""

    store: dist.Store
    address: str
    owns_default: bool


class Groups:
    """samestep's own process groups, beside a default group that the script may use.

    A default group that exists already is used, and left alive.
    """

    def __init__(
        self,
        placement: Placement,
        kind: str,
        timeout_s: float,
        stack: contextlib.ExitStack,
        renewal: Renewal | None = None,
    ) -> None:
        """`kind` is the type of the run's device. `stack` gets what puts the process back."""
        self.everyone, self.rank = range(placement.size), placement.rank
        # Where the other processes reach this one; empty if that isn't known.
        self.address = renewal.address if renewal else ""
        self.owns_default = renewal.owns_default if renewal else not dist.is_initialized()
        # After a loss the next may come at any moment, and nothing can cut a connect short.
        self._kind, self._limit = kind, timedelta(seconds=timeout_s) if renewal else WAIT_LIMIT
        # By members and backend.
        self._groups: dict[tuple[tuple[int, ...], str], Any] = {}
        self._stand_ins: list[Any] = []
        self.control: Any = None
        store = renewal and renewal.store
        if renewal and dist.is_initialized():
            (compat.abort_process_group if kind == "cuda" else dist.destroy_process_group)(None)
        elif self.owns_default and not renewal:
            server = _connect(placement)
            store = dist.PrefixStore(roll_call(server, placement, timeout_s), server)
            self.address = "127.0.0.1" if placement.one_host else _own_address(placement, store)
        if renewal:  # groups are named by this, and an attempt that failed has counted too
            patches.WORLD.owner.group_count = 0
        if store is not None:
            if name := name_of(self.address):
                default_variable("GLOO_SOCKET_IFNAME", name, stack)
            # torch wraps the hook for each default group, and never unwraps it.
            with _without_greeting(), patches.EXCEPTHOOK_KEPT.apply(sys.excepthook):
                dist.init_process_group(
                    "cpu:gloo,cuda:nccl" if kind == "cuda" else "gloo",
                    store=store,
                    rank=placement.rank,
                    world_size=placement.size,
                    timeout=self._limit,
                )
        # For the hosts' own messages, which must not queue behind the device's.
        self.control = self._new_group(self.everyone, "gloo")

    def _new_group(self, members: Sequence[int], backend: str) -> Any:
        polite = _polite_threads() if backend == "gloo" else contextlib.nullcontext()
        with polite, _without_greeting():
            group = dist.new_group(list(members), self._limit, backend)
        _ours.add(id(group))
        return group

    def wait_without_limit(self) -> None:
        """Once a renewal is complete."""
        for group in (dist.group.WORLD, self.control, *self._stand_ins, *self._groups.values()):
            if isinstance(group, dist.ProcessGroup):
                compat.set_timeout(group, WAIT_LIMIT)

    def cut(self) -> None:
        """Any thread may call this. It ends every wait, also a kernel's for another device."""
        for (_, backend), group in list(self._groups.items()):
            if backend != "gloo" and isinstance(group, dist.ProcessGroup):
                group.abort()
        cut_connections()

    def add(self, members: Sequence[int], backend: str) -> None:
        """Every process calls this, also one that is no member."""
        if (key := (tuple(members), backend)) not in self._groups:
            self._groups[key] = self._new_group(members, backend)

    def get(self, members: Sequence[int], backend: str) -> Any:
        return self._groups[tuple(members), backend]

    def share_default(self, device: torch.device, stack: contextlib.ExitStack) -> None:
        """Every process calls this if any share a GPU, which NCCL refuses.

        The default group then uses gloo, also one that the script or its framework has made.
        """
        if f"{device.type}:nccl" in dist.get_backend_config().split(","):
            self._stand_ins.append(gloo := self._new_group(self.everyone, "gloo"))
            stack.enter_context(compat.carried_by_gloo(dist.group.WORLD, device, gloo))

    def leave_behind(self, work: Any) -> None:
        """gloo can't cancel a transfer, and a group's destructor would wait for it."""
        ctypes.pythonapi.Py_IncRef(ctypes.py_object([work, *self._groups.values()]))

    def close(self, failed: bool) -> None:
        """To destroy an NCCL group is a collective, so after a failure it is aborted.

        gloo's are destroyed either way: a process that exits with one may die of SIGABRT.
        """
        groups = [(group, backend) for (_, backend), group in self._groups.items()]
        groups += [(each, "gloo") for each in (*self._stand_ins, self.control)]
        if self.owns_default:
            groups.append((None, "nccl" if self._kind == "cuda" else "gloo"))
        self._groups, self._stand_ins, self.control = {}, [], None
        _ours.difference_update(id(group) for group, _ in groups)
        for group, backend in groups if dist.is_initialized() else ():
            if group is None or isinstance(group, dist.ProcessGroup):
                aborts = failed and backend != "gloo"
                (compat.abort_process_group if aborts else dist.destroy_process_group)(group)


def cut_connections() -> None:
    """Makes every wait in a gloo group of this process raise, on any thread.

    gloo can't cancel a call, but a timeout closes the connections of its group.
    """
    for group in list(patches.WORLD.owner.pg_map):
        with contextlib.suppress(RuntimeError, ValueError):  # it has been destroyed meanwhile
            for peer in range(group.size()) if "gloo" in dist.get_backend(group) else ():
                with contextlib.suppress(RuntimeError):
                    if peer != group.rank():
                        group.recv([torch.empty(1, device="cpu")], peer, _NO_TAG).wait(_AT_ONCE)


def lost(peer: int | None, error: RuntimeError) -> PeerError:
    """gloo's errors say only that a peer has gone. NCCL's may be the cause itself."""
    whom = "another process" if peer is None else f"process {peer}"
    if isinstance(error, dist.DistBackendError) or "gloo" not in str(error):
        return BackendError(f"A transfer failed, and its backend says:\n{error}")
    return PeerError(f"The connection to {whom} was lost. See its output.")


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
    return own_address(store.get("master").decode()) or ""


@functools.cache
def _connect(placement: Placement) -> dist.Store:
    """The launcher's store. It is kept, because a later `Run` must find the same server."""
    address, port = placement.address, placement.port
    if not address or not port:
        raise SamestepError(
            f"This is process {placement.rank} of {placement.size}, but MASTER_ADDR and "
            "MASTER_PORT don't say where its store is. Set both, or use `samestep run -n N`."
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
