"""Reads what `fn` returned for one lane."""

from collections.abc import Mapping
from typing import Any, NamedTuple

import torch

from samestep.errors import SamestepError
from samestep.metrics import Mean, count_of
from samestep.scalars import Scalar


class Loss(NamedTuple):
    """A mean over `count` things. There is no value if the host knows that the count is 0."""

    value: torch.Tensor | None
    count: Scalar
    metrics: Mapping[str, Any]


def read(returned: Any, samples: int) -> Loss:
    metrics: Mapping[str, Any] = {}
    if isinstance(returned, Mapping):
        if "loss" not in returned:
            raise SamestepError(
                f"fn returned a dict with the keys {list(returned)}. Add the loss under 'loss'."
            )
        metrics = {name: value for name, value in returned.items() if name != "loss"}
        returned = returned["loss"]
    count: Scalar = float(samples)
    if isinstance(returned, Mean):
        returned, count = returned.value, count_of("loss", returned)
        if not isinstance(returned, torch.Tensor):
            count = float(count)  # a placeholder, as in Mean(0.0, mask.sum()), needs a count of 0
    if returned is None or (isinstance(count, float) and not count):
        return Loss(None, 0.0, metrics)
    if not isinstance(returned, torch.Tensor) or returned.numel() != 1:
        shape = f" of shape {list(returned.shape)}" if isinstance(returned, torch.Tensor) else ""
        raise SamestepError(
            f"fn returned a {type(returned).__name__}{shape} as its loss. Return the mean over "
            "the part as a tensor (without .item()), samestep.Mean(mean, count), a dict with "
            "'loss', or None."
        )
    return Loss(returned, count, metrics)
