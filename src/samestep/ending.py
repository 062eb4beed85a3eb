"""Ends a session once: after its `with` block, or else when Python exits."""

import atexit
import os
import sys
import traceback
from collections.abc import Callable

from samestep import statuses
from samestep.errors import SamestepError, report


class Ending:
    def __init__(self, close: Callable[[BaseException | None, bool], None]) -> None:
        """`close` takes the error that ends the script, if any, and whether Python is exiting."""
        self.has_come = False
        self._close = close
        self._pid, self._earlier_error = os.getpid(), getattr(sys, "last_value", None)
        atexit.register(self._at_exit)

    def after_block(self, error: BaseException | None) -> None:
        self._end(None if isinstance(error, SystemExit) and not error.code else error, False)

    def _end(self, error: BaseException | None, at_exit: bool) -> None:
        if not self.has_come and os.getpid() == self._pid:  # a forked child doesn't own the run
            self.has_come = True
            atexit.unregister(self._at_exit)
            self._close(error, at_exit)

    def _at_exit(self) -> None:
        try:
            uncaught = getattr(sys, "last_value", None)
            self._end(None if uncaught is self._earlier_error else uncaught, True)
        except Exception as error:
            # Python would print this and still exit with 0.
            report(
                error if isinstance(error, SamestepError) else SamestepError(traceback.format_exc())
            )
            sys.stdout.flush()
            os._exit(statuses.FAILED)
