"""Eval mode for all that an evaluation runs. A module that isn't tracked is found when it runs."""

from __future__ import annotations

import sys
import warnings
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from types import FrameType
from typing import Any

import torch
from torch import nn

from samestep.base import compat, patches
from samestep.base.errors import SamestepError
from samestep.lanes import scheduler
from samestep.lanes.lane import current


class _Modes:
    def __init__(self) -> None:
        # By id, since a torchmetrics object's hash changes with its state.
        self.before: dict[int, bool] = {}
        self._held: list[nn.Module] = []
        self._roots: list[nn.Module] = []

    def switch(self, root: nn.Module) -> None:
        """A module that is known already keeps its mode, which may be `fn`'s own choice."""
        inside = list(root.modules())
        known = [(each, each.training) for each in inside if id(each) in self.before]
        self.before = {id(each): each.training for each in inside} | self.before
        self._held += inside
        self._roots.append(root)
        root.eval()
        for module, mode in known:
            module.training = mode

    def restore(self) -> None:
        # A module may do more in train() than set its flag. That call reaches its children too,
        # so a child is visited after each of its parents.
        for root in self._roots:
            for _, module in root.named_modules(remove_duplicate=False):
                if module.training != self.before.get(id(module), module.training):
                    module.train(not module.training)


_open: list[_Modes] = []


def _before_forward(module: nn.Module, _: object) -> None:
    if torch.compiler.is_compiling() or not module.training:
        return
    if current.running and id(module) not in _open[-1].before:
        _open[-1].switch(_outermost(module))


def _outermost(module: nn.Module) -> nn.Module:
    """No hook sees a call such as `vae.encode(x)`, but the stack shows it."""
    frame: FrameType | None = sys._getframe(2)
    while frame and frame.f_code.co_filename != scheduler.__file__:
        owner = frame.f_locals.get("self")
        if isinstance(owner, nn.Module) and owner.training and id(owner) not in _open[-1].before:
            if "training" in frame.f_code.co_names:
                raise SamestepError(
                    f"{type(owner).__name__}.{frame.f_code.co_name} has begun in training mode. "
                    "Pass the module to run.track, or call its eval() before run.evaluate."
                )
            module = owner if any(each is module for each in owner.modules()) else module
        frame = frame.f_back
    return module


def _respecting(train: Callable[..., Any], modes: _Modes) -> Callable[..., Any]:
    """`fn` may ask for training mode, as Monte Carlo dropout does."""

    def noted(module: nn.Module, mode: bool = True) -> Any:
        if current.running and id(module) not in modes.before:
            modes.switch(module)
        return train(module, mode)

    return noted


@contextmanager
def evaluating(tracked: Sequence[nn.Module]) -> Iterator[None]:
    children = {id(child) for each in tracked for child in compat.children_of(each).values()}
    modes, train = _Modes(), nn.Module.train
    _open.append(modes)
    try:
        for root in (each for each in tracked if id(each) not in children):
            modes.switch(root)
        with (
            patches.MODULE_TRAIN.apply(_respecting(train, modes)),
            compat.hook_on_every_module(_before_forward),
            warnings.catch_warnings(),
        ):
            warnings.filterwarnings("ignore", "Using `torch.compile.module.` when there are global")
            yield
    finally:
        _open.pop().restore()
