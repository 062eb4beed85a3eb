"""torchelastic's rendezvous for one host."""

import secrets
import socket

import torch.distributed as dist
from torch.distributed.elastic.rendezvous import (
    RendezvousHandler,
    RendezvousInfo,
    RendezvousStoreInfo,
)

from samestep.base.errors import SamestepError
from samestep.comm.store import open_store
from samestep.launching.asking import Asker

LOOPBACK = "127.0.0.1"


class Rendezvous(RendezvousHandler):
    """What torchelastic asks of a rendezvous, as far as samestep's are alike."""

    def __init__(self, run_id: str) -> None:
        self._run_id = run_id
        self.is_elastic = False
        self.asker = Asker()
        # It said so, after its processes had ended: the silence that follows is no loss.
        self.first_host_has_left = False
        # The network interface that reaches the other processes, if it is known.
        self.interface: str | None = None

    @property
    def use_agent_store(self) -> bool:
        return True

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


class OneHost(Rendezvous):
    """There is nobody to wait for. The store listens on loopback only."""

    def __init__(self, port: int) -> None:
        super().__init__(secrets.token_hex(8))
        self.interface = socket.if_indextoname(1)
        self._attempt = 0
        try:
            listener = socket.create_server((LOOPBACK, port), backlog=1024)
        except (OSError, OverflowError) as error:
            raise SamestepError(
                f"Can't listen on port {port} ({error}). Leave --master-port out to get a free one."
            ) from None
        self.port = listener.getsockname()[1]
        self._store = open_store(LOOPBACK, self.port, 60, serve=True, listener=listener)

    def next_rendezvous(self) -> RendezvousInfo:
        self._attempt += 1
        store = dist.PrefixStore(f"agent/{self._attempt}", self._store)
        return RendezvousInfo(store, 0, 1, RendezvousStoreInfo(LOOPBACK, self.port))
