"""Finds the first thing that differs between two trials."""

from collections.abc import Iterator
from typing import Any, NamedTuple

from samestep.check.trials import Trial


class Difference(NamedTuple):
    step: int
    kind: str
    what: str


def _facts(trial: Trial) -> Iterator[tuple[tuple[int, int, int], str, str, Any]]:
    """Each recorded value, with a key that sorts them in the order in which they come about."""
    for row in trial.rows:
        call, lane = row.get("call", 0), row.get("lane", 0)
        if row["kind"] == "call":
            for name, value in row["weights"].items():
                yield (call, 0, 0), "weight", f"the weight {name}", value
            for name, value in row["settings"].items():
                yield (call, 1, 0), "setting", f"the optimizer's {name}", value
        elif row["kind"] == "part":
            yield (call, 2, lane), "batch", f"lane {lane}'s batch", row["digest"]
        elif row["kind"] == "lane":
            yield (call, 3, lane), "loss", f"lane {lane}'s loss", (row["loss"], row["count"])
            for name, value in row["gradients"].items():
                yield (call, 4, lane), "gradient", f"lane {lane}'s gradient of {name}", value


def first_difference(reference: Trial, other: Trial) -> Difference | None:
    """A value that one trial has and the other lacks differs too."""
    found: list[dict[tuple[Any, str, str], set[Any]]] = [{}, {}]
    for values, trial in zip(found, (reference, other), strict=True):
        for order, kind, what, value in _facts(trial):
            values.setdefault((order, kind, what), set()).add(value)
    steps = {
        row["call"]: row["step"] for trial in (other, reference) for row in trial.of_kind("call")
    }
    for key in sorted({**found[0], **found[1]}, key=lambda key: key[0]):
        if found[0].get(key) != found[1].get(key):
            (call, _, _), kind, what = key
            if key not in found[0] or key not in found[1]:
                return Difference(steps[call] + 1, "missing", f"{what}, which only one run has")
            # The weights at the start of a step are the outcome of the one before.
            return Difference(steps[call] + (kind != "weight"), kind, what)
    return None
