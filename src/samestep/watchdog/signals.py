"""Turns SIGTERM, SIGUSR1 and a first Ctrl-C into a request to save and stop."""

import faulthandler
import functools
import os
import signal
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any, NoReturn

from samestep.base import sites, statuses
from samestep.base.errors import notice
from samestep.watchdog.activity import stacks

_OURS = signal.SIGTERM, signal.SIGUSR1, signal.SIGINT
# The run whose handlers are in place, and each forking thread's mask.
_installed: list["Signals"] = []
_masks: dict[int, Any] = {}


class Signals:
    def __init__(self) -> None:
        # The signal that asked this process to stop, and the one that all processes know of.
        self.received = self.agreed = 0
        # Whether the script is in a loop, with something to save; and whether it has trained.
        self.is_busy = self.training = False
        self.has_stopped = False
        # What has asked for the stop, if no signal has.
        self._cause = ""
        self._is_saving = self._interrupted = self._is_passed_on = False
        self._previous: dict[int, Any] = {}
        self._closed = threading.Event()
        self._pipe: tuple[int, int] | None = None

    def install(self, speak: bool, timeout_s: float, progress: Callable[[], int]) -> None:
        """After SIGTERM, the process ends when `progress` has stood still for `timeout_s`."""
        self._speak = speak
        if threading.current_thread() is not threading.main_thread():
            return
        _watch_forks()
        self._closed.clear()
        _installed.append(self)
        for number in _OURS:
            self._previous[number] = signal.signal(number, self._handle)
        # Python runs a handler only when a call into C returns. faulthandler's runs at once.
        self._pipe = os.pipe()
        os.set_blocking(self._pipe[1], False)
        faulthandler.register(signal.SIGTERM, self._pipe[1], all_threads=False, chain=True)
        arguments = self._pipe[0], timeout_s, progress
        self._thread = threading.Thread(
            target=self._end_if_stuck, args=arguments, name="samestep signals", daemon=True
        )
        self._thread.start()

    def _handle(self, number: int, _: object) -> None:
        if number == signal.SIGINT:
            # Before the first step there is nothing to save.
            if self._interrupted or not (self.training and self.is_busy):
                raise KeyboardInterrupt
            self._interrupted = True
            if self._speak:
                os.write(2, b"\nsamestep: saving after this step; Ctrl-C again quits at once.\n")
        self.received = number
        if not (self.is_busy or self._is_saving):
            self.obey()

    def ask_to_stop(self, cause: str) -> None:
        """Every process calls this. The run saves and stops as it would after SIGTERM."""
        self.received, self._cause = signal.SIGTERM, cause

    @property
    def cause(self) -> str:
        return self._cause or signal.Signals(self.agreed).name

    @contextmanager
    def saving(self) -> Iterator[None]:
        """A signal waits for the end of this block."""
        self._is_saving = True
        try:
            yield
        finally:
            self._is_saving = False

    def obey(self) -> None:
        """With nothing left to save: calls the script's own handler, or else ends the script."""
        number, self.received = self.received, 0
        if not number:
            return
        handler = self._previous.get(number)
        self._is_passed_on = callable(handler) or handler == signal.SIG_IGN
        if callable(handler):
            handler(number, None)
        elif not self._is_passed_on:
            self.has_stopped = True
            if self._speak:
                notice(f"stopped by {signal.Signals(number).name}, with nothing left to save.")
            raise SystemExit(statuses.STOPPED)

    def stop(self) -> NoReturn:
        """The run has done what the signal asked for."""
        self.has_stopped, self.is_busy, self.received, self._is_passed_on = True, False, 0, True
        raise SystemExit(statuses.STOPPED)

    def _end_if_stuck(self, pipe: int, timeout_s: float, progress: Callable[[], int]) -> None:
        while os.read(pipe, 1 << 16):
            seen = None
            while seen != progress() or self._is_saving:
                seen = progress()
                if self._closed.wait(timeout_s):
                    return
            is_obeyed = self._is_passed_on and not self.received
            if not is_obeyed and signal.getsignal(signal.SIGTERM) == self._handle:
                frame = stacks()[threading.main_thread().ident or 0]
                notice(
                    f"stopped by SIGTERM without a save, since the script has been at "
                    f"{sites.describe(sites.find(frame))} for {timeout_s:.0f} s. The same command "
                    "goes on from the last checkpoint. To wait longer, pass timeout_s to Run."
                )
                os._exit(statuses.STOPPED)

    def restore(self, is_child: bool = False) -> None:
        """A handler that the script has set since stays."""
        if self not in _installed or not self._pipe:
            return
        _installed.remove(self)
        faulthandler.unregister(signal.SIGTERM)
        for number, previous in self._previous.items():
            now = signal.getsignal(number)
            signal.signal(number, (previous if now == self._handle else now) or signal.SIG_DFL)
        os.close(self._pipe[1])
        if not is_child:
            self._closed.set()
            self._thread.join(0.1)  # a forked child may have yet to close its end
        os.close(self._pipe[0])


@functools.cache
def _watch_forks() -> None:
    """A child gets the script's own handlers. Python would forget a signal that came sooner."""

    def block() -> None:
        if _installed:
            _masks[threading.get_ident()] = signal.pthread_sigmask(signal.SIG_BLOCK, _OURS)

    def unblock() -> None:
        if (mask := _masks.pop(threading.get_ident(), None)) is not None:
            signal.pthread_sigmask(signal.SIG_SETMASK, mask)

    def in_child() -> None:
        for each in _installed[::-1]:
            each.restore(is_child=True)
        unblock()

    os.register_at_fork(before=block, after_in_parent=unblock, after_in_child=in_child)
