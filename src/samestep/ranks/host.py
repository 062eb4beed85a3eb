"""What torchelastic's agent starts on each host: the process that forks the host's ranks.

It has imported torch once for all of them, and stays as their supervisor. So the agent sees one
worker a host, and each restart deals the ranks out over the hosts that there are then.
"""

import gc
import importlib
import json
import os
import secrets
import signal
import socket
import sys
from collections.abc import Iterator
from typing import Any, NamedTuple

import torch

from samestep.base import errors, statuses
from samestep.base.errors import SamestepError
from samestep.base.partition import share
from samestep.comm import placement
from samestep.comm.post import Addresses
from samestep.comm.shared import Arena
from samestep.comm.store import open_store, own_address
from samestep.ranks import rank, turns
from samestep.ranks.job import Job
from samestep.ranks.seat import Cells, Seat
from samestep.ranks.supervisor import FORWARDED, Child, Supervisor
from samestep.watchdog.daemon import Link
from samestep.watchdog.wiring import accept_all, connect_to_hub

_MEET_LIMIT_S = 300.0
_BACKLOG = 4096


class _Card(NamedTuple):
    """What a host tells the others."""

    name: str
    address: str
    ports: list[int]
    nodes: int
    token: str
    watchdog_port: int
    settings: dict[str, Any]


class _Meeting(NamedTuple):
    cards: list[_Card]
    listeners: list[socket.socket]
    # The first host has one for each other host, and the others one to the first.
    links: list[socket.socket]


def _nodes(ranks: range, job: Job) -> list[range]:
    """The nodes that the script sees. Each has a rank for each device, so LOCAL_RANK names one."""
    size = job.devices or len(ranks)
    return [ranks[start : start + size] for start in range(0, len(ranks), size)]


def _meet(job: Job, hosts: list[range], index: int) -> _Meeting:
    settings = {
        "--ranks": job.ranks,
        "--seed": job.seed,
        "--deterministic": job.deterministic,
        "the version of torch": torch.__version__,
        "the number of threads": torch.get_num_threads(),
        "PYTHONHASHSEED": os.environ.get("PYTHONHASHSEED"),
    }
    nodes = len(_nodes(hosts[index], job))
    card = _Card(socket.gethostname(), "", [], nodes, secrets.token_hex(16), 0, settings)
    if len(hosts) == 1:
        return _Meeting([card], [], [])
    master, port = os.environ["MASTER_ADDR"], int(os.environ["MASTER_PORT"])
    store = open_store(master, port, _MEET_LIMIT_S, serve=False, listener=None)
    prefix = f"samestep/ranks/{os.environ['TORCHELASTIC_RUN_ID']}/{os.environ['SAMESTEP_ROUND']}"
    # The master's name may mean loopback on its own host, so the last host says what it saw.
    if index == len(hosts) - 1:
        store.set(f"{prefix}/master", socket.gethostbyname(master))
    if not (address := own_address(store.get(f"{prefix}/master").decode())):
        raise SamestepError(f"This host has no IPv4 route to {master}.")
    *listeners, hub = (
        socket.create_server((address, 0), backlog=_BACKLOG) for _ in range(len(hosts[index]) + 1)
    )
    with hub:
        ports = [each.getsockname()[1] for each in listeners]
        card = card._replace(address=address, ports=ports, watchdog_port=hub.getsockname()[1])
        store.set(f"{prefix}/{index}", json.dumps(card))
        cards = [_Card(*json.loads(store.get(f"{prefix}/{each}"))) for each in range(len(hosts))]
        _require_same(cards)
        first = cards[0]
        if not index:
            return _Meeting(cards, listeners, accept_all(hub, first.token, len(hosts)))
        link = connect_to_hub(first.address, first.watchdog_port, first.token, index)
        return _Meeting(cards, listeners, [link])


def _require_same(cards: list[_Card]) -> None:
    for number, card in enumerate(cards):
        for name, value in cards[0].settings.items():
            if card.settings[name] != value:
                raise SamestepError(
                    f"The hosts differ in {name}: {value} on the first, and {card.settings[name]} "
                    f"on host {number} ({card.name}). The bits depend on it, so make them equal."
                )


def _seats(job: Job, hosts: list[range], index: int, meeting: _Meeting) -> Iterator[Seat]:
    ranks, cards, arena = hosts[index], meeting.cards, Arena.create()
    # Names that begin with a zero byte are in no folder, and go with their socket.
    names = {each: f"\0samestep-{secrets.token_hex(16)}".encode() for each in ranks}
    remote = [(card.address, port) for card in cards for port in card.ports]
    addresses = Addresses(cards[0].token, hosts, remote, names)
    dealt = turns.deal(len(ranks), job.at_once, job.devices)
    for node, members in enumerate(_nodes(ranks, job), sum(each.nodes for each in cards[:index])):
        for local_rank, member in enumerate(members):
            variables = {
                **dict.fromkeys(("RANK", "ROLE_RANK"), member),
                **dict.fromkeys(("WORLD_SIZE", "ROLE_WORLD_SIZE"), job.ranks),
                "LOCAL_RANK": local_rank,
                "LOCAL_WORLD_SIZE": len(members),
                "GROUP_RANK": node,
                "GROUP_WORLD_SIZE": sum(each.nodes for each in cards),
                "ROLE_NAME": "default",
            }
            place = member - ranks.start
            near = socket.create_server(names[member], family=socket.AF_UNIX, backlog=_BACKLOG)
            yield Seat(
                member,
                {name: str(value) for name, value in variables.items()},
                addresses,
                [near, *meeting.listeners[place : place + 1]],
                arena,
                Cells(),
                dealt[place] if dealt else None,
            )


def _fork(job: Job) -> Supervisor | tuple[Seat, Link]:
    """It returns in the supervisor, and in each rank."""
    count, index = int(os.environ["GROUP_WORLD_SIZE"]), int(os.environ["GROUP_RANK"])
    hosts = [share(job.ranks, count, each) for each in range(count)]
    meeting = _meet(job, hosts, index)
    seats = list(_seats(job, hosts, index, meeting))
    children: list[Child] = []
    # The ranks' collectors then leave these objects, and so their pages, shared.
    gc.freeze()
    # Until each process has its handlers.
    mask = signal.pthread_sigmask(signal.SIG_BLOCK, FORWARDED)
    for seat in seats:
        ours, theirs = socket.socketpair()
        if not (pid := os.fork()):
            others = [each for other in seats if other is not seat for each in other.listeners]
            for each in (ours, *others, *meeting.links, *(c.link.connection for c in children)):
                each.close()
            signal.pthread_sigmask(signal.SIG_SETMASK, mask)
            return seat, Link(theirs)
        children.append(Child(seat, pid, Link(ours)))
        for each in (theirs, *seat.listeners):
            each.close()
    names = [card.name for card, ranks in zip(meeting.cards, hosts, strict=True) for _ in ranks]
    supervisor = Supervisor(job, children, hosts, names, list(map(Link, meeting.links)))
    signal.pthread_sigmask(signal.SIG_SETMASK, mask)
    return supervisor


def main() -> None:
    job = Job(*json.loads(sys.argv[1]))
    placement.die_with_launcher()
    # Every optimizer imports it when it is made, which takes as long as to import torch.
    importlib.import_module("torch._dynamo")
    try:
        role = _fork(job)
    except (SamestepError, OSError, torch.distributed.DistError) as error:
        errors.notice(f"the ranks can't be started: {error}")
        sys.exit(statuses.FAILED)
    if isinstance(role, Supervisor):
        os._exit(role.run())  # it has nothing to tear down
    rank.run(job, *role)
