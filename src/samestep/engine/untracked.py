"""Finds a module that `fn` writes though it isn't tracked, as a loss with a running centre is."""

import inspect
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from itertools import chain
from typing import Any

from torch import nn

from samestep.base.digests import has_signs, signs_of_writes
from samestep.base.errors import notice_once
from samestep.data.reachable import reachable

# So many of a function's first calls are watched.
CALLS = 3


@contextmanager
def watching(fn: Callable[[Any], Any], tracked: Sequence[nn.Module]) -> Iterator[None]:
    """It sees the modules that `fn` names. A hook on all modules would recompile compiled ones."""
    known, named = set(map(id, tracked)), reachable([fn, inspect.unwrap(fn)])
    modules = [e for e in named if issubclass(type(e), nn.Module) and id(e) not in known]
    before = _signs(modules, tracked)
    yield
    for (module, name), sign in _signs(modules, tracked).items():
        if before.get((module, name), sign) != sign:
            notice_once(
                "an untracked module",
                f"fn writes {name}, and that module isn't tracked. So a process's lanes share it, "
                "the processes differ in it, and a resume loses it. Pass the module to run.track.",
            )


def _signs(modules: list[nn.Module], tracked: Sequence[nn.Module]) -> dict[tuple[int, str], Any]:
    known = {id(t) for each in tracked for t in chain(each.parameters(False), each.buffers(False))}
    return {
        (id(module), f"{type(module).__name__}.{name}"): signs_of_writes(tensor)
        for module in modules
        for name, tensor in chain(module.named_parameters(), module.named_buffers())
        if id(tensor) not in known and has_signs(tensor)
    }
