"""What a loader needs of a dataset."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Generator
from typing import Any


class Source(ABC):
    """Makes the batches of any pass, from any place in it."""

    # What fixes the order of the samples. A resume refuses a change to these.
    settings: dict[str, Any]
    # Batches in a pass, if that is known.
    length: int | None

    @abstractmethod
    def batches(
        self, key: int, number: int, start: int
    ) -> Generator[tuple[int, Callable[[], list[Any]], Callable[[], Any], Any], None, None]:
        """For each batch: its size, what reads its parts and its whole, and its sample indices."""
