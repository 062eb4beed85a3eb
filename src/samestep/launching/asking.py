"""Calls to the store on the first host, which may have frozen or died without a word.

Such a call then blocks in C++ for as long as TCP keeps trying, and no signal handler runs. So a
thread makes it, and is left behind if no answer comes.
"""

import threading
from collections.abc import Callable
from concurrent.futures import Future, wait
from typing import Any, TypeVar

import torch.distributed as dist

from samestep.comm.clock import RunningClock

T = TypeVar("T")


class SilenceError(RuntimeError):
    """It is of the type that the store raises when its host has closed the connection."""


class Asker:
    def __init__(self) -> None:
        self._clock = RunningClock()
        self._unanswered: tuple[Future[Any], float] | None = None
        self._closed_at: float | None = None

    @property
    def silent_s(self) -> float:
        """For how long a call that was left behind has had no answer, or the line been closed."""
        now = self._clock.now()
        if self._closed_at is not None:
            return now - self._closed_at
        return (
            now - self._unanswered[1] if self._unanswered and not self._unanswered[0].done() else 0
        )

    def ask(self, call: Callable[[], T], patience_s: float) -> T:
        """The time since a call that is still unanswered counts too."""
        if self._closed_at is not None:  # each further call would print a C++ stack
            raise dist.DistNetworkError
        while self._unanswered and self.silent_s:
            if self.silent_s > patience_s:
                raise SilenceError
            wait([self._unanswered[0]], 0.1)
        answer: Future[T] = Future()

        def make() -> None:
            try:
                answer.set_result(call())
            except BaseException as error:
                answer.set_exception(error)

        self._unanswered = answer, self._clock.now()
        threading.Thread(target=make, name="samestep store", daemon=True).start()
        while not wait([answer], 0.1).done:
            if self.silent_s > patience_s:
                raise SilenceError
        if isinstance(answer.exception(), dist.DistNetworkError):
            self._closed_at = self._clock.now()
        return answer.result()
