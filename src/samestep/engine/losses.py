"""What `fn` may return as its loss, and how a lane's loss counts in the whole batch's."""

import dataclasses
import math
import threading
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from functools import partial
from typing import Any, NamedTuple

import torch

from samestep.base import compat, patches
from samestep.base.errors import SamestepError
from samestep.base.scalars import Scalar
from samestep.lanes.lane import Running, current
from samestep.metrics import Mean, Sum, count_of

# By the part's samples, by the share of their targets that count, by a count of its own, or added
# up as it is.
BY_SAMPLES, BY_SHARE, BY_COUNT, SUMMED = "a plain loss", "a cross entropy", "a Mean", "a Sum"
_MEAN, _SUM = 1, 2  # torch's numbers for the reductions

# For a loss of one term, and of several.
_FIXES = (
    "Return samestep.Mean(loss, count).",
    "samestep.Mean(loss, count) weights all terms alike. To weight one, multiply it by "
    "count / samestep.all_reduce(count.float(), 'mean').",
)


class Loss(NamedTuple):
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


class Averaged(list[tuple[torch.Tensor, Callable[[], torch.Tensor]]]):
    """Each cross entropy that a lane has averaged, with a way to count its targets."""

    has_sum = False  # whether it has also summed one


class _Counted(threading.local):
    averaged: Averaged | None = None


_counted = _Counted()


def _counting(plain: Callable[..., Any]) -> Callable[..., Any]:
    """For the kernels that torch's functions call, however the script has imported those."""

    def counting(input: Any, target: Any, *others: Any, **options: Any) -> Any:
        loss = plain(input, target, *others, **options)
        if not torch.compiler.is_compiling() and (found := _counted.averaged) is not None:
            given = dict(zip(("weight", "reduction", "ignore_index"), others, strict=False))
            given |= options
            if given.get("reduction", _MEAN) == _MEAN and not target.is_floating_point():
                found.append((loss, partial(_count, target, given)))
            found.has_sum |= given.get("reduction") == _SUM
        return loss

    return counting


_COUNTING = [
    _counting(getattr(patches.CROSS_ENTROPY.owner, e)) for e in patches.CROSS_ENTROPY.names
]


def counting_targets() -> patches.Applied:
    """For `averaging`. An evaluation builds no graph in which to find what a loss is a mean of."""
    return patches.CROSS_ENTROPY.apply(*_COUNTING)


@contextmanager
def averaging() -> Iterator[Averaged]:
    """In a lane."""
    _counted.averaged = found = Averaged()
    try:
        yield found
    finally:
        _counted.averaged = None


def _count(target: torch.Tensor, given: dict[str, Any]) -> torch.Tensor:
    kept: torch.Tensor = target != given.get("ignore_index", -100)
    return (kept if given.get("weight") is None else kept * given["weight"][target * kept]).sum()


def scores_of(values: Any, averaged: Averaged) -> Any:
    """An evaluation's metrics, with each cross entropy and the loss counted as in training."""
    if is_model_output(values):
        values = scalars_of(values)
    if not averaged or not isinstance(values, Mapping):
        return values
    found = {**values}
    for name, value in values.items():
        if isinstance(value, float) or (isinstance(value, torch.Tensor) and not value.dim()):
            counts = [count for loss, count in averaged if _is_from(value, loss)]
            if name == "loss" and len(averaged) == 1 and not averaged.has_sum:
                counts = [averaged[0][1]]
            found[name] = Mean(value, counts[0]()) if counts else value
    return found


def _is_from(value: Any, loss: torch.Tensor) -> bool:
    """Whether it is the loss, its `detach()` or its `item()`."""
    if isinstance(value, float):
        return value == (number := loss.item()) or (math.isnan(value) and math.isnan(number))
    return bool(value.data_ptr() == loss.data_ptr())


def _cross_entropy_in(loss: Any, is_output: bool = False) -> compat.Term | None:
    """The one by whose targets a loss counts, unless the script has weighted its terms itself."""
    try:
        terms = compat.terms_of(loss)
    except RuntimeError:  # the graph has been used, as the backward pass will say
        return None
    if len(terms) == 1 and not terms[0].has_factor:
        return terms[0] if terms[0].targets else None
    found = [each for each in terms if each.targets]
    is_divided = any(torch.is_tensor(each.count) and not each.targets for each in terms)
    if len(found) != 1 or (is_divided and not is_output):
        return None
    running = current.running
    return None if found[0].has_factor and running and running.has_reduced_a_number else found[0]


def with_targets(loss: Any, is_output: bool = False) -> Any:
    """A `Mean` over the targets of its cross entropy, if it has one."""
    return Mean(loss, term.count) if (term := _cross_entropy_in(loss, is_output)) else loss


def counted(loss: Loss, running: Running, is_stacked: bool) -> Loss:
    """A plain loss with one cross entropy in it counts by that one's targets.

    In a stacked batch that count is given in samples. Where no target is ignored, the lanes then
    need no weights.
    """
    if (
        loss.kind != BY_SAMPLES
        or running.filled == 1
        or not (term := _cross_entropy_in(loss.value))
    ):
        return loss
    value, _, metrics, _, _ = loss
    samples = running.lane.size
    count = term.count.item() if term.count.is_cpu else term.count.double()
    if isinstance(count, float) and not count:
        return Loss(None, 0.0, metrics, "")
    if not is_stacked:
        return Loss(value, count, metrics, BY_COUNT)
    return Loss(value, count * samples / term.targets, metrics, BY_SHARE, term.targets / samples)


def require_one_width(widths: Mapping[float | None, int]) -> None:
    """Of the lanes' losses. It has a lane for each."""
    if len(found := {k: v for k, v in widths.items() if k}) > 1:
        (first, lane), (other, other_lane), *_ = found.items()
        raise SamestepError(
            f"The cross entropy has {first:g} targets for each sample in lane {lane}, and "
            f"{other:g} in lane {other_lane}. If you select the targets, give the others the "
            "label -100 instead, or return samestep.Mean(loss, number_of_targets)."
        )


def read_loss(returned: Any, samples: int) -> Loss:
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
        return Loss(None, 0.0, metrics, "")
    if not isinstance(returned, torch.Tensor) or returned.numel() != 1:
        shape = f" of shape {list(returned.shape)}" if isinstance(returned, torch.Tensor) else ""
        raise SamestepError(
            f"fn returned a {type(returned).__name__}{shape} as its loss. Return the mean over "
            "the part as a tensor (without .item()), samestep.Mean(mean, count), "
            "samestep.Sum(losses), a dict with 'loss', or None."
        )
    return Loss(returned, count, metrics, kind)


def is_inspected(call: int) -> bool:
    """Whether this call's losses are searched for what they are means of."""
    return call <= 16 or call % 64 == 0


def denominators(loss: Loss, running: Running, tensors: list[torch.Tensor]) -> list[Any]:
    """The part's samples, and what each term of a plain loss was divided by: None for a bare sum.

    One that lies on a GPU is appended to `tensors`, and stands here as its position in a list.
    """
    found: list[Any] = [running.lane.size]
    for term in compat.terms_of(loss.value) if loss.kind == BY_SAMPLES else ():
        if term.is_scaled and running.has_collectives:
            continue  # perhaps by a count from all lanes
        if isinstance(count := term.count, torch.Tensor) and not count.is_cpu:
            tensors.append(count)
            found.append([len(tensors) - 1])
        else:
            found.append(None if count is None else float(count))
    return found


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
