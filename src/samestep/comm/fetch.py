"""Brings tensors from the device to the host, and waits only when they are read."""

from collections.abc import Sequence

import torch

from samestep.comm import wire


class Fetch:
    def __init__(self, lists: Sequence[Sequence[torch.Tensor]], device: torch.device) -> None:
        self._lists = [list(tensors) for tensors in lists]
        there = [each for tensors in lists for each in tensors if not each.is_cpu]
        self._listing, packed = wire.pack(there, device) if there else ("", None)
        if packed is not None:
            self._copy = packed.to("cpu", non_blocking=True)
            self._arrived = torch.get_device_module(device).current_stream(device).record_event()

    def wait(self) -> list[list[torch.Tensor]]:
        if not self._listing:
            return self._lists
        self._arrived.synchronize()
        copies = iter(wire.unpack(self._listing, self._copy))
        return [[each if each.is_cpu else next(copies) for each in some] for some in self._lists]
