"""What `fn` may return as its loss, and how a lane's loss counts in the whole batch's."""

import dataclasses
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import torch

from samestep import _torch
from samestep.errors import SamestepError
from samestep.metrics import Mean, Sum, count_of
from samestep.scalars import Scalar

# By the part's samples, by a count of its own, or added up as it is.
BY_SAMPLES, BY_COUNT, SUMMED = "a plain loss", "a Mean", "a Sum"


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
        targets = [each.count for each in _torch.terms_of(returned) if each.counts_targets]
        returned = Mean(returned, targets[0]) if len(targets) == 1 else returned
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


def denominators(loss: Loss, samples: int, tensors: list[torch.Tensor]) -> list[Any]:
    """The part's samples, and what each term of a plain loss was divided by: None for a bare sum.

    One that lies on a GPU is appended to `tensors`, and stands here as its position in a list.
    """
    found: list[Any] = [samples]
    for term in _torch.terms_of(loss.value) if loss.kind == BY_SAMPLES else ():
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
            if None not in (ours, theirs) and ours != theirs and ours * other_size != theirs * size:
                return (
                    f"the loss is a mean over {ours:g} things in lane {first} and {theirs:g} in "
                    f"lane {lane}, but the lanes count by their samples. That trains another "
                    "objective than the whole batch's mean. Return samestep.Mean(loss, count), "
                    "or a Hugging Face model's whole output."
                )
    return None
