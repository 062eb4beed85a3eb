"""Tells whether the function of a `LambdaLR` was edited, though a checkpoint can't hold one.

A function may count its calls, or read a variable that the loop changes. So it is never called
unless its code or what it reads is new. Then it must give the factors that it gave in training.
"""

import inspect
import math
import zlib
from collections.abc import Iterator
from contextlib import suppress
from functools import partial
from types import CodeType, FunctionType, MethodType, ModuleType
from typing import Any

from torch.optim.lr_scheduler import LambdaLR

from samestep.base import compat

_DEPTH = 6


def _inner(scheduler: Any) -> list[LambdaLR]:
    if isinstance(scheduler, LambdaLR):
        return [scheduler]
    return [found for each in compat.schedulers_in(scheduler) for found in _inner(each)]


def _parts(value: Any, names: set[str]) -> list[Any]:
    """What a function that has `names` in its code can reach from `value`."""
    if isinstance(value, FunctionType):
        parts = [value.__code__, value.__defaults__, [*(value.__kwdefaults__ or {}).values()]]
        for cell in value.__closure__ or ():
            with suppress(ValueError):  # a variable that is set further down
                parts.append(cell.cell_contents)
        return [*parts, *map(value.__globals__.get, sorted(_names(value.__code__)))]
    if isinstance(value, CodeType):
        return [value.co_code, *value.co_consts, *value.co_names]
    if isinstance(value, partial):
        return [value.func, value.args, [*value.keywords.values()]]
    if isinstance(value, MethodType):
        return [value.__func__, value.__self__]
    if isinstance(value, list | tuple):
        return list(value)
    if isinstance(value, dict):
        return list(map(value.get, sorted(names)))
    if type(value).__module__.startswith(("samestep.run", "torch.")):
        return []
    known = vars(value) if isinstance(value, ModuleType) else dir(value)
    parts = [inspect.getattr_static(type(value), "__call__", None)]
    for name in sorted(names.intersection(known)):
        with suppress(Exception):  # a property of the script's
            parts.append(getattr(value, name))
    return parts


def _names(code: CodeType) -> set[str]:
    """Of globals, attributes and keys."""
    inner = [_names(each) for each in code.co_consts if isinstance(each, CodeType)]
    return {*code.co_names, *(each for each in code.co_consts if type(each) is str)}.union(*inner)


def _inputs(value: Any, names: set[str], seen: dict[int, Any], depth: int) -> Iterator[str]:
    if isinstance(value, int | float | str | bytes | None):
        yield repr(value)
    elif id(value) not in seen and depth < _DEPTH:
        seen[id(value)] = value
        for each in (value, getattr(value, "__func__", None), vars(type(value)).get("__call__")):
            names = names | _names(each.__code__) if isinstance(each, FunctionType) else names
        for each in _parts(value, names):
            yield from _inputs(each, names, seen, depth + 1)


class RateFunctions:
    """Those of one tracked scheduler, which may hold other schedulers."""

    def __init__(self, scheduler: Any, state: dict[str, Any]) -> None:
        """`state` is `run.state`, which a resume has restored already."""
        self.schedulers = _inner(scheduler)
        self._checksum = 0
        for each in self.schedulers:
            for text in _inputs(each.lr_lambdas, set(), {id(state): state}, 0):
                self._checksum = zlib.crc32(text.encode(), self._checksum)
        # For each scheduler, the groups' factors at one step in each power of two.
        self._factors: list[dict[int, list[float]]] = [{} for _ in self.schedulers]

    def note(self) -> None:
        """Before a step of training."""
        for scheduler, factors in zip(self.schedulers, self._factors, strict=True):
            if (step := scheduler.last_epoch) > 0 and not step & (step - 1) and step not in factors:
                factors[step] = _last_factors(scheduler)

    def saved(self) -> dict[str, Any]:
        return {"checksum": self._checksum, "factors": [[*each.items()] for each in self._factors]}

    def compare(self, saved: dict[str, Any] | None) -> str:
        """After the scheduler is restored: how its function differs from the saved run's."""
        before = saved["factors"] if saved else []
        self._factors = [dict(each) for each in before] + self._factors[len(before) :]
        del self._factors[len(self.schedulers) :]
        if saved and saved["checksum"] == self._checksum:
            return ""
        for scheduler, factors in zip(self.schedulers, self._factors, strict=True):
            last = {scheduler.last_epoch: _last_factors(scheduler)}
            for step, olds in (last | factors).items() if scheduler.last_epoch > 0 else ():
                groups = zip(scheduler.base_lrs, olds, scheduler.lr_lambdas, strict=False)
                for base, old, function in groups:
                    was, now = float(base) * old, float(base * function(step))
                    if not math.isclose(was, now, rel_tol=1e-6):
                        factors.clear()
                        return (
                            f"the function gave a rate of {was:.6g} at its step {step}, and now "
                            f"gives {now:.6g}"
                        )
        return ""


def _last_factors(scheduler: LambdaLR) -> list[float]:
    pairs = zip(scheduler.get_last_lr(), scheduler.base_lrs, strict=False)
    return [float(rate / base) if base else 0.0 for rate, base in pairs]
