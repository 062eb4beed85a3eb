"""Differentiable collectives across lanes, for use inside `fn`.

Every lane of the group that has samples makes the call; empty lanes are in no group. `group` is
any collection of lane numbers, and None means all. A lane that isn't in the group, and any code
outside `step`, `backward` and `evaluate`, acts as a group of one. Results are new tensors, and
their gradient is that of the whole batch's loss.
"""

import sys
from collections.abc import Iterable, Sequence
from types import FrameType
from typing import Any, NamedTuple

import torch

from samestep.base import compat, scalars, sites
from samestep.base.errors import SamestepError
from samestep.base.sites import Site
from samestep.comm.placement import refuse_in_a_rank
from samestep.lanes import scheduler
from samestep.lanes.lane import LaneRequest, Running, current
from samestep.lanes.operations import GATHER, SUM, Operation, even_sizes

Group = Iterable[int] | None


def all_reduce(x: torch.Tensor, op: str = "sum", *, group: Group = None) -> torch.Tensor:
    """Each lane gets the element-wise "sum", "mean", "max" or "min" of the lanes' equal shapes.

    The backward of a sum is the sum of the lanes' gradients. Ties share theirs, as in `amax`.
    """
    members, name = _members("all_reduce", x, group), f"all_reduce({op})"
    if op in ("max", "min"):
        joined = _call(name, Operation("gather"), members, x if x.dim() else x[None])
        stacked = joined.view(len(members), *x.shape)
        return stacked.amax(0) if op == "max" else stacked.amin(0)
    if op not in ("sum", "mean"):
        raise SamestepError(f"all_reduce takes op 'sum', 'mean', 'max' or 'min', not {op!r}.")
    total = _call(name, SUM, members, x.long() if x.dtype is torch.bool else x)
    return total if op == "sum" else total / len(members)


def all_gather(x: torch.Tensor, *, group: Group = None) -> torch.Tensor:
    """Each lane gets all lanes' tensors, joined in lane order on dimension 0, which may differ.

    In the backward pass each lane gets the sum of all lanes' gradients for its own rows.
    """
    members = _members("all_gather", x, group)
    return _call("all_gather", GATHER, members, x if x.dim() else x[None])


def reduce_scatter(x: torch.Tensor, *, group: Group = None) -> torch.Tensor:
    """Each lane gets its rows, sized as by `tensor_split`, of the sum of the lanes' equal shapes.

    Its backward is `all_gather`.
    """
    members = _members("reduce_scatter", x, group, needs_rows=True)
    return _call("reduce_scatter", Operation("sum and scatter"), members, x)


def broadcast(x: torch.Tensor, src: int = 0, *, group: Group = None) -> torch.Tensor:
    """Each lane gets the tensor of lane `src`. The others pass one of the same shape.

    In the backward pass lane `src` gets the sum of the lanes' gradients, and the others zeros.
    """
    members = _members("broadcast", x, group)
    if src not in members and members != [-1]:
        raise SamestepError(
            f"broadcast's src is lane {src}, but the group's lanes that have samples are "
            f"{members}. Choose one of those, or use drop_last=True if a short batch left it empty."
        )
    source = members.index(src) if src in members else 0
    return _call(f"broadcast(src={src})", Operation("broadcast", source), members, x)


def all_to_all(
    x: torch.Tensor, sizes: Sequence[int] | None = None, *, group: Group = None
) -> torch.Tensor:
    """Each lane cuts its rows into a part for each lane, and gets its parts from all, in order.

    The parts have `sizes` rows, or are sized as by `tensor_split`. An empty lane's size is 0 or
    left out. The backward pass sends the gradients back the way that the rows came.
    """
    members = _members("all_to_all", x, group, needs_rows=True)
    if sizes is None or members == [-1]:
        sizes = even_sizes(len(x), len(members))
    rows = [int(size) for size in sizes]
    if not any(rows[len(members) :]):
        del rows[len(members) :]
    if len(rows) != len(members) or sum(rows) != len(x) or min(rows) < 0:
        raise SamestepError(
            f"all_to_all needs a size for each of the {len(members)} lanes that have samples, "
            f"adding up to the tensor's {len(x)} rows, and got {rows}."
        )
    return _call("all_to_all", Operation("all to all", detail=tuple(rows)), members, x)


def _members(name: str, x: torch.Tensor, group: Group, needs_rows: bool = False) -> list[int]:
    """The lanes that take part, or [-1] for a caller that is on its own."""
    is_dense = isinstance(x, torch.Tensor) and x.layout is torch.strided
    if not is_dense or (needs_rows and not x.dim()):
        wanted = "a dense tensor" + " with at least one dimension" * needs_rows
        raise SamestepError(f"{name} needs {wanted}, not {x!r:.60}.")
    running = current.running
    if running is None:
        refuse_in_a_rank(f"samestep.{name}")
        return [-1]
    if group is None:
        return list(range(running.filled))
    lanes = sorted({int(lane) for lane in group})
    if not lanes or lanes[0] < 0 or lanes[-1] >= running.lane.count:
        raise SamestepError(
            f"{name} got the group {lanes}, but this run's lanes are 0 to {running.lane.count - 1}."
        )
    if running.lane.index not in lanes:
        return [-1]
    return [lane for lane in lanes if lane < running.filled]


def _call(name: str, operation: Operation, members: list[int], x: torch.Tensor) -> torch.Tensor:
    if len(members) == 1 or current.running is None:
        return x.clone()
    return perform(current.running, Collective(name, operation, members, call_site()), x)


def call_site() -> sites.Site | None:
    """The user's innermost line in this lane. What lies above depends on the lane's thread."""
    frame: FrameType | None = sys._getframe(2)
    while frame and (filename := frame.f_code.co_filename) != scheduler.__file__:
        if sites.is_users(filename):
            return filename, frame.f_lineno
        frame = frame.f_back
    return None


# Carries out a collective for the running lane, and records it for the backward pass.
# All members must join a collective's backward, also a lane whose loss doesn't use the result. So
# each call leaves a token, from which the lane's backward pass starts too. Autograd runs later
# nodes first, so every lane comes to the backward collectives in the same, reversed, order.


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
