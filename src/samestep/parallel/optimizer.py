"""Turns the lanes' gradients into one update by the user's optimizer."""

import math
from collections.abc import Callable

import torch
from torch.optim import Optimizer

from samestep.errors import SamestepError
from samestep.parallel import flat, kernels
from samestep.parallel.reducer import Total, signature
from samestep.parallel.state import Shards, can_cut
from samestep.stopwatch import UPDATE


def shards_of(optimizer: Optimizer) -> Shards | None:
    state: object = vars(optimizer).get("state")
    return state if isinstance(state, Shards) else None


def unshard(optimizer: Optimizer, *_: object) -> None:
    """Every process calls this. It is also the hook that lets the user call `optimizer.step()`."""
    if (shards := shards_of(optimizer)) is not None:
        shards.restore()


class Updater:
    """What is kept for one optimizer from step to step."""

    total: Total

    def __init__(
        self, optimizer: Optimizer, make_total: Callable[[list[torch.Tensor]], Total]
    ) -> None:
        if isinstance(optimizer, torch.optim.LBFGS):
            raise SamestepError(
                "LBFGS needs a closure, so run.step can't drive it. Call optimizer.step(closure) "
                "yourself, with run.backward(fn, batch) in the closure."
            )
        self._make_total = make_total
        self._listed: object = None
        self._can_cut = False
        self._hooks = getattr(optimizer, "_optimizer_step_pre_hooks", {})
        if kernels.is_elementwise(optimizer) and unshard not in self._hooks.values():
            optimizer.register_step_pre_hook(unshard)

    def prepare(self, optimizer: Optimizer) -> Total:
        """Follows changes to the optimizer's parameters, such as an unfrozen layer."""
        groups = [[p for p in g["params"] if p.requires_grad] for g in optimizer.param_groups]
        listed = [signature(parameters) for parameters in groups]
        if listed != self._listed:
            unshard(optimizer)
            unique = list({id(p): p for parameters in groups for p in parameters}.values())
            self.total = self._make_total(unique)
            self._listed = listed
            self._can_cut = (
                kernels.is_elementwise(optimizer)
                and len(unique) == sum(map(len, groups))
                and all(map(flat.is_dense, unique))
                and not flat.overlap(unique)
                and {each.device for each in unique} == {self.total.device}
            )
        for parameter in self.total.parameters:
            if parameter.grad is not None:
                if parameter.grad.is_sparse or parameter.grad.any():
                    raise SamestepError(
                        "The optimizer's parameters hold gradients from a backward call, which "
                        "run.step would ignore. After run.backward, call optimizer.step() and "
                        "optimizer.zero_grad(); or use run.step alone."
                    )
                parameter.grad = None
        # Schedulers look at this to warn of a scheduler.step() before any optimizer.step().
        optimizer._opt_called = True  # type: ignore[attr-defined]
        return self.total

    def apply(self, optimizer: Optimizer, scale: float, clip: float | None) -> float:
        """Every process calls this after `total.sum`. It returns the norm before clipping.

        A gradient that isn't finite is not applied.
        """
        total = self.total
        # Step hooks expect whole gradients in `.grad`.
        in_pieces = self._can_cut and not total.has_sparse and len(self._hooks) == 1
        in_pieces = in_pieces and not optimizer._optimizer_step_post_hooks
        in_pieces = in_pieces and (shards_of(optimizer) is not None or can_cut(optimizer.state))
        gradients = [] if in_pieces else total.assemble()
        norm = scale * total.norm(gradients if total.has_sparse else None)
        if not math.isfinite(norm):
            return norm
        if clip is not None:
            scale *= min(1.0, clip / (norm + 1e-6))

        total.stopwatch.switch(UPDATE)
        if not in_pieces:
            _whole_step(optimizer, total.parameters, gradients, scale)
            return norm
        total.scale(scale)
        shards = shards_of(optimizer)
        if shards is None or shards.total is not total:
            unshard(optimizer)
            shards = Shards(optimizer, total)
        shards.step(optimizer)
        return norm


def _whole_step(
    optimizer: Optimizer,
    parameters: list[torch.Tensor],
    gradients: list[torch.Tensor | None],
    scale: float,
) -> None:
    try:
        for parameter, gradient in zip(parameters, gradients, strict=True):
            parameter.grad = gradient if gradient is None or scale == 1.0 else gradient.mul_(scale)
        optimizer.step()
    finally:
        for parameter in parameters:
            parameter.grad = None
