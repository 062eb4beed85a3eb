"""Names samestep's calls in `torch.profiler`, at almost no cost while none is running."""

import functools
from collections.abc import Callable
from typing import ParamSpec, TypeVar

import torch

from samestep import _torch

P = ParamSpec("P")
R = TypeVar("R")


def named(name: str) -> Callable[[Callable[P, R]], Callable[P, R]]:
    def decorate(function: Callable[P, R]) -> Callable[P, R]:
        @functools.wraps(function)
        def call(*arguments: P.args, **options: P.kwargs) -> R:
            if not _torch.is_profiling():
                return function(*arguments, **options)
            with torch.profiler.record_function(name):
                return function(*arguments, **options)

        return call

    return decorate
