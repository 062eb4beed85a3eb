"""The transport of a process that has no others."""

import torch

from samestep.comm.base import Channel, Communicator, Message, Route, terms


class Alone(Communicator):
    name = "alone"

    def __init__(self) -> None:
        super().__init__(rank=0, size=1)

    def _exchange(self, message: Message) -> list[Message]:
        return [message]

    def channel(self, route: Route, device: torch.device) -> Channel:
        mine = [
            torch.zeros(route.row_bytes, dtype=torch.uint8, device=device)
            for _ in range(route.rows[0])
        ]
        return Channel(mine, terms(mine, route.buckets[0]), mine[:1])
