"""The transport over torch.distributed.

It uses only send and receive, because the sums of gloo and NCCL depend on the process count.
"""

import torch
import torch.distributed as dist

from samestep.cluster.group import Group
from samestep.errors import PeerError
from samestep.transport import wire
from samestep.transport.base import Channel, Message, Transport, cut

# Most messages fit in this many bytes, and so take one round trip and not two.
_FIRST_BYTES = 1024

Transfers = list[tuple[int, torch.Tensor]]


class Network(Transport):
    name = "network"

    def __init__(self, group: Group) -> None:
        super().__init__(group.placement.rank, group.placement.size)
        self._group = group
        self.peers = [rank for rank in range(self.size) if rank != self.rank]

    def _exchange(self, message: Message) -> list[Message]:
        parcel = wire.Parcel(message)
        mine = bytearray(max(parcel.size, _FIRST_BYTES))
        parcel.write(mine)
        theirs = {peer: bytearray(_FIRST_BYTES) for peer in self.peers}
        self._transfer_bytes(mine, theirs, slice(_FIRST_BYTES))
        for peer, first in theirs.items():
            theirs[peer] = bytearray(max(wire.size_of(first), _FIRST_BYTES))
            theirs[peer][:_FIRST_BYTES] = first
        self._transfer_bytes(mine, theirs, slice(_FIRST_BYTES, None))
        return [wire.read(theirs[r]) if r in theirs else message for r in range(self.size)]

    def _transfer_bytes(self, mine: bytearray, theirs: dict[int, bytearray], part: slice) -> None:
        def view(buffer: bytearray) -> torch.Tensor:
            return torch.frombuffer(buffer, dtype=torch.uint8)[part]

        sent = view(mine)
        self.transfer(
            [(peer, sent) for peer in theirs], [(peer, view(each)) for peer, each in theirs.items()]
        )

    def transfer(self, sends: Transfers, receives: Transfers) -> None:
        """Sends and receives at once. Between two processes, tensors match up in order."""
        sends = [each for each in sends if each[1].numel()]
        receives = [each for each in receives if each[1].numel()]
        if any(tensor.is_cuda for _, tensor in sends + receives):
            batch = [dist.P2POp(dist.irecv, tensor, peer) for peer, tensor in receives]
            batch += [dist.P2POp(dist.isend, tensor, peer) for peer, tensor in sends]
            for work in dist.batch_isend_irecv(batch):
                work.wait()
            return
        gloo = self._group.gloo
        pending = []
        try:
            for peer, tensor in receives:
                pending.append((peer, gloo.recv([tensor], peer, 0)))
            for peer, tensor in sends:
                pending.append((peer, gloo.send([tensor], peer, 0)))
            for peer, work in pending:  # noqa: B007
                work.wait()
        except RuntimeError as error:
            raise PeerError(
                f"The connection to process {peer} was lost. See its output."
            ) from error

    def channel(self, slices: list[range], rows: list[int], device: torch.device) -> Channel:
        if device.type == "cuda":
            # NCCL's first call must come from every process, also one that owns no bytes.
            dist.all_reduce(torch.zeros(1, device=device))
        return _NetworkChannel(self, slices, rows, device)


class _NetworkChannel(Channel):
    def __init__(
        self, network: Network, slices: list[range], rows: list[int], device: torch.device
    ) -> None:
        def zeros(size: int, count: int) -> list[torch.Tensor]:
            return [torch.zeros(size, dtype=torch.uint8, device=device) for _ in range(count)]

        own = slices[network.rank]
        mine = zeros(slices[-1].stop, rows[network.rank])
        received = {peer: zeros(len(own), rows[peer]) for peer in network.peers}
        inbox = [
            part
            for rank in range(network.size)
            for part in (received[rank] if rank in received else [cut(row, own) for row in mine])
        ]
        super().__init__(mine, inbox, [cut(mine[0], part) for part in slices])
        self._network = network
        self._sends = [(peer, cut(row, slices[peer])) for peer in network.peers for row in mine]
        self._receives = [(peer, part) for peer, parts in received.items() for part in parts]

    def collect(self) -> None:
        self._network.transfer(self._sends, self._receives)

    def publish(self) -> None:
        peers, own = self._network.peers, self.results[self._network.rank]
        self._network.transfer(
            [(peer, own) for peer in peers], [(peer, self.results[peer]) for peer in peers]
        )
