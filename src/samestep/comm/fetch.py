"""Brings tensors from the device to the host, and waits only when they are read."""

from collections.abc import Sequence

import torch

from samestep.comm import wire


class Fetch:
    def __init__(self, tensors: Sequence[torch.Tensor], device: torch.device) -> None:
        self._tensors = list(tensors)
        if there := [each for each in tensors if not each.is_cpu]:
            self._listing, packed = wire.pack(there, device)
            self._copy = packed.to("cpu", non_blocking=True)
            self._arrived = torch.get_device_module(device).current_stream(device).record_event()

    def wait(self) -> list[torch.Tensor]:
        if not all(each.is_cpu for each in self._tensors):
            self._arrived.synchronize()
            copies = iter(wire.unpack(self._listing, self._copy))
            self._tensors = [each if each.is_cpu else next(copies) for each in self._tensors]
        return self._tensors
