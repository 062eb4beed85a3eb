"""Knows a run's data again, if its end or its stop has left the trace no step to compare."""

from contextlib import suppress
from typing import Any

from samestep.base import seeds
from samestep.data.batch import Source
from samestep.data.reachable import signature


class Recognizer:
    """It is made when training begins, with what `saved` gave at the last start.

    The fingerprint is of the run's first start. It counts only if the data was still that at the
    end: one that the loop changes, as for a curriculum, says nothing about the next start.
    """

    def __init__(self, source: Source, saved: list[Any] | None) -> None:
        self._source = source
        self._fingerprint: Any
        self._fingerprint, is_steady = saved or (None, False)
        self.has_changed = is_steady and self._matches() is False
        if self.has_changed or not saved:
            self._fingerprint = source.fingerprint()
        self._signature = signature(source.roots)

    def saved(self, is_end: bool) -> list[Any] | None:
        if self._fingerprint is None:
            self._fingerprint = self._source.first_read
        if self._fingerprint is None:
            return None
        is_steady = is_end and signature(self._source.roots) == self._signature and self._matches()
        return [self._fingerprint, bool(is_steady)]

    def _matches(self) -> bool | None:
        with suppress(Exception), seeds.preserved():  # the loop may have yet to set the dataset up
            return self._source.matches(self._fingerprint)
        return None
