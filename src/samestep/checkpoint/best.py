"""Follows one metric, to keep the checkpoint at which it was best."""

import math
from collections.abc import Mapping
from typing import Any

from samestep.errors import SamestepError


class Best:
    def __init__(self, wanted: tuple[str, str] | None) -> None:
        if wanted is not None and (len(wanted) != 2 or wanted[1] not in ("max", "min")):
            raise SamestepError(
                f"best names a metric and a direction, as in ('test/accuracy', 'max'): {wanted!r}."
            )
        self._wanted = wanted
        # The best saved checkpoint: its metric, value and name.
        self.record: dict[str, Any] | None = None
        # A better value, and the number of training calls at which it was seen.
        self._better: tuple[float, int] | None = None
        self._newest: tuple[str, int] | None = None

    def observe(self, values: Mapping[str, Any], calls: int) -> None:
        if self._wanted is None or self._wanted[0] not in values:
            return
        metric, direction = self._wanted
        value, sign = float(values[metric]), 1 if direction == "max" else -1
        known = self.record["value"] if self.record and self.record["metric"] == metric else None
        if self._better and self.is_due(calls):
            known = self._better[0]
        if math.isfinite(value) and (known is None or sign * value > sign * known):
            self._better = value, calls
            # An evaluation at the top of an epoch is of the weights that have just been saved.
            if self._newest and self._newest[1] == calls:
                self.record = {"metric": metric, "value": value, "name": self._newest[0]}

    def forget_unsaved(self) -> None:
        self._better = None

    def is_due(self, calls: int) -> bool:
        return self._better is not None and self._better[1] == calls

    def saved(self, name: str, calls: int) -> None:
        if self._wanted and self._better and self.is_due(calls):
            self.record = {"metric": self._wanted[0], "value": self._better[0], "name": name}
        self._better, self._newest = None, (name, calls)
