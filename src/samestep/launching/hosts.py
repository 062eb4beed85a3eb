"""torchelastic's rendezvous for several hosts, whose number may change.

torch's own elastic rendezvous keeps its state in the store as a pickle, which every host loads.
This one keeps counters and JSON. The host that serves the store closes each round, and is host 0.
"""

import json
import math
import secrets
import socket
import time
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch.distributed as dist
from torch.distributed.elastic.rendezvous import RendezvousInfo, RendezvousStoreInfo

from samestep.base.errors import SamestepError, notice
from samestep.comm.store import name_of, open_store, own_address
from samestep.launching.rendezvous import Rendezvous, SilenceError

_STALE_S = 3.0
# How long the store may take over one call: in a rendezvous, and while processes run or end.
_SILENCE_S, _SHORT_SILENCE_S = 60.0, 1.0
# The other launchers look twice a second.
_FAREWELL_S = 1.2


@dataclass(frozen=True)
class Cluster:
    address: str
    port: int
    fewest: int
    most: int
    node_rank: int | None
    run_id: str
    join_timeout_s: float
    # How long a round that has enough hosts waits for more.
    last_call_s: float


class ManyHosts(Rendezvous):
    def __init__(self, cluster: Cluster) -> None:
        super().__init__(cluster.run_id)
        self._cluster, self._name = cluster, secrets.token_hex(8)
        self._members = [self._name]
        self._pulses: dict[str, tuple[int, float]] = {}
        self._patience_s = _SHORT_SILENCE_S
        self.is_elastic = cluster.fewest < cluster.most
        address = own_address(cluster.address)
        if address and (not address.startswith("127.") or cluster.address.startswith("127.")):
            self.interface = name_of(address)
        listener = _listen(cluster)
        self._serves = listener is not None
        try:
            where = cluster.address, cluster.port, cluster.join_timeout_s
            connect = partial(open_store, *where, serve=self._serves, listener=listener)
            self._server = self.asker.ask(connect, cluster.join_timeout_s)
        except RuntimeError:
            raise SamestepError(
                f"Can't reach {cluster.address}:{cluster.port}. Start the same command on that "
                "host, and check that the port is open."
            ) from None
        self._store = dist.PrefixStore(f"hosts/{cluster.run_id}", self._server)

    def _call(self, method: str, *arguments: Any) -> Any:
        call = partial(getattr(self._store, method), *arguments)
        return call() if self._serves else self.asker.ask(call, self._patience_s)

    def next_rendezvous(self) -> RendezvousInfo:
        self._patience_s = _SILENCE_S
        try:
            while True:
                self.round = self._call("add", "round", 0) + 1
                number = self._call("add", f"{self.round}/count", 1)
                rank = -1 if self._serves else self._cluster.node_rank or self._cluster.most
                self._call("set", f"{self.round}/{number}", json.dumps([rank, self._name]))
                self._members = self._close_round() if self._serves else self._await_round()
                if self._name in self._members:
                    break
        except RuntimeError as error:
            if isinstance(error, SamestepError):
                raise
            how = "doesn't answer" if isinstance(error, SilenceError) else "has gone"
            raise SamestepError(
                f"The launcher on {self._cluster.address} {how}, so the run has ended there."
            ) from None
        finally:
            self._patience_s = _SHORT_SILENCE_S
        return RendezvousInfo(
            dist.PrefixStore(f"{self.round}/agents", self._store),
            self._members.index(self._name),
            len(self._members),
            RendezvousStoreInfo(self._cluster.address, self._cluster.port),
        )

    def _joined(self, number: int) -> list[str]:
        """The hosts that wait in round `number`, in the order of their ranks."""
        keys = [f"{number}/{i + 1}" for i in range(self._call("add", f"{number}/count", 0))]
        names = [name for _, name in sorted(json.loads(self._call("get", key)) for key in keys)]
        return [name for name in names if name == self._name or self._is_waiting(name)]

    def _is_waiting(self, name: str) -> bool:
        """A host that was killed, or has given up, stays listed but stops counting up."""
        count, now = self._call("add", f"pulse/{name}", 0), time.monotonic()
        seen, changed_at = self._pulses.get(name, (count, -math.inf))
        self._pulses[name] = count, changed_at if count == seen else now
        return now - self._pulses[name][1] < _STALE_S

    def _close_round(self) -> list[str]:
        cluster = self._cluster
        self._wait(lambda: len(self._joined(self.round)) >= cluster.fewest)
        deadline = time.monotonic() + cluster.last_call_s
        while len(self._joined(self.round)) < cluster.most and time.monotonic() < deadline:
            time.sleep(0.05)
        self._call("add", "round", 1)
        members = self._joined(self.round)[: cluster.most]
        self._call("set", f"{self.round}/members", json.dumps(members))
        if self.is_elastic:
            notice(f"starting on {len(members)} host(s).")
        return members

    def _await_round(self) -> list[str]:
        self._wait(lambda: self._call("check", [f"{self.round}/members"]))
        members: list[str] = json.loads(self._call("get", f"{self.round}/members"))
        return members

    def _wait(self, ready: Callable[[], bool]) -> None:
        deadline = time.monotonic() + self._cluster.join_timeout_s
        while not ready():
            self._call("add", f"pulse/{self._name}", 1)
            if self._call("check", ["closed"]):
                raise SamestepError("Another host has given up on this run. See its output.")
            if time.monotonic() > deadline:
                raise SamestepError(
                    f"After {self._cluster.join_timeout_s:.0f} s the run has not taken this host "
                    f"in, and --nnodes asks for at least "
                    f"{self._cluster.fewest}. Start the same command on each host."
                )
            time.sleep(0.05)

    def num_nodes_waiting(self) -> int:
        """Hosts for whose sake the run should regroup: its own, and newcomers if there is room."""
        try:
            self.first_host_has_left = self._call("check", ["left"])
            waiting = self._joined(self.round + 1)
        except RuntimeError:
            return 0  # the store's host has gone, which the processes find out by themselves
        has_room = len(self._members) < self._cluster.most
        return sum(has_room or name in self._members for name in waiting)

    def give_up(self) -> None:
        if self._serves and len(self._members) > 1:
            self._call("set", "left", "")
            time.sleep(_FAREWELL_S)
        elif not self.is_elastic and not self._serves:
            try:
                self._call("set", "closed", "")
            except RuntimeError:
                return  # there is nobody left to tell


def _listen(cluster: Cluster) -> socket.socket | None:
    """The store's socket, if this is the first launcher on the master's host."""
    if cluster.node_rank:
        return None
    try:
        address = socket.gethostbyname(cluster.address)
        # Debian gives a host's own name a loopback address, which the others don't use.
        is_alias = address.startswith("127.") and cluster.address not in (address, "localhost")
        if cluster.node_rank == 0 and own_address(address) != address:
            is_alias = True  # the address leads here through a translation
        return socket.create_server(("" if is_alias else address, cluster.port), backlog=4096)
    except OSError as error:
        if cluster.node_rank is None and not isinstance(error, socket.gaierror):
            return None
        raise SamestepError(f"Can't listen on {cluster.address}:{cluster.port}: {error}.") from None
