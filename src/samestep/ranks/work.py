"""What a call returns: a `Work`, and its future.

A future's callbacks run on the script's thread, at a place that timing can't move: at the end of
the backward pass in which they were added, or else at once. They may make calls of their own, as
DDP's communication hooks do, and those must come in one order on all ranks.
"""

from collections.abc import Callable
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist

from samestep.base import compat
from samestep.ranks.backend import Backend
from samestep.ranks.calls import RankCall


class Work(dist.Work):
    def __init__(
        self, backend: Backend, calls: list[RankCall], outputs: list[torch.Tensor]
    ) -> None:
        super().__init__()
        self._backend, self.calls, self._outputs = backend, calls, outputs

    def wait(self, timeout: timedelta | None = None) -> bool:
        for call in self.calls:
            self._backend.wait(call, timeout.total_seconds() if timeout else None)
        return True

    def synchronize(self) -> None:
        self.wait()

    block_current_stream = synchronize

    def is_completed(self) -> bool:
        return all(map(self._backend.poll, self.calls))

    def is_success(self) -> bool:
        return self.exception() is None

    def exception(self) -> Exception | None:
        return next((call.error for call in self.calls if call.error), None)

    def result(self) -> list[torch.Tensor]:
        self.wait()
        return self._outputs

    def get_future(self) -> "_Future":
        future = _Future(self.wait)
        self._settle(future, self.calls)
        # DDP waits for the future in C++, where the rank could give up no turn and hear no signal.
        if compat.in_backward():
            _after_backward(self.wait)
        return future

    def _settle(self, future: "_Future", calls: list[RankCall]) -> None:
        if calls:
            calls[0].when_done(lambda: self._settle(future, calls[1:]))
        elif error := self.exception():
            future.set_exception(error)
        else:
            future.set_result(self._outputs)


class Reception(Work):
    """Of a receive. `sources` has, by its channel's key, each possible sender's position."""

    sources: dict[int, int]

    def _source_rank(self) -> int:
        return self.sources[self.calls[0].channel.key]

    source_rank = _source_rank


class _Future(torch.futures.Future[Any]):
    def __init__(self, complete: Callable[[], Any], needs_result: bool = False) -> None:
        """`complete` waits for it; or if it `needs_result`, computes that."""
        super().__init__()
        self._complete: Callable[[], Any] | None = complete
        self._needs_result = needs_result

    def wait(self) -> Any:
        complete, self._complete = self._complete, None
        if complete:
            try:
                result = complete()
            except Exception as error:
                if self._needs_result:
                    self.set_exception(error)
                raise
            if self._needs_result:
                self.set_result(result)
        return super().wait()

    value = wait

    def then(self, callback: Callable[[Any], Any]) -> "_Future":
        def compute() -> Any:
            self.wait()
            return callback(self)

        following = _Future(compute, needs_result=True)
        _after_backward(following.wait)
        return following

    def add_done_callback(self, callback: Callable[[Any], None]) -> None:
        self.then(callback)


def _after_backward(action: Callable[[], object]) -> None:
    if not compat.queue_after_backward(action):
        action()
