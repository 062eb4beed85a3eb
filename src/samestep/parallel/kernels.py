"""Updates of flat pieces of parameters, for the optimizers that work element by element.

The choice of kernel depends on the optimizer and the dtype, never on the processes or GPUs.
"""

import inspect
from itertools import groupby
from typing import Any, NamedTuple

import torch
from torch import optim

from samestep.base import compat
from samestep.base.scalars import Scalar

_NAMES = "SGD Adam AdamW Adagrad Adadelta Adamax ASGD NAdam RAdam RMSprop Rprop"
# Each class with its own `step`, less hooks and wrappers.
_ELEMENTWISE = {
    getattr(optim, name): inspect.unwrap(getattr(optim, name).step) for name in _NAMES.split()
}
_FUSED_DTYPES = torch.float, torch.double, torch.bfloat16, torch.half
# The keys of their state that hold one number for a whole parameter.
SCALAR_KEYS = frozenset({"step", "eta", "mu", "mu_product"})

State = dict[str, Any]


class KernelArguments(NamedTuple):
    """Pieces of one parameter group, dtype and device. Their state has the optimizer's own keys."""

    weights: list[torch.Tensor]
    gradients: list[torch.Tensor]
    states: list[State]

    @classmethod
    def empty(cls) -> "KernelArguments":
        return cls([], [], [])

    def add(self, weight: torch.Tensor, gradient: torch.Tensor, state: State) -> None:
        self.weights.append(weight)
        self.gradients.append(gradient)
        self.states.append(state)


def is_elementwise(optimizer: optim.Optimizer) -> bool:
    """A subclass may do anything in `step`, so only torch's own classes count."""
    return type(optimizer) in _ELEMENTWISE and not any(
        group.get("differentiable") or group.get("capturable") for group in optimizer.param_groups
    )


def is_muon(optimizer: optim.Optimizer) -> bool:
    """It needs whole matrices, one at a time."""
    return type(optimizer) is getattr(optim, "Muon", None)


class Skip:
    """Whether a step changes no weight. On a GPU that is known there, and `bool` of it waits."""

    def __init__(self, flag: Scalar) -> None:
        self._flag = flag
        self.on_device = flag.float() if isinstance(flag, torch.Tensor) else None

    def __bool__(self) -> bool:
        self._flag = bool(self._flag)
        return self._flag  # type: ignore[no-any-return]


def update(
    optimizer: optim.Optimizer, group: dict[str, Any], work: KernelArguments, skip: Skip
) -> None:
    kind, weight = type(optimizer), work.weights[0]
    # On a GPU only a fused kernel can skip a step without the host.
    dtypes = _FUSED_DTYPES[:2] if weight.is_cpu else _FUSED_DTYPES
    fused = group.get("fused") is not False and weight.dtype in dtypes
    if fused and kind is optim.SGD:
        _fused_sgd(group, work, skip)
    elif fused and kind in (optim.Adam, optim.AdamW):
        _fused_adam(group, work, skip, kind is optim.AdamW or group.get("decoupled_weight_decay"))
    elif not skip:
        is_adagrad = fused and kind is optim.Adagrad and weight.is_cpu
        (_fused_adagrad if is_adagrad else _own_step)(optimizer, group, work)


def _rate(group: dict[str, Any]) -> Any:
    rate = group["lr"]
    return rate.float() if isinstance(rate, torch.Tensor) and not rate.is_cpu else float(rate)


def _fused_sgd(group: dict[str, Any], work: KernelArguments, skip: Skip) -> None:
    def run(part: KernelArguments, first: bool) -> None:
        compat.fused_sgd_(
            part.weights,
            part.gradients,
            [state["momentum_buffer"] for state in part.states] if group["momentum"] else [],
            weight_decay=float(group["weight_decay"]),
            momentum=group["momentum"],
            lr=_rate(group),
            dampening=group["dampening"],
            nesterov=group["nesterov"],
            maximize=group["maximize"],
            is_first_step=first,
            found_inf=skip.on_device,
        )

    new = [state.get("momentum_buffer") is None for state in work.states]
    if not group["momentum"] or not any(new):
        run(work, first=False)
    elif not skip:  # a first step fills the buffer, so the host must know whether there is one
        for weight, gradient, state, first in zip(*work, new, strict=True):
            if first:
                state["momentum_buffer"] = torch.empty_like(weight)
            run(KernelArguments([weight], [gradient], [state]), first)


def _fused_adam(
    group: dict[str, Any], work: KernelArguments, skip: Skip, decoupled: object
) -> None:
    keys = ["exp_avg", "exp_avg_sq", "max_exp_avg_sq"][: 3 if group["amsgrad"] else 2]
    for weight, state in zip(work.weights, work.states, strict=True):
        if not state:
            state["step"] = torch.zeros((), dtype=torch.float32, device=weight.device)
            state.update({key: torch.zeros_like(weight) for key in keys})
        elif not weight.is_cpu and state["step"].is_cpu:
            state["step"] = state["step"].float().to(weight.device, non_blocking=True)
    steps = [state["step"] for state in work.states]
    if skip.on_device is None:
        compat.foreach_add_(steps, 1)
    else:
        compat.foreach_add_(steps, [1 - skip.on_device] * len(steps))
    (compat.fused_adamw_ if decoupled else compat.fused_adam_)(
        work.weights,
        work.gradients,
        [state["exp_avg"] for state in work.states],
        [state["exp_avg_sq"] for state in work.states],
        [state["max_exp_avg_sq"] for state in work.states] if group["amsgrad"] else [],
        steps,
        lr=_rate(group),
        beta1=float(group["betas"][0]),
        beta2=float(group["betas"][1]),
        weight_decay=float(group["weight_decay"]),
        eps=group["eps"],
        amsgrad=group["amsgrad"],
        maximize=group["maximize"],
        found_inf=skip.on_device,
    )


def _fused_adagrad(
    optimizer: optim.Optimizer, group: dict[str, Any], work: KernelArguments
) -> None:
    """It makes its state when it is built. The kernel can't take a weight that was cast since."""

    def is_alike(piece: tuple[torch.Tensor, torch.Tensor, State]) -> bool:
        weight, _, state = piece
        return state.get("sum", weight).dtype is weight.dtype

    for fused, pieces in groupby(zip(*work, strict=True), is_alike):
        part = KernelArguments(*map(list, zip(*pieces, strict=True)))
        _own_step(optimizer, {**group, "fused": fused, "foreach": False}, part)


def _own_step(optimizer: optim.Optimizer, group: dict[str, Any], work: KernelArguments) -> None:
    """Runs the class's own `step`, without its hooks, on a stand-in that holds the pieces."""
    stand_in = object.__new__(type(optimizer))
    vars(stand_in).update(
        vars(optimizer),
        param_groups=[{**group, "params": work.weights}],
        state=dict(zip(work.weights, work.states, strict=True)),
    )
    vars(stand_in).pop(compat.INIT_GROUP, None)
    for weight, gradient in zip(work.weights, work.gradients, strict=True):
        weight.grad = gradient
    with torch.no_grad():
        _ELEMENTWISE[type(optimizer)](stand_in)
