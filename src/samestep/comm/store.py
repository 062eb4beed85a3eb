"""How processes and launchers find each other: addresses, torch's store, and a roll call."""

import contextlib
import os
import secrets
import socket
import stat
import struct
import sys
import time
from datetime import timedelta
from pathlib import Path

import torch
import torch.distributed as dist

from samestep.base import statuses
from samestep.base.errors import notice, numbered
from samestep.comm.clock import RunningClock
from samestep.comm.placement import Placement

_SIOCGIFADDR = 0x8915
_NOTICE_AFTER_S = 10.0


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


def hang_up(address: str, port: int) -> None:
    """Any thread may call this. A call to a store that has frozen would wait for ever."""
    for name in os.listdir("/dev/fd"):
        with contextlib.suppress(OSError):
            if stat.S_ISSOCK(os.fstat(int(name)).st_mode):
                with socket.socket(fileno=os.dup(int(name))) as connection:
                    peer = connection.getpeername()
                    if peer[1:2] == (port,) and peer[0].rpartition(":")[2] == address:
                        connection.shutdown(socket.SHUT_RDWR)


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


def roll_call(store: dist.Store, placement: Placement, timeout_s: float) -> str:
    """Waits for every process, and agrees on a key prefix that has never been used.

    torchelastic's store outlives a restart, with the dead processes' addresses in it, and its
    restart count differs between hosts. So each process proves that it is alive with a random
    word, and process 0 answers that word with the prefix.
    """
    word = secrets.token_hex(8)
    if placement.rank:
        return _answer(store, placement.rank, word, timeout_s)
    prefix = f"samestep/{word}"
    missing = list(range(1, placement.size))
    wait = _Wait(timeout_s, speak=True)
    while missing := [rank for rank in missing if not store.check([f"{prefix}/here/{rank}"])]:
        for rank in missing:
            if store.check([f"samestep/hello/{rank}"]):
                store.set(f"samestep/answer/{store.get(f'samestep/hello/{rank}').decode()}", prefix)
        try:
            wait.pause(missing)
        except SystemExit:
            store.set(f"{prefix}/verdict", "give up")
            raise
    store.set(f"{prefix}/verdict", "go")
    return prefix


def _answer(store: dist.Store, rank: int, word: str, timeout_s: float) -> str:
    store.set(f"samestep/hello/{rank}", word)
    wait = _Wait(timeout_s, speak=rank == 1)
    while not store.check([f"samestep/answer/{word}"]):
        wait.pause([0])
    prefix: str = store.get(f"samestep/answer/{word}").decode()
    store.set(f"{prefix}/here/{rank}", "")
    wait = _Wait(timeout_s + _NOTICE_AFTER_S, speak=False)
    while not store.check([f"{prefix}/verdict"]):
        wait.pause([0])
    if store.get(f"{prefix}/verdict") != b"go":
        raise SystemExit(statuses.FAILED)  # process 0 says why
    return prefix


class _Wait:
    def __init__(self, timeout_s: float, speak: bool) -> None:
        self._timeout_s, self._speak = timeout_s, speak
        self._clock = RunningClock()
        self._noticed = False

    def pause(self, missing: list[int]) -> None:
        waited_s = self._clock.now()
        # `samestep run` leaves a file for each process that has ended.
        folder = os.environ.get("SAMESTEP_ENDED")
        ended = [rank for rank in missing if folder and Path(folder, str(rank)).exists()]
        if ended or waited_s > self._timeout_s:
            if not self._speak:
                time.sleep(1.0)  # or the launcher would end the one that speaks
                raise SystemExit(statuses.FAILED)
            how = "ended before samestep.Run()" if ended else f"not there after {waited_s:.0f} s"
            notice(
                f"{numbered('Process', ended or missing[:32])} never joined the run ({how}). Every "
                "process must reach samestep.Run(). Put slow work after it, or raise its timeout_s."
            )
            raise SystemExit(statuses.FAILED)
        if waited_s > _NOTICE_AFTER_S and self._speak and not self._noticed:
            self._noticed = True
            notice(f"waiting for {numbered('process', missing[:32])} to reach samestep.Run().")
        time.sleep(min(0.05, 0.002 + waited_s / 50))
