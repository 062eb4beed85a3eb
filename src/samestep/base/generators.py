"""Random generators that a script made itself: torch's, NumPy's and Python's."""

import random
from typing import Any

import numpy as np
import torch

KINDS = (torch.Generator, np.random.Generator, np.random.RandomState, random.Random)
# `seeds` looks after these.
_GLOBAL = [torch.default_generator, vars(np.random)["rand"].__self__, vars(random)["seed"].__self__]


def is_own(value: object) -> bool:
    if not isinstance(value, KINDS) or isinstance(value, random.SystemRandom):
        return False
    return not any(value is each for each in _GLOBAL)


def get_state(generator: Any) -> Any:
    if isinstance(generator, np.random.Generator):
        return generator.bit_generator.state
    return generator.getstate() if isinstance(generator, random.Random) else generator.get_state()


def set_state(generator: Any, state: Any) -> None:
    if isinstance(generator, np.random.Generator):
        generator.bit_generator.state = state
    elif isinstance(generator, random.Random):
        generator.setstate(state)
    else:
        generator.set_state(state)


def seed(generator: Any, key: int) -> None:
    """`key` has 64 bits."""
    if isinstance(generator, np.random.Generator):
        generator.bit_generator.state = type(generator.bit_generator)(key).state
    elif isinstance(generator, torch.Generator):
        generator.manual_seed(key)
    else:
        generator.seed(key if isinstance(generator, random.Random) else key >> 32)
