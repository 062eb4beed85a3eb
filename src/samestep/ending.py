"""Ends a session once: after its `with` block, before the next `Run`, or when Python exits."""

import atexit
import ctypes
import os
import sys
import threading
import traceback
from typing import Any, ClassVar, NoReturn

from samestep.base import statuses
from samestep.base.errors import SamestepError, report
from samestep.session import Session


class Ending:
    _open: ClassVar[list["Ending"]] = []

    def __init__(self, session: Session) -> None:
        self.cause = ""
        self._session = session
        self._pid, self._earlier_error = os.getpid(), getattr(sys, "last_value", None)
        self._open.append(self)
        atexit.register(self._at_exit)
        # Python doesn't tell an exit handler the status.
        self._exit = sys.exit
        if session.checkpoints:
            sys.exit = self._note_status

    @property
    def has_come(self) -> bool:
        return bool(self.cause)

    def _note_status(self, status: Any = None, /) -> NoReturn:
        state = self._session.train_state
        # Inside a loop, a plain exit is the script's way to leave it, as a `break` is.
        state.exits_well = not status
        state.failed |= bool(status)
        self._exit(status)

    @classmethod
    def end_the_last(cls) -> None:
        for each in cls._open[::-1]:
            each._end(each._uncaught(), "the process had made another Run", at_exit=False)

    def after_block(self, error: BaseException | None) -> None:
        if isinstance(error, SystemExit) and not error.code:
            error, self._session.train_state.failed = None, False
        self._end(error, "the run's `with` block had ended", at_exit=False)

    def _uncaught(self) -> BaseException | None:
        """In a notebook, that of a cell."""
        error = getattr(sys, "last_value", None)
        return None if error is self._earlier_error else error

    def _end(self, error: BaseException | None, cause: str, at_exit: bool) -> None:
        if not self.has_come and os.getpid() == self._pid:  # a forked child doesn't own the run
            self.cause, self._earlier_error = cause, None
            self._open.remove(self)
            atexit.unregister(self._at_exit)
            if sys.exit == self._note_status:
                sys.exit = self._exit
            self._session.close(error, at_exit)

    def _at_exit(self) -> None:
        try:
            self._end(self._uncaught(), "the run had ended", at_exit=True)
        except Exception as error:
            # Python would print this and still exit with 0.
            report(
                error if isinstance(error, SamestepError) else SamestepError(traceback.format_exc())
            )
            _fail_after_exit_handlers()


def _fail_after_exit_handlers() -> None:
    """Python's handlers can't set the status. One of the C library's runs after them, and can."""
    sys.stdout.flush()
    if threading.main_thread().is_alive():  # they are being run by hand, so no `exit` follows
        os._exit(statuses.FAILED)
    libc = ctypes.CDLL(None)
    libc["__cxa_atexit"](libc["_exit"], ctypes.c_void_p(statuses.FAILED), None)
