"""Turns SIGTERM, SIGUSR1 and a first Ctrl-C into a request to save and stop."""

import os
import signal
import threading
from typing import Any


class Signals:
    def __init__(self) -> None:
        # The signal that asked this process to stop, and the one that all processes know of.
        self.received = self.agreed = 0
        self.training = self._interrupted = False
        self._pid = os.getpid()
        self._previous: dict[int, Any] = {}

    def install(self, speak: bool) -> None:
        self._speak = speak
        if threading.current_thread() is threading.main_thread():
            for number in (signal.SIGTERM, signal.SIGUSR1, signal.SIGINT):
                self._previous[number] = signal.signal(number, self._handle)

    def _handle(self, number: int, _: object) -> None:
        if os.getpid() != self._pid:
            # A forked child, such as a pool's worker, must still die when it is told to.
            self.restore()
            signal.raise_signal(number)
            return
        if number == signal.SIGINT:
            # Before the first step there is nothing to save.
            if self._interrupted or not self.training:
                raise KeyboardInterrupt
            self._interrupted = True
            if self._speak:
                os.write(2, b"\nsamestep: saving after this step; Ctrl-C again quits at once.\n")
        self.received = number

    def restore(self) -> None:
        while self._previous:
            number, handler = self._previous.popitem()
            signal.signal(number, signal.SIG_DFL if handler is None else handler)
