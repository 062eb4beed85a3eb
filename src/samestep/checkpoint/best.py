"""Follows one metric, to keep the checkpoint at which it was best."""

import math
from collections.abc import Mapping
from typing import Any

from samestep.base.errors import SamestepError
from samestep.comm.communicator import Communicator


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
        # The newest checkpoint's name, and its number of training calls.
        self._newest: tuple[str, int] | None = None
        # Whether the metric comes from evaluations, not from rows; and whether there was any.
        self._is_evaluated = self.has_evaluated = False
        # All the metrics that have come, in order, for the notice of one that hasn't.
        self._names: dict[str, None] = {}
        # From `run.load` until the next step, figures are of weights that have been judged before.
        self.is_of_loaded_weights = False

    def restore(self, record: dict[str, Any] | None) -> None:
        self.record = record
        if record and self._wanted and record["metric"] == self._wanted[0]:
            self._is_evaluated = not record.get("logged")

    def observe(self, values: Mapping[str, Any], calls: int, is_logged: bool = False) -> None:
        """Every process sees an evaluation, and only the main one a row."""
        if self._wanted is None or self.is_of_loaded_weights:
            return
        metric, direction = self._wanted
        self.has_evaluated |= not is_logged
        self._names.update(dict.fromkeys(values))
        if values.get(metric) is None or (is_logged and self._is_evaluated):
            return
        if not (is_logged or self._is_evaluated):
            # The name is an evaluation's, so the rows so far had another figure, as of training.
            self._is_evaluated, self._better, self.record = True, None, None
        try:
            value, sign = float(values[metric]), 1 if direction == "max" else -1
        except (TypeError, ValueError, RuntimeError):
            raise SamestepError(
                f"best={self._wanted!r} needs one number, and {metric} is {values[metric]!r:.60}."
            ) from None
        known = self.record["value"] if self.record and self.record["metric"] == metric else None
        if self._better and self._better[1] == calls:
            known = self._better[0]
        if math.isfinite(value) and (known is None or sign * value > sign * known):
            self._better = value, calls

    @property
    def is_pending(self) -> bool:
        return self._better is not None

    def forget_unsaved(self) -> None:
        self._better = None

    def is_due(self, calls: int, comm: Communicator) -> bool:
        """Every process calls this, and learns whether the present weights are the best so far."""
        due = self._better is not None and self._better[1] == calls
        if self._wanted and not self._is_evaluated:
            due = comm.poll("a look at the best metric", due)[0]
        return due

    def adopt_newest(self, calls: int) -> None:
        """An evaluation at the top of an epoch is of the weights that have just been saved."""
        if self._newest and self._newest[1] == calls:
            self.saved(*self._newest)

    def saved(self, name: str, calls: int) -> None:
        if self._wanted and self._better and self._better[1] == calls:
            self.record = {"metric": self._wanted[0], "value": self._better[0], "name": name}
            self.record["logged"] = not self._is_evaluated
        self._better, self._newest = None, (name, calls)

    def absence(self) -> str:
        """Once: a notice, if the metric has never come."""
        if not self._wanted or self.record or self._wanted[0] in self._names:
            return ""
        names = ", ".join(name for name in self._names if name not in ("step", "epoch"))
        self._names[self._wanted[0]] = None
        return (
            f"best= names {self._wanted[0]!r}, which no evaluation or run.log has given so far. "
            f"They gave: {names or 'nothing'}."
        )
