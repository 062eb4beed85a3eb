"""Finds out whether the script has drawn random numbers."""

import random

import numpy as np
import torch

from samestep import seeds


def has_drawn(key: int, device: torch.device) -> bool:
    """Whether any generator has moved since it was seeded with `key`. It leaves them moved."""

    def next_numbers() -> list[float]:
        tensors = [torch.rand(1, device=each).item() for each in ("cpu", device)]
        return [*tensors, np.random.random(), random.random()]

    now = next_numbers()
    seeds.seed_all(key, device)
    return now != next_numbers()
