"""Randomness as a function of position, so that no generator's state has to be saved."""

import ctypes
import functools
import hashlib
import random
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np
import torch

_MASK = (1 << 64) - 1
CPU = torch.device("cpu")
GENERATORS = "torch's", "NumPy's", "Python's", "the GPU's"


def derive(key: int, *numbers: int) -> int:
    """A 64-bit key that depends on `key` and on each number in turn (SplitMix64's mixer)."""
    for number in numbers:
        key = (key + (number + 1) * 0x9E3779B97F4A7C15) & _MASK
        key = ((key ^ (key >> 30)) * 0xBF58476D1CE4E5B9) & _MASK
        key = ((key ^ (key >> 27)) * 0x94D049BB133111EB) & _MASK
        key ^= key >> 31
    return key


def named(key: int, name: str) -> int:
    """A key for the purpose `name`, unrelated to those for other purposes."""
    text = f"{key}:{name}".encode(errors="backslashreplace")
    return int.from_bytes(hashlib.blake2b(text, digest_size=8).digest(), "little")


def seed_all(key: int, device: torch.device = CPU) -> None:
    """Seeds torch, NumPy and `random`."""
    # torch.manual_seed visits every backend, which costs more than a small model's update.
    torch.default_generator.manual_seed(key)
    if device is not CPU and device.type != "cpu":
        # A model may span several GPUs, whose numbers on this host must not affect their draws.
        generators = torch.get_device_module(device).default_generators
        for offset, generator in enumerate(generators[device.index :]):
            generator.manual_seed(derive(key, offset))
    # torch's CPU generator and NumPy's are the same twister, and each takes 32 bits. They get
    # different halves of the key, or they would draw the same numbers.
    np.random.seed(key >> 32)
    random.seed(key)


def seed_process(key: int) -> None:
    """Like `seed_all`, and also every device, without starting any."""
    torch.manual_seed(key)
    seed_all(key)


class RandomState:
    """The state of the generators that `seed_all` seeds."""

    def __init__(self, device: torch.device = CPU) -> None:
        self._device = device
        self._torch = torch.get_rng_state()
        self._module = None if device.type == "cpu" else torch.get_device_module(device)
        self._on_device = self._module.get_rng_state(device) if self._module else self._torch
        self._numpy = np.random.get_state(legacy=False)
        words = self._numpy["state"]
        if "key" in words:
            # NumPy reads the words back one at a time, ten times as fast from a list.
            words["key"] = words["key"].tolist()
        self._python = random.getstate()

    def restore(self) -> None:
        torch.set_rng_state(self._torch)
        if self._module:
            self._module.set_rng_state(self._on_device, self._device)
        np.random.set_state(self._numpy)
        random.setstate(self._python)

    def state_dict(self) -> list[Any]:
        return [self._torch, self._on_device, self._numpy, self._python]

    def load_state_dict(self, state: list[Any]) -> None:
        self._torch, self._on_device, self._numpy, self._python = state


# The words of Python's generator, which follow the object's header. `getstate` makes 625 integers.
_PYTHON = vars(random)["seed"].__self__
_PYTHON_WORDS = (ctypes.c_uint32 * 625).from_address(id(_PYTHON) + object.__basicsize__)


@functools.lru_cache(maxsize=1)
def _words_of(source: np.random.MT19937) -> Any:
    """`get_state` is fifty times as slow."""
    return (ctypes.c_uint32 * 625).from_address(source.ctypes.state_address)


def checksums(device: torch.device) -> list[int]:
    """One for each generator in `GENERATORS` that this device has."""
    source, state = np.random.get_bit_generator(), torch.default_generator.get_state()  # type: ignore[attr-defined]
    is_twister = isinstance(source, np.random.MT19937)
    found = [
        zlib.crc32((ctypes.c_char * state.nbytes).from_address(state.data_ptr())),
        zlib.crc32(_words_of(source) if is_twister else repr(source.state).encode()),
        zlib.crc32(_PYTHON_WORDS),
    ]
    if device.type != "cpu":
        found.append(zlib.crc32(torch.get_device_module(device).get_rng_state(device).numpy()))
    return found


@contextmanager
def preserved(device: torch.device = CPU) -> Iterator[None]:
    """Hides the block's seeding and draws from the code around it."""
    state = RandomState(device)
    try:
        yield
    finally:
        state.restore()
