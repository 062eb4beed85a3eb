"""Reads what `fn` returned for one lane, and differentiates it."""

from collections.abc import Callable, Mapping
from contextlib import nullcontext
from typing import Any, NamedTuple

import torch
from torch.autograd.graph import _engine_run_backward

from samestep.errors import SamestepError
from samestep.lanes.lane import Running
from samestep.metrics import Mean, count_of
from samestep.parallel.accumulator import Gradients
from samestep.parallel.early import EarlySender
from samestep.step import reentrant

_UNWATCHED = nullcontext()
_Tensors = tuple[torch.Tensor, ...]


class Loss(NamedTuple):
    """A mean over `count` things. With a count of 0 there is no value."""

    value: torch.Tensor | None
    count: float  # type: ignore[assignment]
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
    count = float(samples)
    if isinstance(returned, Mean):
        returned, count = returned.value, count_of("loss", returned)
    if returned is None or not count:
        return Loss(None, 0.0, metrics)
    if not isinstance(returned, torch.Tensor) or returned.numel() != 1:
        shape = f" of shape {list(returned.shape)}" if isinstance(returned, torch.Tensor) else ""
        raise SamestepError(
            f"fn returned a {type(returned).__name__}{shape} as its loss. Return the mean over "
            "the part as a tensor (without .item()), samestep.Mean(mean, count), a dict with "
            "'loss', or None."
        )
    return Loss(returned, count, metrics)


def differentiate(
    loss: Loss,
    weight: float,
    parameters: list[torch.Tensor],
    running: Running,
    is_reentrant: Callable[[list[torch.Tensor]], bool],
    early: EarlySender | None = None,
) -> Gradients | None:
    """The gradient of `weight` times the loss, plus what other lanes' losses send this way."""
    roots = list(running.tokens.values())
    seeds = [torch.empty_like(token) for token in roots]
    tokens = len(roots)
    if loss.value is not None and loss.value.requires_grad:
        roots.append(loss.value)
        seeds.append(torch.full_like(loss.value, weight))
    if not roots:
        return None
    inputs = parameters if running.anchor is None else [*parameters, running.anchor]
    try:
        if is_reentrant(roots):
            torch.autograd.backward(roots, seeds)
            gradients = [running.caught.pop(id(parameter), None) for parameter in parameters]
        else:
            with early.watching(roots) if early else _UNWATCHED:
                found = _grad(tuple(roots), tuple(inputs), tuple(seeds))
            gradients = [*found[: len(parameters)]]
            if any(each is None for each in gradients) and reentrant.is_in(roots):
                raise SamestepError(
                    "fn began to use a reentrant checkpoint after its first step, so parameters "
                    "inside it would get no gradient. Pass use_reentrant=False to checkpoint."
                )
    except RuntimeError as error:
        if "backward through the graph a second time" in str(error):
            raise SamestepError(
                "The loss's graph was already used. If fn calls loss.backward(), remove that and "
                "return the loss: run.step(fn, batch, optimizer) differentiates it. If fn uses a "
                "tensor that was computed outside it, compute it inside or detach it. If it calls "
                "autograd.grad, pass retain_graph=True."
            ) from error
        raise
    is_detached = len(roots) == tokens and all(each is None for each in gradients)
    return None if is_detached else gradients


def _grad(roots: _Tensors, inputs: _Tensors, seeds: _Tensors) -> _Tensors:
    """`torch.autograd.grad` with `allow_unused`, whose checks take 3% of a small model's step."""
    if torch.overrides.has_torch_function(roots + inputs):
        return torch.autograd.grad(roots, inputs, seeds, allow_unused=True)
    return _engine_run_backward(roots, seeds, False, False, inputs, True, accumulate_grad=False)
