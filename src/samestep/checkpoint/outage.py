"""Sees a run through a time in which its object store fails."""

import math
import threading
import time
from collections.abc import Callable
from pathlib import Path
from typing import TypeVar

from samestep.base.errors import SamestepError, notice
from samestep.checkpoint import stores

T = TypeVar("T")

# So long may a save stay unstored, before the run ends.
LIMIT_S = 1800.0
_FIRST_PAUSE_S, _LONGEST_PAUSE_S = 0.5, 5.0


class AbandonedError(Exception):
    """A newer save takes the place of the one that was being tried."""


class Outage:
    """Repeats a failed request, for as long as the limits allow."""

    def __init__(self, timeout_s: float, speaks: bool) -> None:
        self._timeout_s, self._speaks = timeout_s, speaks
        self._began: float | None = None
        self._deadline = math.inf
        # An outage is mentioned once, and again if a stop then comes.
        self._said: set[bool] = set()
        # Until the run has begun, a store that says no has been given a wrong name or key.
        self.run_has_begun = False
        # An outage in a save lasts until that is stored, however many requests succeed.
        self.save_is_unstored = False
        self.is_failing = self.has_given_up = False
        self.abandon = threading.Event()
        # The manager sets these: whether a signal has come, and what an end now would lose.
        self.is_stopping: Callable[[], bool] = bool
        self.loss: Callable[[], str] = str

    def retry(self, path: Path, request: Callable[[], T]) -> T:
        """`request` goes to `path`, and can be made twice."""
        pause_s = _FIRST_PAUSE_S
        while not self.abandon.is_set():
            try:
                found = request()
            except Exception as error:
                if not (stores.is_remote(path) and stores.is_failed_request(error)):
                    raise
                self._note_failure(path, error)
            else:
                self.is_failing = False
                if self._began is not None and not self.save_is_unstored:
                    self.end()
                return found
            self.abandon.wait(max(0, min(pause_s, self._deadline - time.monotonic())))
            pause_s = min(2 * pause_s, 1.0 if self.is_stopping() else _LONGEST_PAUSE_S)
        raise AbandonedError

    def _note_failure(self, path: Path, error: Exception) -> None:
        """It raises once there is no time left."""
        is_refusal = isinstance(error, PermissionError | FileNotFoundError)
        if not self.run_has_begun and (is_refusal or "Credential" in type(error).__name__):
            with stores.explained(path):
                raise error
        now, self.is_failing = time.monotonic(), True
        self._began = now if self._began is None else self._began
        self.hurry(LIMIT_S if self.run_has_begun and not self.is_stopping() else self._timeout_s)
        if now < self._deadline:
            self.mention(f"a request for {path} has failed ({stores.describe(error)})")
            return
        self.has_given_up = True
        raise SamestepError(
            f"Gave up on {path} after {now - self._began:,.0f} s ({stores.describe(error)}). "
            f"{self.loss()}Check the store, the keys and AWS_ENDPOINT_URL, then run the same "
            "command again."
        ) from None

    def mention(self, what: str) -> None:
        if self._speaks and (is_stopping := self.is_stopping()) not in self._said:
            self._said.add(is_stopping)
            left_s = min(LIMIT_S, self._deadline - time.monotonic())
            # A scheduler may kill the job before this one gives up.
            at_stake = f" If the run is killed first: {self.loss()}" * is_stopping
            notice(f"{what}. It is tried again for up to {left_s:,.0f} s.{at_stake}".rstrip())

    def hurry(self, patience_s: float) -> None:
        self._deadline = min(self._deadline, time.monotonic() + patience_s)

    def end(self) -> None:
        """All that was to be stored, or read, now is."""
        self._began, self._deadline = None, math.inf
        self.is_failing = self.save_is_unstored = False
        self._said.clear()
