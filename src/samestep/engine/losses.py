"""What `fn` may return as its loss, and how a lane's loss counts in the whole batch's."""

import dataclasses
import math
import sys
import threading
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from functools import partial
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F

from samestep.base import compat, patches
from samestep.base.errors import SamestepError
from samestep.base.scalars import Scalar
from samestep.lanes.lane import Running
from samestep.metrics import Mean, Sum, count_of

# By the part's samples, by a count of its own, or added up as it is.
BY_SAMPLES, BY_COUNT, SUMMED = "a plain loss", "a Mean", "a Sum"

# For a loss of one term, and of several.
_FIXES = (
    "Return samestep.Mean(loss, count), or a Hugging Face model's whole output.",
    "samestep.Mean(loss, count) weights all terms alike. To weight one, multiply it by "
    "count / samestep.all_reduce(count.float(), 'mean').",
)


class Loss(NamedTuple):
    """A mean over `count` things. There is no value if the host knows that the count is 0."""

    value: torch.Tensor | None
    count: Scalar
    metrics: Mapping[str, Any]
    kind: str = BY_SAMPLES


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
_cross_entropy = F.cross_entropy


def _counting(input: Any, target: Any, *others: Any, **options: Any) -> Any:
    loss = _cross_entropy(input, target, *others, **options)
    if not torch.compiler.is_compiling() and (found := _counted.averaged) is not None:
        given = dict(zip(("weight", "size_average", "ignore_index"), others, strict=False))
        given |= options
        if given.get("reduction", "mean") == "mean" and not target.is_floating_point():
            found.append((loss, partial(_count, target, given)))
        found.has_sum |= given.get("reduction") == "sum"
    return loss


@contextmanager
def counting_targets(always: bool = False) -> Iterator[None]:
    """For `averaging`. An evaluation builds no graph in which to find what a loss is a mean of."""
    global _cross_entropy
    if F.cross_entropy is _counting or not (always or "transformers" in sys.modules):
        yield
        return
    _cross_entropy = F.cross_entropy
    with patches.CROSS_ENTROPY.apply(_counting):
        yield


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


def scores_of(fn: Callable[[Any], Any], part: Any) -> Any:
    """What an evaluation's `fn` returns. A model's output counts its tokens, as in training."""
    with averaging() as averaged:
        scores = fn(part)
    if is_model_output(scores):
        scores = scalars_of(scores)
        if "loss" in scores and len(averaged) == 1:
            scores["loss"] = Mean(scores["loss"], averaged[0][1]())
    return scores


def with_targets(loss: Any, unless_divided: bool = False) -> Any:
    """A loss with one cross entropy in it counts by that one's targets.

    With `unless_divided` not if it also has a sum that the script has divided by its own count.
    """
    terms = compat.terms_of(loss)
    targets = [each.count for each in terms if each.counts_targets]
    is_divided = any(torch.is_tensor(each.count) and not each.counts_targets for each in terms)
    return (
        Mean(loss, targets[0])
        if len(targets) == 1 and not (is_divided and unless_divided)
        else loss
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
        returned = with_targets(returned)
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
