"""The interface of a transport. It moves bytes and never adds, so it can't change a result."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch

from samestep import sites
from samestep.errors import SamestepError, numbered

END = "the end of the script"


class Repeated(tuple[Any, ...]):
    """A note of nested tuples that comes again and again. Its readers must not change it."""


class Message(NamedTuple):
    """What one process brings to a meeting: JSON data, and tensors."""

    operation: str
    payload: Any
    tensors: Sequence[torch.Tensor]


class Route(NamedTuple):
    """The rows of a channel, and who sums which of their bytes."""

    row_bytes: int
    # For each process, how many rows it fills.
    rows: list[int]
    # For each process, the parts of a row that it owns. Two processes may both own all of it.
    buckets: list[list[range]]
    # For each host, which of its processes' rows are sent to the others.
    heads: list[list[int]]


class Channel:
    """Buffers for summing rows of bytes, of which each process owns some buckets.

    In each round a process fills its `rows`, goes to a meeting, calls `collect`, and computes its
    buckets of the row `results[rank]` from `inbox`. It calls `publish`, reads each process's
    buckets of `results`, and calls `release`. `results` may share memory with `rows` and `inbox`.
    This class serves a process that is alone.
    """

    def __init__(
        self, rows: list[torch.Tensor], inbox: list[list[torch.Tensor]], results: list[torch.Tensor]
    ) -> None:
        self.rows = rows
        # For each of this process's buckets, the terms of its sum.
        self.inbox = inbox
        self.results = results
        # For each process elsewhere that this one sends to: its buckets of all this host's rows.
        self.carried: dict[int, list[list[torch.Tensor]]] = {}
        self.sends_early = False

    def send(self, owner: int, bucket: int) -> None:
        """With `sends_early`, starts on one bucket before `collect`."""

    def collect(self) -> None:
        """Makes `inbox` hold this process's buckets of this host's rows and the others' heads."""

    def summed(self) -> None:
        """Says that this process has read `inbox`."""

    def abandon(self) -> None:
        """Every process calls this in place of `collect`, after a step has raised."""

    def offer(self, buckets: int) -> None:
        """Says before `publish` that the first `buckets` of this process's result are final."""

    def publish(self) -> None:
        """Makes each process's result visible to all."""

    def release(self) -> None:
        """Allows the rows to be filled again."""


class Communicator(ABC):
    name: str

    def __init__(self, rank: int, size: int) -> None:
        self.rank = rank
        self.size = size
        self.calls = 0
        # The runs of processes that share memory.
        self.hosts = [range(each, each + 1) for each in range(size)]
        # Set where the user has asked for the backend's own sum, and given up equal bits.
        self.all_reduce: Callable[[torch.Tensor], None] | None = None

    def all_gather(
        self, operation: str, payload: Any = None, tensors: Sequence[torch.Tensor] = ()
    ) -> list[Message]:
        """Every process calls this, and gets every process's message, in order of rank.

        The other processes' tensors are on the CPU, read-only, and valid until the next meeting.
        `operation` says what the caller is doing, and must be the same everywhere.
        """
        messages = self._exchange(Message(operation, payload, tensors))
        self.calls += 1
        for message in messages:
            if message.operation != operation:
                lines = self._exchange(Message("", sites.describe(sites.find()), ()))
                raise _out_of_step([m.operation for m in messages], [m.payload for m in lines])
        return messages

    @abstractmethod
    def _exchange(self, message: Message) -> list[Message]: ...

    @abstractmethod
    def channel(self, route: Route, device: torch.device) -> Channel:
        """Every process calls this. The buffers start as zeros."""

    def allow_spinning(self, threads: int) -> None:  # noqa: B027
        """Lets waits spin, if there are cores for `threads` threads in every process."""

    def close(self) -> None:  # noqa: B027
        """Frees what the transport holds. It waits for nobody."""


def _out_of_step(topics: list[str], lines: list[str]) -> SamestepError:
    ranks: dict[str, list[int]] = {}
    for rank, (operation, line) in enumerate(zip(topics, lines, strict=True)):
        ranks.setdefault("has ended" if operation == END else f"{operation}, at {line}", []).append(
            rank
        )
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


def cut(row: torch.Tensor, part: range) -> torch.Tensor:
    return row[part.start : part.stop]


def terms(rows: list[torch.Tensor], buckets: list[range]) -> list[list[torch.Tensor]]:
    return [[cut(row, bucket) for row in rows] for bucket in buckets]
