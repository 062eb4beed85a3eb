"""The form of the tracked objects: their types, layers, hooks and dtypes, and not their values."""

import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from itertools import chain
from operator import attrgetter
from typing import Any

import torch
from torch import nn

from samestep.base import compat
from samestep.state.tracked import Tracked

_dtype = attrgetter("dtype")


class Form:
    """What only the script's own code can bring back. It is asked several times in each step."""

    def __init__(self, tracked: Tracked) -> None:
        self._tracked = tracked
        # Names that are tracked anew in each iteration of a loop.
        self.renewed: set[str] = set()
        self._tables: list[Any] = []
        self._members: list[Any] = []
        self._parameters: list[torch.Tensor] = []
        self._glance: object = None
        self._checksum = self._by_fn = 0

    def on_track(self, names: list[str], in_first_iteration: bool) -> None:
        self._glance = None
        if in_first_iteration:
            with self.ignoring_changes(before=self._checksum):
                self.renewed.update(names)

    def __call__(self) -> int:
        if self._look() != self._glance:
            self._describe()
        return self._checksum ^ self._by_fn

    @contextmanager
    def ignoring_changes(self, before: int | None = None) -> Iterator[None]:
        """Changes in this block leave the checksum as it is, since a resume restores them."""
        if before is None:
            self()
            before = self._checksum
        try:
            yield
        finally:
            self()
            self._by_fn ^= before ^ self._checksum

    def _look(self) -> object:
        members = list(map(id, chain.from_iterable(self._members)))
        return list(map(len, self._tables)), members, list(map(_dtype, self._parameters))

    def _describe(self) -> None:
        found: list[Any] = []
        self._tables, self._members, self._parameters = [], [], []
        for name, value in self._tracked.objects.items():
            if name in self.renewed:
                continue
            groups = getattr(value, "param_groups", [])
            found.append((name, type(value).__name__, [len(each["params"]) for each in groups[:1]]))
            for key, module in value.named_modules() if isinstance(value, nn.Module) else ():
                tables, parameters = compat.tables_of(module), compat.parameters_of(module)
                own = {k: p for k, p in parameters.items() if p is not None}
                shapes = [(k, p.shape, p.dtype) for k, p in own.items()]
                found.append((key, type(module).__name__, shapes, list(map(len, tables))))
                self._tables += tables
                self._parameters += own.values()
                if isinstance(parameters, dict):  # TorchScript's can't change
                    views = compat.children_of(module).values(), parameters.values()
                    self._members += filter(None, views)
        self._glance, self._checksum = self._look(), zlib.crc32(repr(found).encode())
