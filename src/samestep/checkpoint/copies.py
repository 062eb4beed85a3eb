"""Finds a copy of the weights that changes and isn't saved, such as a moving average.

It has no effect on what is tracked, so no comparison of that shows that a resume has lost it.
"""

import gc
import weakref
from collections.abc import Iterable, Iterator
from contextlib import suppress
from itertools import chain
from typing import Any

import torch
from torch import nn
from torch.optim import Optimizer

from samestep.base import compat
from samestep.base.digests import has_signs, signs_of_writes
from samestep.base.errors import notice_once
from samestep.data.reachable import reachable
from samestep.state.tracked import Tracked

TOPIC = "an untracked copy of the weights"


class Copies:
    """Make it at the first step. It watches the objects that could be tracked and aren't."""

    def __init__(self, tracked: Tracked) -> None:
        self._tracked = tracked
        self._watched: list[tuple[weakref.ref[Any], list[Any]]] = []
        for each, signs in self._signs(_with_a_state_dict()):
            with suppress(TypeError):  # it can't be referred to weakly
                self._watched.append((weakref.ref(each), signs))

    def _signs(self, candidates: list[Any]) -> Iterator[tuple[Any, list[Any]]]:
        """Each untracked one that has copies, with what changes when those are written."""
        modules = self._tracked.modules()
        own = _tensors_of(modules)
        shapes = {t.shape for t in own if t.requires_grad and not nn.parameter.is_lazy(t)}
        saved = {compat.storage_id(each) for each in own if has_signs(each)}
        # A tracked object is taken to save all that it holds.
        objects = self._tracked.objects.values()
        holders = [each for each in objects if not isinstance(each, nn.Module | Optimizer)]
        known = set(map(id, chain(objects, modules, reachable(holders))))
        for each in (each for each in candidates if id(each) not in known):
            is_module = isinstance(each, nn.Module)
            held = _tensors_of(each.modules()) if is_module else reachable([each])
            tensors = [t for t in held if issubclass(type(t), torch.Tensor) and has_signs(t)]
            copies = [t for t in tensors if t.shape in shapes and compat.storage_id(t) not in saved]
            if copies:
                yield each, list(map(signs_of_writes, copies))

    def mention(self) -> None:
        """At a save."""
        alive = [(each, signs) for ref, signs in self._watched if (each := ref()) is not None]
        before = {id(each): signs for each, signs in alive}
        for each, signs in self._signs([each for each, _ in alive]) if alive else ():
            if signs != before[id(each)]:
                notice_once(
                    TOPIC,
                    f"the script's {type(each).__name__} has a copy of the weights that changes, "
                    "as a moving average does. It isn't tracked, so a resume would lose it. Pass "
                    "it to run.track.",
                )


def _tensors_of(modules: Iterable[nn.Module]) -> list[torch.Tensor]:
    tables = (t for each in modules for t in (compat.parameters_of(each), compat.buffers_of(each)))
    return [tensor for table in tables for tensor in table.values() if tensor is not None]


def _with_a_state_dict() -> list[Any]:
    """Of modules, only the outermost. An untracked optimizer has a notice of its own."""
    live = gc.get_objects()
    kinds = {
        key
        for key, kind in {id(kind): kind for kind in map(type, live)}.items()
        if any("load_state_dict" in vars(each) for each in kind.__mro__)
        and not issubclass(kind, Optimizer)
        and not str(kind.__module__).startswith("samestep.")
    }
    found = [each for each in live if id(type(each)) in kinds]
    # A module that is still being built has no tables.
    found = [e for e in found if not isinstance(e, nn.Module) or compat.PARAMETERS in vars(e)]
    tables = (compat.children_of(each) for each in found if isinstance(each, nn.Module))
    inner = {id(child) for table in tables for child in table.values()}
    return [each for each in found if id(each) not in inner]
