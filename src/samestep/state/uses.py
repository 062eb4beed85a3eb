"""Hears when the script uses a tracked model's tensors, or a tracked optimizer.

It is on only between `run.track` and the first loop, so no step pays for it.
"""

import functools
import os
import sys
import weakref
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
from torch import nn
from torch.optim import Optimizer
from torch.overrides import TorchFunctionMode

from samestep.base import compat, patches, sites

# What a tensor can be asked without giving its values away.
_ABOUT_THE_FORM = frozenset(
    {"numel", "nelement", "size", "dim", "ndimension", "element_size", "stride", "get_device"}
    | {"is_floating_point", "is_complex", "is_contiguous", "__len__", "__hash__"}
)
_PROPERTIES_WITH_VALUES = frozenset({"data", "T", "mT", "H", "mH", "real", "imag"})


def _tensors_in(values: Iterable[Any]) -> Iterator[torch.Tensor]:
    for each in values:
        if isinstance(each, torch.Tensor):
            yield each
        elif type(each) in (list, tuple):
            yield from _tensors_in(each)


def _takes_values(function: Any) -> bool:
    name = getattr(function, "__name__", "")
    if name == "__get__":
        return getattr(function.__self__, "__name__", "") in _PROPERTIES_WITH_VALUES
    return name not in _ABOUT_THE_FORM


class _Operations(TorchFunctionMode):
    def __init__(self, hear: Callable[[Iterable[object]], None]) -> None:
        super().__init__()
        self._hear = hear

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if not torch.compiler.is_compiling() and _takes_values(func):
            self._hear(_tensors_in([*args, *kwargs.values()]))
        return func(*args, **kwargs)


class UseWatcher:
    """`on_use` gets the names of the objects, just before the script uses them."""

    def __init__(self, on_use: Callable[[set[str]], None]) -> None:
        self._on_use, self._mode = on_use, _Operations(self._hear)
        # By id: each watched tensor, module or optimizer, and the names that it is tracked under.
        self._watched: dict[int, tuple[object, set[str]]] = {}
        self._patches: ExitStack | None = None
        self._pauses, self._is_hearing = 0, False

    def watch(self, objects: dict[str, Any]) -> None:
        """These take the place of all that was watched."""
        self._watched = {}
        for name, value in objects.items():
            parts: list[object] = [value] * isinstance(value, Optimizer)
            if isinstance(value, nn.Module):
                parts = [*value.modules(), *value.parameters(), *value.buffers()]
            for each in parts:
                self._watched.setdefault(id(each), (each, set()))[1].add(name)
        _in_this_process().add(self)
        self._start()

    def _start(self) -> None:
        if self._patches or self._pauses or not self._watched:
            return
        self._patches = stack = ExitStack()
        call, last_rate = patches.MODULE_CALL.original(), patches.LAST_RATE.original()
        compile_ = self.paused()(patches.COMPILE.original())

        def call_module(module: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
            if torch.compiler.is_compiling():
                return call(module, *args, **kwargs)
            with self._calling(module, [*args, *kwargs.values()]):
                return call(module, *args, **kwargs)

        def get_last_lr(scheduler: Any) -> Any:
            self._hear([getattr(scheduler, "optimizer", None)])
            return last_rate(scheduler)

        fields = map(self._field, patches.OPTIMIZER_FIELDS.names)
        stack.enter_context(patches.OPTIMIZER_FIELDS.apply(*fields))
        stack.enter_context(patches.MODULE_CALL.apply(call_module))
        stack.enter_context(patches.COMPILE.apply(compile_))
        stack.enter_context(patches.LAST_RATE.apply(get_last_lr))
        compat.add_function_mode(self._mode)
        stack.callback(compat.remove_function_mode, self._mode)

    def _stop(self) -> None:
        if stack := self._patches:
            self._patches = None
            stack.close()

    def close(self) -> None:
        self._stop()
        self._watched, self._on_use = {}, lambda names: None

    @contextmanager
    def paused(self) -> Iterator[None]:
        """In this block torch is as it would be without the watch."""
        self._pauses += 1
        self._stop()
        try:
            yield
        finally:
            self._pauses -= 1
            self._start()

    def _hear(self, used: Iterable[object]) -> None:
        found = () if self._is_hearing else filter(None, map(self._watched.get, map(id, used)))
        if names := {name for _, names in found for name in names}:
            self._is_hearing = True  # to restore an object is to use it
            try:
                self._on_use(names)
            finally:
                self._is_hearing = False

    @contextmanager
    def _calling(self, module: nn.Module, arguments: list[Any]) -> Iterator[None]:
        """Under any function mode, attention leaves its fused path and rounds otherwise."""
        if id(module) in self._watched or compat.uncompiled(module) is not module:
            with self.paused():
                self._hear([*module.modules(), *_tensors_in(arguments)])
                yield
            return
        # It may call a watched one, or share a weight with it.
        was_on = compat.remove_function_mode(self._mode)
        try:
            self._hear([*module.parameters(recurse=False), *_tensors_in(arguments)])
            yield
        finally:
            if was_on and self._patches:
                compat.add_function_mode(self._mode)

    def _field(self, name: str) -> property:
        def get(optimizer: Optimizer) -> Any:
            if not torch.compiler.is_compiling() and not sites.is_ours(sys._getframe(1)):
                self._hear([optimizer])
            try:
                return vars(optimizer)[name]
            except KeyError:
                raise AttributeError(name) from None

        def put(optimizer: Optimizer, value: Any) -> None:
            self._hear([optimizer])
            vars(optimizer)[name] = value

        return property(get, put)


@functools.cache
def _in_this_process() -> weakref.WeakSet[UseWatcher]:
    """A loader's worker that is forked for a preview may live as long as the run."""

    def close_all() -> None:
        for each in watches:
            each.close()

    watches: weakref.WeakSet[UseWatcher] = weakref.WeakSet()
    os.register_at_fork(after_in_child=close_all)
    return watches
