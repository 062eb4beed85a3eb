"""The transport of a process that has no others."""

import torch

from samestep.transport.base import Channel, Message, Route, Transport


class Alone(Transport):
    name = "alone"

    def __init__(self) -> None:
        super().__init__(rank=0, size=1)

    def _exchange(self, message: Message) -> list[Message]:
        return [message]

    def channel(
        self, slices: list[range], rows: list[int], device: torch.device, route: Route | None = None
    ) -> Channel:
        size = slices[0].stop
        mine = [torch.zeros(size, dtype=torch.uint8, device=device) for _ in range(rows[0])]
        return Channel(mine, mine, mine[:1])
