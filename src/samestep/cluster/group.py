"""Joins the launcher's processes in a torch.distributed group."""

import functools
import os
import secrets
import socket
import time
from datetime import timedelta

import torch
import torch.distributed as dist

from samestep.cluster.placement import Placement, number
from samestep.errors import SamestepError, numbered

JOIN_LIMIT_S = 600.0
# A live process may keep the others waiting for long: a download, an evaluation, a debugger.
WAIT_LIMIT_S = 24 * 3600.0


class Group:
    """A gloo group for samestep's own traffic, beside a default group that the script may use.

    A default group that exists already is used, and left alive.
    """

    def __init__(self, placement: Placement, device: torch.device) -> None:
        self.placement = placement
        self._owns_default = not dist.is_initialized()
        limit = timedelta(seconds=WAIT_LIMIT_S)
        if self._owns_default:
            if placement.one_host:
                os.environ.setdefault("GLOO_SOCKET_IFNAME", socket.if_indextoname(1))
            store = _connect(placement)
            dist.init_process_group(
                "cpu:gloo,cuda:nccl" if device.type == "cuda" else "gloo",
                store=dist.PrefixStore(_roll_call(store, placement), store),
                rank=placement.rank,
                world_size=placement.size,
                timeout=limit,
            )
        self.gloo: dist.ProcessGroup = dist.new_group(backend="gloo", timeout=limit)

    def close(self) -> None:
        # A process that exits with a live gloo group sometimes dies of SIGABRT.
        if dist.is_initialized():
            dist.destroy_process_group(None if self._owns_default else self.gloo)
        del self.gloo


@functools.cache
def _connect(placement: Placement) -> dist.Store:
    """The launcher's store. It is kept, because a later `Run` must find the same server."""
    address, port = os.environ.get("MASTER_ADDR"), number(os.environ, "MASTER_PORT", 0)
    if not address or not port:
        raise SamestepError(
            f"This is process {placement.rank} of {placement.size}, but MASTER_ADDR and "
            "MASTER_PORT don't say where to meet. Set both, or use `samestep run -n N`."
        )
    serves = placement.rank == 0 and os.environ.get("TORCHELASTIC_USE_AGENT_STORE") != "True"
    try:
        return dist.TCPStore(
            address,
            port,
            is_master=serves,
            timeout=timedelta(seconds=JOIN_LIMIT_S),
            wait_for_workers=False,
            multi_tenant=True,
        )
    except RuntimeError as error:
        raise SamestepError(
            f"Process {placement.rank} can't {'listen on' if serves else 'reach'} "
            f"{address}:{port}. Check MASTER_ADDR and MASTER_PORT. ({error})"
        ) from None


def _roll_call(store: dist.Store, placement: Placement) -> str:
    """Waits for every process, and agrees on a key prefix that has never been used.

    torchelastic's store outlives a restart, with the dead processes' addresses in it, and its
    restart count differs between hosts. So each process proves that it is alive with a random
    word, and process 0 answers that word with the prefix.
    """
    word = secrets.token_hex(8)
    if placement.rank:
        store.set(f"samestep/hello/{placement.rank}", word)
        try:
            prefix = store.get(f"samestep/answer/{word}").decode()
        except RuntimeError:
            raise SamestepError("Process 0 never joined the run. See its output.") from None
        store.set(f"{prefix}/here/{placement.rank}", "")
        return prefix

    prefix = f"samestep/{word}"
    missing = list(range(1, placement.size))
    deadline = time.monotonic() + JOIN_LIMIT_S
    while missing := [rank for rank in missing if not store.check([f"{prefix}/here/{rank}"])]:
        if time.monotonic() > deadline:
            raise SamestepError(
                f"{numbered('process', missing)} never joined the run. Check that every process "
                "started and reaches samestep.Run()."
            )
        for rank in missing:
            if store.check([f"samestep/hello/{rank}"]):
                store.set(f"samestep/answer/{store.get(f'samestep/hello/{rank}').decode()}", prefix)
        time.sleep(0.002)
    return prefix
