"""A clock for deadlines. It uses the standard library alone, since the daemon has one too."""

import time

_LONGEST_GAP_S = 1.0


class RunningClock:
    """Seconds in which this process ran, without a pause by Ctrl-Z or a laptop's lid.

    A gap between two readings counts as a second at most, so read it more often than that.
    """

    def __init__(self) -> None:
        self._elapsed_s, self._read_at = 0.0, time.monotonic()

    def now(self) -> float:
        before, self._read_at = self._read_at, time.monotonic()
        self._elapsed_s += min(self._read_at - before, _LONGEST_GAP_S)
        return self._elapsed_s
