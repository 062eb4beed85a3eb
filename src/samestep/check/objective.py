"""Whether the lanes train what one lane would on the whole batch, and if not, the evidence why."""

import math
from typing import Any, NamedTuple

from samestep.check.trials import CheckedScript, Trial

SAME, NOT_COMPARED, BY_DESIGN, ANOTHER = "same", "not compared", "by design", "another"
STATE = "state"
# What samestep has itself said about the objective, in the order in which it explains one.
TOPICS = "the objective", "a dropped gradient"
_TITLE = "one lane on the whole batch"
_CALLS = 3
# The most that rounding does to a gradient, relative to its norm. A GPU may use TF32.
_ROUNDING, _ROUNDING_ON_GPU, _ROUNDING_IN_16_BITS = 1e-3, 1e-2, 5e-2


class Finding(NamedTuple):
    outcome: str
    lines: list[str]


class _Gap(NamedTuple):
    """One call, with the script's lanes and with one."""

    ours: dict[str, Any]
    theirs: dict[str, Any]
    distance: float
    # The parameter that differs most, and the ratio of its two gradients' norms.
    parameter: str
    ratio: float

    @property
    def tolerance(self) -> float:
        if self.ours["has_16_bits"]:
            return _ROUNDING_IN_16_BITS
        return _ROUNDING_ON_GPU if self.ours["is_on_gpu"] else _ROUNDING


def compare(script: CheckedScript, notices: dict[str, str]) -> Finding:
    lanes = script.run("lanes", for_objective=True, calls=_CALLS)
    whole = script.run("one lane", for_objective=True, calls=_CALLS, lanes=1)
    theirs = {row["call"]: row for row in whole.of_kind("gradient")}
    gaps = [
        _gap(lanes, row, whole, theirs[row["call"]])
        for row in lanes.of_kind("gradient")
        if theirs.get(row["call"], {}).get("weights") == row["weights"]
    ]
    if not gaps:
        why = "the first weights depend on the lanes" if theirs else "the script doesn't run so"
        return Finding(NOT_COMPARED, [f"{_TITLE}: not compared, since {why}"])
    gap = max(gaps, key=lambda each: each.distance / each.tolerance)
    lines = [f"{_TITLE}: the gradient differs by {gap.distance:.1e} (relative)"]
    if gap.distance < gap.tolerance:
        outcome, lines[0] = SAME, f"{lines[0]}, which is rounding"
    else:
        outcome, cause = _cause(gap, {**lanes.notices, **notices})
        lines.append(f"  {cause}")
    if names := _of_one_lane(gaps):
        outcome = STATE if outcome == SAME else outcome
        lines.append(
            f"  {_listed(names)}: fn leaves other values there than on the whole batch. Lane 0's "
            "are kept, as rank 0's are under DDP. For the whole batch's, sum over the lanes with "
            "samestep.all_reduce."
        )
    for why, names in gaps[0].ours["layers"].items():
        if names:
            lines.append(f"  {_listed(names)}: these {why}, and were switched off for this")
    return Finding(outcome, lines)


def _listed(names: list[str]) -> str:
    return ", ".join(names[:6]) + " and more" * (len(names) > 6)


def _of_one_lane(gaps: list[_Gap]) -> list[str]:
    """The tensors that the call has written, and whose norms then depend on the lanes."""
    found = {
        name: None
        for gap in gaps
        if not gap.ours["draws"] and gap.ours["rows"] == gap.theirs["rows"]
        for name, norm in gap.ours["written"].items()
        if not math.isclose(norm, gap.theirs["written"].get(name, 0), rel_tol=gap.tolerance)
    }
    return list(found)


def _gap(lanes: Trial, ours: dict[str, Any], whole: Trial, theirs: dict[str, Any]) -> _Gap:
    import numpy as np
    from safetensors.numpy import load_file

    def norm(values: Any) -> float:
        return math.sqrt(np.square(values, dtype=np.float64).sum())

    first, second = (load_file(t.folder / f"{ours['call']}.safetensors") for t in (lanes, whole))
    gaps = {name: norm(first.get(name, 0) - second.get(name, 0)) for name in first | second}
    size = math.hypot(*map(norm, second.values())) or math.hypot(*map(norm, first.values()))
    name = max(gaps, key=gaps.__getitem__)
    ratio = norm(first.get(name, 0)) / (norm(second.get(name, 0)) or math.nan)
    return _Gap(ours, theirs, math.hypot(*gaps.values()) / size if size else 0.0, name, ratio)


def _cause(gap: _Gap, notices: dict[str, str]) -> tuple[str, str]:
    ours, theirs = gap.ours, gap.theirs

    def is_near(first: float, second: float) -> bool:
        return math.isclose(first, second, rel_tol=gap.tolerance)

    if topic := next((each for each in TOPICS if each in notices), None):
        return ANOTHER, f"Cause: {notices[topic]}"
    if ours["draws"]:
        return NOT_COMPARED, "fn draws random numbers that the check can't switch off"
    if ours["rows"] != theirs["rows"]:
        return NOT_COMPARED, (
            "the parts aren't slices of the whole batch, as when collate_fn pads, mixes or draws, "
            "or with split='lanes'"
        )
    if is_near(ours["loss"] * ours["lanes"], theirs["loss"]) and theirs["loss"]:
        return ANOTHER, (
            f"Cause: the loss is 1/{ours['lanes']} of the whole batch's, so it is a sum. Return "
            "samestep.Sum(loss), or a mean."
        )
    if ours["loss_scale"] > 1 and is_near(gap.ratio * ours["loss_scale"], 1):
        return ANOTHER, (
            f"Cause: the gradient of {gap.parameter} is too small by the loss scale of fp16. A "
            "backward function makes it without regard to the incoming gradient. Add that term "
            "to the loss, or use precision='bf16'."
        )
    if ours["has_collectives"]:
        return BY_DESIGN, "the model has collectives, and on ranks it would differ likewise"
    if math.isclose(ours["loss"], theirs["loss"], rel_tol=gap.tolerance / 100):
        return ANOTHER, (
            f"The losses agree, and the gradient of {gap.parameter} differs most. Look for what "
            "sees one lane in place of the batch: a statistic over samples, as in normalised "
            "advantages (use the loader's transform), or a hook or backward function that isn't "
            "linear (do that to .grad after run.backward)."
        )
    return ANOTHER, (
        f"The loss of step {ours['step']} is {ours['loss']:.6g} against {theirs['loss']:.6g}, so "
        "it is no mean over independent samples. A mean over other things needs "
        "samestep.Mean(value, count), and a loss that compares samples needs samestep.all_gather."
    )
