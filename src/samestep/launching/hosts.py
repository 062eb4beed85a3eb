"""torchelastic's rendezvous for several hosts, whose number may change.

torch's own elastic rendezvous keeps its state in the store as a pickle, which every host loads.
This one keeps counters and JSON. The host that serves the store closes each round, and is host 0.
"""

import contextlib
import json
import math
import secrets
import socket
import time
from collections.abc import Callable
from dataclasses import dataclass
from datetime import timedelta
from functools import partial
from typing import Any

import torch.distributed as dist
from torch.distributed.elastic.rendezvous import RendezvousInfo, RendezvousStoreInfo

from samestep.base.errors import SamestepError, notice
from samestep.comm.store import name_of, open_store, own_address
from samestep.launching.rendezvous import Asker, FinishedElsewhere, Rendezvous, SilenceError
from samestep.launching.seats import Herald, MeetingPoint

_STALE_S = 3.0
# How long the store may take over one call: in a rendezvous, and while processes run or end.
_SILENCE_S, _SHORT_SILENCE_S = 60.0, 1.0
# The other launchers look twice a second.
_FAREWELL_S = 1.2
# Where another launcher can lead, a silent one is passed over after so long.
_PASS_OVER_S = 5.0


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
    outlives: bool = False


class _Moved(Exception):
    """Another launcher leads now."""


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
        self._seat = MeetingPoint(0, cluster.address, cluster.port)
        self.outlives, self._is_given_up = cluster.outlives, False
        listener = _listen(cluster)
        # Where this launcher's own store is; those of the members, in order; and of those left.
        self._own: tuple[str, int] | None = self._seat[1:] if listener else None
        self._stores: list[tuple[str, int]] = []
        self._heirs: list[tuple[str, int]] = []
        if cluster.outlives and not listener:
            listener = _listen_beside(address or "127.0.0.1", cluster.port)
            self._own = listener.getsockname()
        self._herald = (
            Herald(cluster.run_id, listener.getsockname())
            if listener and cluster.outlives
            else None
        )
        try:
            if listener and self._own:
                self._served = self._open(self._own, cluster.join_timeout_s, listener)
            self._sit(self._seat, cluster.join_timeout_s)
        except RuntimeError:
            raise SamestepError(
                f"Can't reach {cluster.address}:{cluster.port}. Start the same command on that "
                "host, and check that the port is open."
            ) from None

    def _open(self, where: tuple[str, int], limit_s: float, listener: socket.socket | None) -> Any:
        connect = partial(open_store, *where, limit_s, serve=bool(listener), listener=listener)
        store = self.asker.ask(connect, limit_s)
        store.set_timeout(timedelta(seconds=self._cluster.join_timeout_s))
        return store

    def _sit(self, seat: MeetingPoint, limit_s: float) -> None:
        """From now on the hosts meet there. It raises if nobody answers."""
        if seat != self._seat:
            self.round = 0
        self._seat, self._serves = seat, seat[1:] == self._own
        self.asker, self.first_host_has_left = Asker(), False
        if self._herald:
            self._herald.seat = seat if self._serves else None
        server = self._served if self._serves else self._open(seat[1:], limit_s, None)
        self._store = dist.PrefixStore(f"hosts/{self._cluster.run_id}/{seat.term}", server)

    def note_survivors(self, hosts: list[int]) -> None:
        self._heirs = [self._stores[each] for each in hosts]
        if self._seat[1:] not in self._heirs:
            with contextlib.suppress(RuntimeError):  # the next rendezvous looks further
                self._pass_over()

    def note_given_up(self) -> None:
        self._is_given_up = True
        if self._herald:
            self._herald.seat = None

    def _pass_over(self) -> None:
        """The first of the other hosts leads."""
        self._heirs = [each for each in self._heirs if each != self._seat[1:]]
        seat = MeetingPoint(self._seat.term + 1, *self._heirs[0])
        if seat[1:] == self._own:
            notice(
                f"this host leads now. A new one joins with --rdzv-endpoint {seat[1]}:{seat[2]}."
            )
        self._sit(seat, _PASS_OVER_S)

    def _look_for_news(self) -> None:
        if self._herald:
            seat = self._herald.newest(self._seat)
            if self._herald.has_heard_the_end:
                raise FinishedElsewhere
            if seat != self._seat:
                self._sit(seat, _PASS_OVER_S)
                raise _Moved

    def _find_a_leader(self, deadline: float) -> bool:
        """After a silence. A host that was given up may be cut off still, so it never leads."""
        while self.outlives and time.monotonic() < deadline:
            try:
                self._look_for_news()
                if not self._is_given_up and set(self._heirs) - {self._seat[1:]}:
                    self._pass_over()
                elif self._serves:
                    raise SilenceError
                else:
                    self._sit(self._seat, _PASS_OVER_S)
            except _Moved:
                return True
            except RuntimeError:
                time.sleep(0.1)
            else:
                return True
        return False

    def _call(self, method: str, *arguments: Any) -> Any:
        call = partial(getattr(self._store, method), *arguments)
        return call() if self._serves else self.asker.ask(call, self._patience_s)

    def next_rendezvous(self) -> RendezvousInfo:
        self._patience_s = _PASS_OVER_S if self.outlives else _SILENCE_S
        deadline, self._members = time.monotonic() + self._cluster.join_timeout_s, []
        while self._name not in self._members:
            try:
                self._take_part()
            except _Moved:
                continue
            except SamestepError:
                raise
            except RuntimeError as error:
                if not self._find_a_leader(deadline):
                    how = "doesn't answer" if isinstance(error, SilenceError) else "has gone"
                    raise SamestepError(
                        f"The launcher on {self._seat.address} {how}, so the run has ended there."
                    ) from None
        self._patience_s, self._is_given_up = _SHORT_SILENCE_S, False
        return RendezvousInfo(
            dist.PrefixStore(f"{self.round}/agents", self._store),
            self._members.index(self._name),
            len(self._members),
            RendezvousStoreInfo(*self._seat[1:]),
        )

    def _take_part(self) -> None:
        """In one round."""
        self._look_for_news()
        if self._serves and self._is_given_up:
            raise SilenceError
        self.round = self._call("add", "round", 0) + 1
        number = self._call("add", f"{self.round}/count", 1)
        rank = -1 if self._serves else self._cluster.node_rank or self._cluster.most
        self._call("set", f"store/{self._name}", json.dumps(self._own))
        self._call("set", f"{self.round}/{number}", json.dumps([rank, self._name]))
        members = self._close_round() if self._serves else self._await_round()
        if self._herald:
            stores = (json.loads(self._call("get", f"store/{name}")) for name in members)
            self._stores = self._heirs = [(address, port) for address, port in stores]
            endpoint = self._cluster.address, self._cluster.port
            self._herald.known = (self._herald.known | {endpoint, *self._stores}) - {self._own}
        self._members = members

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
            self._look_for_news()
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
            self._look_for_news()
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
        has_room = len(self._heirs or self._members) < self._cluster.most
        return sum(has_room or name in self._members for name in waiting)

    def finish(self) -> None:
        if self._herald:
            self._herald.tell(is_the_end=True)

    def give_up(self) -> None:
        if self._serves and len(self._members) > 1:
            self._call("set", "left", "")
            time.sleep(_FAREWELL_S)
        elif not (self.is_elastic or self.outlives or self._serves):
            try:
                self._call("set", "closed", "")
            except RuntimeError:
                return  # there is nobody left to tell


def _listen_beside(address: str, port: int) -> socket.socket:
    """For a launcher that may come to lead. It takes the first host's port if it can."""
    try:
        return socket.create_server(
            (address, 0 if address.startswith("127.") else port), backlog=4096
        )
    except OSError:
        return socket.create_server((address, 0), backlog=4096)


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
