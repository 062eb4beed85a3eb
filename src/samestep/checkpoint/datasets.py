"""Knows a finished run's data again. Such a run has no step left that the trace could compare."""

from collections.abc import Mapping
from typing import Any

from samestep.position.loader import Loader, source_of
from samestep.position.state import TrainState


class Datasets:
    """A dataset is read for this when the run ends, and when a run that had ended starts again.

    One that the loop has changed, as for a curriculum, says nothing about the next start.
    """

    def __init__(self, loaders: Mapping[str, Loader], position: TrainState) -> None:
        self._loaders, self._position = loaders, position
        self._signatures: dict[str, Any] | None = None
        # By loader, the checkpoint's fingerprints; and those that have turned out to differ.
        self.saved: dict[str, int] = {}
        self._changed: list[str] = []

    def begin(self) -> None:
        """The script has come to its first loop."""
        if self._signatures is None:
            now = {
                k: source_of(each).fingerprint()
                for k, each in self._loaders.items()
                if k in self.saved
            }
            self._changed = [k for k, each in now.items() if each not in (None, self.saved[k])]
            self._signatures = {
                name: source_of(each).signature() for name, each in self._loaders.items()
            }

    def take_changed(self) -> list[str]:
        changed, self._changed = self._changed, []
        return changed

    def at_the_end(self) -> dict[str, int]:
        places, before = self._position.iterators.places, self._signatures or {}
        found = {
            name: source_of(loader).fingerprint()
            for name, loader in self._loaders.items()
            if name in before
            and places[name].passes
            and source_of(loader).signature() == before[name]
        }
        return {name: each for name, each in found.items() if each is not None}
