"""Carries out a collective for the running lane, and records it for the backward pass.

All members must join a collective's backward, also a lane whose loss doesn't use the result. So
each call leaves a token, from which the lane's backward pass starts too. Autograd runs later nodes
first, so every lane comes to the backward collectives in the same, reversed, order.
"""

from typing import Any, NamedTuple

import torch

from samestep.base import compat, scalars
from samestep.base.errors import SamestepError
from samestep.base.sites import Site
from samestep.lanes.lane import LaneRequest, Running, current
from samestep.lanes.operations import Operation

# A request's `grad`: its tensor needs no gradient, needs one, or stands in for a missing gradient.
_PLAIN, _NEEDED, _ABSENT = range(3)


class Collective(NamedTuple):
    name: str
    operation: Operation
    members: list[int]
    site: Site | None


def perform(running: Running, call: Collective, tensor: torch.Tensor) -> torch.Tensor:
    # A forward call during a backward pass is activation checkpointing's second run.
    result = _perform(running, call, tensor, False, not compat.in_backward())
    assert result is not None
    return result


def _perform(
    running: Running, call: Collective, tensor: torch.Tensor, absent: bool, leaves_token: bool
) -> torch.Tensor | None:
    recording = torch.is_grad_enabled()
    grad = _ABSENT if absent else _NEEDED if recording and tensor.requires_grad else _PLAIN
    operation = call.operation

    def combine(requests: list[LaneRequest], positions: list[int]) -> list[Any]:
        tensors = [request.tensor for request in requests]
        if not tensor.is_cpu:
            tensors = [each.to(tensor.device) for each in tensors]
        details = [request.detail for request in requests]
        grads = {request.grad for request in requests}
        rows = [each.shape[0] if each.dim() else 1 for each in tensors] if _NEEDED in grads else []
        results = operation.combine(tensors, details, positions)
        return [(result, grads, rows, details) for result in results]

    sent = _row_major(tensor.detach() if tensor.requires_grad else tensor)
    request = LaneRequest(
        running.lane.index, call.name, tuple(call.members), grad, operation.detail, sent
    )
    result, grads, rows, details = running.exchange(request, combine, call.site)
    if _NEEDED not in grads:
        return None if grads == {_ABSENT} else result

    position = call.members.index(running.lane.index)
    adjoint = operation.adjoint(rows, details, position)
    backward = Collective(f"the backward of {call.name}", adjoint, call.members, call.site)
    if running.anchor is None:
        running.anchor = torch.empty(0, device=tensor.device, requires_grad=True)
    source = tensor if grad == _NEEDED else None
    with torch.enable_grad():
        result, token = _Recorded.apply(source, running.anchor, [result, backward])  # type: ignore[no-untyped-call]
    if leaves_token:
        running.tokens[id(backward)] = token
    return result if recording else result.detach()  # type: ignore[no-any-return]


def _row_major(tensor: torch.Tensor) -> torch.Tensor:
    """The strides of a tensor from another process, or a result's would depend on the hosting."""
    tensor = tensor.contiguous()
    # A dimension of size 1 may have any stride, and convolutions choose their kernel by it.
    return tensor.view(-1).view(tensor.shape) if tensor.dim() > 3 else tensor


class _Recorded(torch.autograd.Function):
    """Makes a result that is already computed depend on the tensor that the lane sent."""

    @staticmethod
    def forward(
        ctx: Any, source: torch.Tensor | None, anchor: torch.Tensor, payload: list[Any]
    ) -> tuple[torch.Tensor, torch.Tensor]:
        result, ctx.call = payload
        ctx.like = result.shape, result.dtype, result.device
        ctx.set_materialize_grads(False)
        ctx.save_for_backward(anchor)
        return result, torch.empty_like(anchor)

    @staticmethod
    def backward(ctx: Any, gradient: torch.Tensor | None, _: object) -> tuple[Any, None, None]:
        running, call = current.running, ctx.call
        if running is None:
            raise SamestepError(
                "A collective's result was differentiated outside the function that computed it. "
                "Return the loss from fn, or detach the tensor."
            )
        # Under activation checkpointing this runs the block again, in every lane at this point.
        ctx.saved_tensors  # noqa: B018
        if not compat.backward_keeps_graph():
            running.tokens.pop(id(call), None)  # its graph is being freed
        shape, dtype, device = ctx.like
        if gradient is None:
            sent = torch.zeros(shape, dtype=dtype, device=device)
        else:
            sent = gradient.to_dense() if gradient.is_sparse else gradient
        # Between lanes, gradients travel with their weight in the whole batch.
        is_weighted = isinstance(running.weight, torch.Tensor) or running.weight != 1
        sent = sent * scalars.on(sent, running.weight) if is_weighted else sent
        result = _perform(running, call, sent, gradient is None, True)
        if is_weighted and result is not None:
            result = result / scalars.on(result, running.weight)
        return result if ctx.needs_input_grad[0] else None, None, None
