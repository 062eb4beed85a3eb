"""Brings a call's figures from a GPU to the host, with one wait for all of them."""

from collections.abc import Sequence

import torch


def fetch(tensors: Sequence[torch.Tensor]) -> list[torch.Tensor]:
    copies = [tensor.to("cpu", non_blocking=True) for tensor in tensors]
    for device in {tensor.device for tensor in tensors if tensor.is_cuda}:
        torch.cuda.current_stream(device).synchronize()
    return copies
