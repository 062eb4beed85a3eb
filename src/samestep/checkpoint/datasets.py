"""Finds a loader whose dataset isn't the one that the checkpoint was trained on."""

from collections.abc import Mapping
from typing import Any

from samestep.data.recognizer import Recognizer
from samestep.position.loader import Loader, source_of
from samestep.position.state import TrainState
from samestep.trace.file import Trace


class Datasets:
    def __init__(self, position: TrainState, trace: Trace) -> None:
        self._position, self._trace = position, trace
        self._by_loader: dict[str, Recognizer] = {}
        # What the checkpoint has for each loader, until the first loop.
        self._saved: dict[str, Any] | None = {}

    def restore(self, saved: dict[str, Any]) -> None:
        self._saved = saved

    def look_at(self, loaders: Mapping[str, Loader]) -> None:
        """An outermost loop begins. Only the first one counts."""
        saved, self._saved = self._saved, None
        if saved is not None and self._trace.compares and not self._position.has_trained:
            self._by_loader = {
                name: Recognizer(source_of(each), saved.get(name)) for name, each in loaders.items()
            }

    def require_same(self) -> None:
        self._trace.require_no_refusal()
        for name, each in self._by_loader.items():
            if each.has_changed:
                each.has_changed = False
                self._trace.found_other_data(self._position.steps, name)

    def saved(self, is_end: bool) -> dict[str, Any]:
        """Those that have been trained on."""
        places = self._position.iterators.places
        return {k: each.saved(is_end) for k, each in self._by_loader.items() if places[k].passes}
