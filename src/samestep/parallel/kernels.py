"""Updates of flat pieces of parameters, for the optimizers that work element by element.

The choice of kernel depends on the optimizer and the dtype, never on the process count.
"""

from collections import OrderedDict
from typing import Any, NamedTuple

import torch
from torch import optim

_ELEMENTWISE = {
    optim.SGD,
    optim.Adam,
    optim.AdamW,
    optim.Adagrad,
    optim.Adadelta,
    optim.Adamax,
    optim.ASGD,
    optim.NAdam,
    optim.RAdam,
    optim.RMSprop,
    optim.Rprop,
}
# The keys of their state that hold one number for a whole parameter.
SCALAR_KEYS = frozenset({"step", "eta", "mu", "mu_product"})

State = dict[str, Any]


class Work(NamedTuple):
    """Pieces of one parameter group and one dtype. Their state has the optimizer's own keys."""

    weights: list[torch.Tensor]
    gradients: list[torch.Tensor]
    states: list[State]


def is_elementwise(optimizer: optim.Optimizer) -> bool:
    """A subclass may do anything in `step`, so only torch's own classes count."""
    return type(optimizer) in _ELEMENTWISE and not any(
        group.get("differentiable") or group.get("capturable") for group in optimizer.param_groups
    )


def update(optimizer: optim.Optimizer, group: dict[str, Any], work: Work) -> None:
    fused = group.get("fused") is not False and work.weights[0].dtype in (torch.float, torch.double)
    if fused and type(optimizer) is optim.SGD:
        _fused_sgd(group, work)
    elif fused and type(optimizer) in (optim.Adam, optim.AdamW):
        decoupled = type(optimizer) is optim.AdamW or group.get("decoupled_weight_decay", False)
        _fused_adam(group, work, decoupled)
    else:
        if fused and type(optimizer) is optim.Adagrad and work.weights[0].is_cpu:
            group = {**group, "fused": True, "foreach": False}
        _own_step(optimizer, group, work)


def _fused_sgd(group: dict[str, Any], work: Work) -> None:
    def run(part: Work, first: bool) -> None:
        torch._fused_sgd_(
            part.weights,
            part.gradients,
            [state["momentum_buffer"] for state in part.states] if group["momentum"] else [],
            weight_decay=float(group["weight_decay"]),
            momentum=group["momentum"],
            lr=float(group["lr"]),
            dampening=group["dampening"],
            nesterov=group["nesterov"],
            maximize=group["maximize"],
            is_first_step=first,
        )

    new = [state.get("momentum_buffer") is None for state in work.states]
    if not group["momentum"] or not any(new):
        run(work, first=False)
        return
    for weight, gradient, state, first in zip(*work, new, strict=True):
        if first:
            state["momentum_buffer"] = torch.empty_like(weight)
        run(Work([weight], [gradient], [state]), first)


def _fused_adam(group: dict[str, Any], work: Work, decoupled: bool) -> None:
    keys = ["exp_avg", "exp_avg_sq", "max_exp_avg_sq"][: 3 if group["amsgrad"] else 2]
    for weight, state in zip(work.weights, work.states, strict=True):
        if not state:
            state["step"] = torch.zeros((), dtype=torch.float32, device=weight.device)
            state.update({key: torch.zeros_like(weight) for key in keys})
        elif weight.is_cuda:
            state["step"] = state["step"].to(weight.device, torch.float32)
    steps = [state["step"] for state in work.states]
    torch._foreach_add_(steps, 1)
    (torch._fused_adamw_ if decoupled else torch._fused_adam_)(
        work.weights,
        work.gradients,
        [state["exp_avg"] for state in work.states],
        [state["exp_avg_sq"] for state in work.states],
        [state["max_exp_avg_sq"] for state in work.states] if group["amsgrad"] else [],
        steps,
        lr=float(group["lr"]),
        beta1=float(group["betas"][0]),
        beta2=float(group["betas"][1]),
        weight_decay=float(group["weight_decay"]),
        eps=group["eps"],
        amsgrad=group["amsgrad"],
        maximize=group["maximize"],
    )


def _own_step(optimizer: optim.Optimizer, group: dict[str, Any], work: Work) -> None:
    """Runs the class's own `step` on a stand-in whose parameters are the pieces."""
    stand_in = object.__new__(type(optimizer))
    vars(stand_in).update(
        vars(optimizer),
        param_groups=[{**group, "params": work.weights}],
        state=dict(zip(work.weights, work.states, strict=True)),
        _optimizer_step_pre_hooks=OrderedDict(),
    )
    for weight, gradient in zip(work.weights, work.gradients, strict=True):
        weight.grad = gradient
    type(optimizer).step(stand_in)
