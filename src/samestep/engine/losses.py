"""What `fn` may return as its loss, and how a lane's loss counts in the whole batch's."""

import dataclasses
import math
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import torch

from samestep.base import compat
from samestep.base.errors import SamestepError
from samestep.base.scalars import Scalar
from samestep.base.targets import Averaged
from samestep.lanes.lane import Running, current
from samestep.metrics import Mean, Sum, count_of

# By the part's samples, by the share of their targets that count, by a count of its own, or added
# up as it is.
BY_SAMPLES, BY_SHARE, BY_COUNT, SUMMED = "a plain loss", "a cross entropy", "a Mean", "a Sum"
# By its targets, where those aren't one for each sample.
BY_TARGETS = "a cross entropy alone"

# For a loss of one term, and of several.
_FIXES = (
    "Return samestep.Mean(loss, count).",
    "samestep.Mean(loss, count) weights all terms alike. To weight one, multiply it by "
    "count / samestep.all_reduce(count.float(), 'mean').",
)


class LaneLoss(NamedTuple):
    """A mean over `count` things. There is no value if the host knows that the count is 0."""

    value: torch.Tensor | None
    count: Scalar
    metrics: Mapping[str, Any]
    kind: str = BY_SAMPLES
    # The targets for each sample, where `count` is in samples and so needs them to be equally many.
    width: float | None = None


def is_model_output(value: object) -> bool:
    """Hugging Face's outputs are both."""
    return isinstance(value, Mapping) and dataclasses.is_dataclass(value)


def scalars_of(output: Mapping[str, Any]) -> dict[str, Any]:
    """Logits and caches are no metrics."""
    return {name: v for name, v in output.items() if isinstance(v, torch.Tensor) and not v.dim()}


def scores_of(values: Any, averaged: Averaged, samples: int) -> Any:
    """An evaluation's metrics, with each cross entropy and the loss counted as in training."""
    if is_output := is_model_output(values):
        values = scalars_of(values)
    if not averaged or not isinstance(values, Mapping):
        return values
    found = {**values}
    for name, value in values.items():
        if name == "loss" and is_output and len(averaged) == 1 and not averaged.has_sum:
            found[name] = Mean(value, averaged[0][1]())
        elif isinstance(value, float) or _may_be_one(name, value, averaged):
            found[name] = Mean(value, averaged.count_of(value, samples))
    return found


def _may_be_one(name: str, value: Any, averaged: Averaged) -> bool:
    """To compare every metric with every cross entropy would cost a GPU kernels."""
    if not isinstance(value, torch.Tensor) or value.dim():
        return False
    return name == "loss" or any(value.data_ptr() == loss.data_ptr() for loss, _ in averaged)


def _cross_entropy_in(loss: Any, is_output: bool = False) -> compat.Term | None:
    """The one by whose targets a loss counts, unless the script has weighted it itself.

    A lane has one weight, so only a loss with no other term can be the whole batch's by it.
    """
    try:
        terms = compat.terms_of(loss)
    except RuntimeError:  # the graph has been used, as the backward pass will say
        return None
    if is_output:
        terms = [each for each in terms if each.targets]
    if len(terms) != 1 or not (term := terms[0]).targets:
        return None
    running = current.running
    return None if term.has_factor and running and running.has_reduced_a_number else term


def with_targets(loss: Any, is_output: bool = False) -> Any:
    """A `Mean` over the targets of its cross entropy, if it is one."""
    return Mean(loss, term.count) if (term := _cross_entropy_in(loss, is_output)) else loss


def counted(loss: LaneLoss, running: Running, is_stacked: bool | None) -> LaneLoss:
    """A plain loss that is a cross entropy counts by its targets.

    In a stacked batch that count is given in samples. Where no target is ignored, the lanes then
    need no weights. Under a framework `is_stacked` is None.
    """
    is_alone = running.filled == 1 and is_stacked is not None
    if loss.kind != BY_SAMPLES or is_alone or not (term := _cross_entropy_in(loss.value)):
        return loss
    value, samples, metrics, _, _ = loss
    if not term.count.is_cpu:
        count = term.count.double()
    elif not (count := float(term.count)):
        return LaneLoss(None, 0.0, metrics, "")
    if not is_stacked:
        return LaneLoss(value, count, metrics, BY_COUNT if term.targets == samples else BY_TARGETS)
    return LaneLoss(
        value, count * samples / term.targets, metrics, BY_SHARE, term.targets / samples
    )


def require_one_unit(kinds: Mapping[str, int]) -> None:
    """Of the lanes' losses. It has a lane for each."""
    if len(kinds) > 1 and (SUMMED in kinds or {BY_TARGETS, BY_SAMPLES} <= kinds.keys()):
        listing = " and ".join(f"{kind} in lane {lane}" for kind, lane in kinds.items())
        raise SamestepError(
            f"fn returned {listing}. Return a Sum in every lane, or in none."
            if SUMMED in kinds
            else f"The loss is {listing}, so one counts by its targets and one by its samples. "
            "Return samestep.Mean(loss, count) in every lane, or use `samestep run --ranks`."
        )


def require_one_width(widths: Mapping[float | None, int]) -> None:
    """Of the lanes' losses. It has a lane for each."""
    if len(found := {k: v for k, v in widths.items() if k}) > 1:
        (first, lane), (other, other_lane), *_ = found.items()
        raise SamestepError(
            f"The cross entropy has {first:g} targets for each sample in lane {lane}, and "
            f"{other:g} in lane {other_lane}. If you select the targets, give the others the "
            "label -100 instead, or return samestep.Mean(loss, number_of_targets)."
        )


def read_loss(returned: Any, samples: int) -> LaneLoss:
    if type(returned) is torch.Tensor and not returned.shape and samples:  # the usual case
        return LaneLoss(returned, float(samples), {})
    metrics: Mapping[str, Any] = {}
    if is_output := is_model_output(returned):
        returned = scalars_of(returned)
    if isinstance(returned, Mapping):
        if "loss" not in returned and is_output:
            raise SamestepError("fn returned a model's output with no loss. Pass it the labels.")
        if "loss" not in returned:
            raise SamestepError(
                f"fn returned a dict with the keys {list(returned)}. Add the loss under 'loss'."
            )
        metrics = {name: value for name, value in returned.items() if name != "loss"}
        returned = returned["loss"]
    if is_output:
        returned = with_targets(returned, is_output)
    count: Scalar = float(samples)
    kind = BY_SAMPLES
    if isinstance(returned, Sum):
        if returned.dim is not None:
            raise SamestepError("A Sum that is the loss adds up all its elements. Leave dim out.")
        value, count, kind = returned.value, 1.0, SUMMED
        returned = value.sum() if isinstance(value, torch.Tensor) else value
    elif isinstance(returned, Mean):
        returned, count, kind = returned.value, count_of("loss", returned), BY_COUNT
        if not isinstance(returned, torch.Tensor):
            count = float(count)  # a placeholder, as in Mean(0.0, mask.sum()), needs a count of 0
    if returned is None or (isinstance(count, float) and not count):
        return LaneLoss(None, 0.0, metrics, "")
    if not isinstance(returned, torch.Tensor) or returned.numel() != 1:
        shape = f" of shape {list(returned.shape)}" if isinstance(returned, torch.Tensor) else ""
        raise SamestepError(
            f"fn returned a {type(returned).__name__}{shape} as its loss. Return the mean over "
            "the part as a tensor (without .item()), samestep.Mean(mean, count), "
            "samestep.Sum(losses), a dict with 'loss', or None."
        )
    return LaneLoss(returned, count, metrics, kind)


def denominators(loss: LaneLoss, running: Running) -> list[Any]:
    """The part's samples, and what each term of a plain loss is divided by: None for a bare sum."""
    terms = compat.terms_of(loss.value) if loss.kind == BY_SAMPLES else []
    # With collectives, one that is scaled may be so by a count from all lanes.
    known = [e for e in terms if e is not compat.UNKNOWN_TERM]
    counts = [e.count for e in known if not (e.is_scaled and running.has_collectives)]
    return [loss.count, *(None if each is None else float(each) for each in counts)]


def remark_on(lanes: Sequence[tuple[int, list[Any]]]) -> str | None:
    """From each lane's `denominators`: why their mean isn't the whole batch's loss."""
    (first, (size, *terms)), *others = lanes
    if terms and all(each is None for each in terms) and others:
        return (
            "the loss is a sum over the part, and the lanes' losses are averaged, so its size "
            "depends on `lanes`. Return samestep.Sum(loss) for the whole batch's sum, or a mean."
        )
    for lane, (other_size, *other_terms) in others:
        pairs = zip(terms, other_terms, strict=True) if len(terms) == len(other_terms) else ()
        for ours, theirs in pairs:
            if None in (ours, theirs) or ours == theirs:
                continue
            if not math.isclose(ours * other_size, theirs * size, rel_tol=1e-6):
                return (
                    f"the loss is a mean over {ours:g} things in lane {first} and {theirs:g} in "
                    f"lane {lane}, but the lanes count by their samples. That trains another "
                    f"objective than the whole batch's mean. {_FIXES[len(terms) > 1]}"
                )
    return None
