"""torchelastic's rendezvous for one host."""

import secrets
import socket
import threading
from collections.abc import Callable
from concurrent.futures import Future, wait
from typing import Any, TypeVar

import torch.distributed as dist
from torch.distributed.elastic.rendezvous import (
    RendezvousHandler,
    RendezvousInfo,
    RendezvousStoreInfo,
)

from samestep.base.errors import SamestepError
from samestep.comm.clock import RunningClock
from samestep.comm.store import open_store

LOOPBACK = "127.0.0.1"


class Rendezvous(RendezvousHandler):
    """What torchelastic asks of a rendezvous, as far as samestep's are alike."""

    def __init__(self, run_id: str) -> None:
        self._run_id = run_id
        self.is_elastic = False
        # Whether the run may outlive some of its processes.
        self.outlives = False
        # It counts the starts, and is the same on all hosts.
        self.round = 0
        self.asker = Asker()
        # It said so, after its processes had ended: the silence that follows is no loss.
        self.first_host_has_left = False
        # The network interface that reaches the other processes, if it is known.
        self.interface: str | None = None

    @property
    def use_agent_store(self) -> bool:
        return True

    def note_survivors(self, hosts: list[int]) -> None:
        """The processes have lost some of their number. Those on these hosts are left."""

    def note_given_up(self) -> None:
        """The other hosts go on without this one's processes."""

    def finish(self) -> None:
        """The run has ended well."""

    def give_up(self) -> None:
        """This host's processes have failed for good."""

    def get_backend(self) -> str:
        return "samestep"

    def get_run_id(self) -> str:
        return self._run_id

    def is_closed(self) -> bool:
        return False

    def set_closed(self) -> None:
        pass

    def num_nodes_waiting(self) -> int:
        return 0

    def shutdown(self) -> bool:
        return True


class FinishedElsewhere(BaseException):
    """The other hosts have finished the run, while this one was waiting to come back."""


class OneHost(Rendezvous):
    """There is nobody to wait for. The store listens on loopback only."""

    def __init__(self, port: int) -> None:
        super().__init__(secrets.token_hex(8))
        self.interface = socket.if_indextoname(1)
        try:
            listener = socket.create_server((LOOPBACK, port), backlog=1024)
        except (OSError, OverflowError) as error:
            raise SamestepError(
                f"Can't listen on port {port} ({error}). Leave --master-port out to get a free one."
            ) from None
        self.port = listener.getsockname()[1]
        self._store = open_store(LOOPBACK, self.port, 60, serve=True, listener=listener)

    def next_rendezvous(self) -> RendezvousInfo:
        self.round += 1
        store = dist.PrefixStore(f"agent/{self.round}", self._store)
        return RendezvousInfo(store, 0, 1, RendezvousStoreInfo(LOOPBACK, self.port))


# Calls to the store on the first host, which may have frozen or died without a word.
# Such a call then blocks in C++ for as long as TCP keeps trying, and no signal handler runs. So a
# thread makes it, and is left behind if no answer comes.


T = TypeVar("T")


class SilenceError(RuntimeError):
    """It is of the type that the store raises when its host has closed the connection."""


class Asker:
    def __init__(self) -> None:
        self._clock = RunningClock()
        self._unanswered: tuple[Future[Any], float] | None = None
        self._closed_at: float | None = None

    @property
    def silent_s(self) -> float:
        """For how long a call that was left behind has had no answer, or the line been closed."""
        now = self._clock.now()
        if self._closed_at is not None:
            return now - self._closed_at
        return (
            now - self._unanswered[1] if self._unanswered and not self._unanswered[0].done() else 0
        )

    def ask(self, call: Callable[[], T], patience_s: float) -> T:
        """The time since a call that is still unanswered counts too."""
        if self._closed_at is not None:  # each further call would print a C++ stack
            raise dist.DistNetworkError
        while self._unanswered and self.silent_s:
            if self.silent_s > patience_s:
                raise SilenceError
            wait([self._unanswered[0]], 0.1)
        answer: Future[T] = Future()

        def make() -> None:
            try:
                answer.set_result(call())
            except BaseException as error:
                answer.set_exception(error)

        self._unanswered = answer, self._clock.now()
        threading.Thread(target=make, name="samestep store", daemon=True).start()
        while not wait([answer], 0.1).done:
            if self.silent_s > patience_s:
                raise SilenceError
        if isinstance(answer.exception(), dist.DistNetworkError):
            self._closed_at = self._clock.now()
        return answer.result()
