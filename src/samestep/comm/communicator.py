"""What all processes do together: the all-gather that every call makes, and a broadcast."""

from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from functools import partial
from typing import Any, NamedTuple, TypeVar

import torch

from samestep.base import sites
from samestep.base.errors import PeerError, SamestepError, numbered
from samestep.base.stopwatch import NO_BLOCK
from samestep.comm import wire
from samestep.comm.network import Network
from samestep.comm.shared import SharedMemory
from samestep.comm.transfers import Transfers
from samestep.comm.wire import Message

T = TypeVar("T")

END = "the end of the script"
# An operation that a script may begin by mistake on some processes. Only those get an error.
OPTIONAL = "a read of what is spread over the processes"


class NotJoinedError(SamestepError):
    """The other processes didn't take part in an `OPTIONAL` operation, and have gone on."""


class Links(NamedTuple):
    """A process's ways to the others."""

    # The runs of consecutive ranks that are on one host.
    hosts: list[range]
    network: Network
    transfers: Transfers
    shared: SharedMemory | None

    def cut(self) -> None:
        """After a loss, any thread may call this. Every wait raises, now and from now on."""
        if self.shared:
            self.shared.is_cut = True
        self.transfers.cut(PeerError("A process was lost."))


class Attempts:
    """Work that is made again if a process is lost in it. See `survival/survivor.py`.

    These are the attempts of a run that ends at a loss, and they cost nothing.
    """

    commits = 0

    def attempt(self) -> AbstractContextManager[None]:
        """It ends with `commit`, or raises `Regrouped`. One inside another ends with `agree`."""
        return NO_BLOCK

    def agree(self) -> None:
        """After this, every process that is left will come to the next line, or none."""

    def commit(self) -> None:
        """`agree`, which ends the open attempt. What follows must need no other process."""

    def is_loss(self, error: BaseException) -> bool:
        """Whether the open attempt will be made again for it."""
        return False

    def note_failure(self, error: Exception) -> None:
        """A collective is about to raise. The script might catch that, and go on without it."""

    def repeat(self, work: Callable[[], T], undo: Callable[[], None] | None = None) -> T:
        """Attempts `work` until it is committed. After each loss in it, `undo` is called."""
        return work()


class _Envelope(NamedTuple):
    """What the hosts tell each other, ahead of tensors that travel between the devices."""

    payload: Any
    on_host: list[bool]
    listing: str
    jobs_issued: int


class Communicator:
    """Without `links` it serves a process that is alone."""

    def __init__(self, transport: str, device: torch.device, links: Links | None = None) -> None:
        self.device, self.attempts, self.calls = device, Attempts(), 0
        # Whether the all-gather at the end of the script has come.
        self.is_at_end = False
        self._on_device = device.type != "cpu"
        self.adopt(transport, links)

    def adopt(self, transport: str, links: Links | None) -> None:
        """After a loss, these are the ways to those who are left."""
        self.transport, self.links = transport, links
        self.rank, self.size = (links.network.rank, links.network.size) if links else (0, 1)
        self.hosts = links.hosts if links else [range(1)]
        # Steps that raised with transfers under way. Processes that differ in this can't go on.
        self.abandoned_steps = 0

    def all_gather(
        self, operation: str, payload: Any = None, tensors: Sequence[torch.Tensor] = ()
    ) -> list[Message]:
        """Every process calls this, and gets every process's message, in order of rank.

        `operation` says what the caller is doing, and must be the same everywhere. A named tuple
        arrives as a list. The others' tensors are read-only, and valid until the next all-gather.
        Tensors on a GPU stay there, and the host doesn't wait for them.
        """
        self.calls += 1
        self.is_at_end |= operation == END
        if not self.links:
            return [Message(operation, payload, tensors)]
        if self.abandoned_steps and operation not in (END, OPTIONAL):
            operation += f" after {self.abandoned_steps} caught error(s)"
        message = Message(operation, payload, tensors)
        try:
            self.require_linked()
            if self._on_device:
                return self._between_devices(message, self.links.transfers)
            return self._between_hosts(message)
        except PeerError as error:
            self.attempts.note_failure(error)
            raise

    def join(self) -> None:
        """Waits for the transfers that have been submitted."""
        try:
            if self.links:
                self.links.transfers.join()
        except PeerError as error:
            self.attempts.note_failure(error)
            raise

    def require_linked(self) -> None:
        """It raises if a transfer has failed, or a process has been lost."""
        if self.links and self.links.transfers.error:
            raise self.links.transfers.error

    def payloads(self, operation: str, payload: Any) -> list[Any]:
        """`all_gather`, for JSON data alone."""
        return [message.payload for message in self.all_gather(operation, payload)]

    def poll(self, operation: str, payload: Any = None) -> list[Any]:
        """`payloads` of those who are left, for what doesn't depend on who that is."""
        return self.attempts.repeat(partial(self.payloads, operation, payload))

    def together(self, what: str, payload: Any = None) -> list[Any]:
        """`payloads`, for what a script may do on some processes alone. Those get an error."""
        messages = self.payloads(OPTIONAL, [what, payload])
        if any(each[0] != what for each in messages):
            raise NotJoinedError
        return [each[1] for each in messages]

    def _exchange(self, message: Message) -> list[Message]:
        assert self.links
        hosts, network, _, shared = self.links
        if shared and len(hosts) == 1:
            return shared.exchange(message)
        if shared:
            shared.barrier.wait()  # orders the shared buffers, which the network doesn't promise
        return network.exchange(message)

    def _between_hosts(self, message: Message) -> list[Message]:
        while True:
            messages = self._exchange(message)
            operations = [each.operation for each in messages]
            if operations.count(message.operation) == self.size:
                return messages
            if OPTIONAL not in operations:
                lines = self._exchange(Message("", sites.describe(sites.find()), ()))
                raise _out_of_step(operations, [each.payload for each in lines])
            if message.operation == OPTIONAL:
                raise NotJoinedError

    def _between_devices(self, message: Message, transfers: Transfers) -> list[Message]:
        operation, payload, tensors = message
        there = [each for each in tensors if not each.is_cpu]
        listing, mine = wire.pack(there, self.device) if there else ("[]", None)
        envelope = _Envelope(payload, [each.is_cpu for each in tensors], listing, transfers.issued)
        here = [each for each in tensors if each.is_cpu]
        messages = self._between_hosts(Message(operation, envelope, here))
        envelopes = [_Envelope(*each.payload) for each in messages]
        if all(all(each.on_host) for each in envelopes):
            return [m._replace(payload=e.payload) for m, e in zip(messages, envelopes, strict=True)]

        if mine is None:
            mine = torch.empty(0, dtype=torch.uint8, device=self.device)
        everyone, sizes = range(self.size), [wire.packed_bytes(each.listing) for each in envelopes]
        parts = list(mine.new_empty(sum(sizes)).split(sizes))
        if any(each.jobs_issued != transfers.issued for each in envelopes):
            # Some process is further on with its buckets, so a call now would break the one order.
            late = self._between_hosts(Message(operation, None, [mine.cpu()]))
            parts = [each.tensors[0].to(self.device) for each in late]
        elif any(sizes):
            transfers.run(partial(transfers.all_to_all, everyone, parts, [mine] * self.size))
        parts[self.rank], arrived = mine, []
        for inline, each, data in zip(messages, envelopes, parts, strict=True):
            sources = {True: iter(inline.tensors), False: iter(wire.unpack(each.listing, data))}
            theirs = [next(sources[on_host]) for on_host in each.on_host]
            arrived.append(Message(operation, each.payload, theirs))
        return arrived

    def broadcast(self, tensors: Sequence[torch.Tensor], source: int = 0) -> None:
        """Every process calls this. The `source`'s values replace those of the others, in place."""
        if not self.links:
            return
        transfers = self.links.transfers
        for tensor in (each.detach() for each in tensors if each.numel()):
            packed = tensor.to(self.device).contiguous()
            flat = packed.as_strided((packed.numel(),), (1,))
            transfers.submit(partial(transfers.broadcast, flat, source), here_if_idle=True)
            self.join()
            if packed is not tensor:
                # Of elements that overlap, as after expand, only one can be written.
                once = tuple(slice(None if stride else 1) for stride in tensor.stride())
                tensor[once].copy_(packed[once])


def _out_of_step(operations: list[str], lines: list[str]) -> SamestepError:
    ranks: dict[str, list[int]] = {}
    for rank, (operation, line) in enumerate(zip(operations, lines, strict=True)):
        call = "has ended" if operation == END else f"{operation}, at {line}"
        ranks.setdefault(call, []).append(rank)
    calls = "".join(f"\n  {numbered('process', each)}: {call}" for call, each in ranks.items())
    if left := ranks.get("has ended"):
        return SamestepError(
            f"{numbered('Process', left)} left early, or the others went on alone:{calls}\n"
            "Every process must make the same calls. Base a break, return or exit on a value that "
            "all share (a result, a metric, run.broadcast), and not on the rank or the time."
        )
    return SamestepError(
        f"The processes made different calls:{calls}\nEvery process must make the same calls to "
        "track, step, backward, evaluate, save and main_first, with the same loaders. Move the "
        "call out of any `if run.is_main`."
    )
