"""Differentiable collectives across lanes, for use inside `fn`.

Every lane of the group that has samples makes the call; empty lanes are in no group. `group` is
any collection of lane numbers, and None means all. A lane that isn't in the group, and any code
outside `step`, `backward` and `evaluate`, acts as a group of one. Results are new tensors, and
their gradient is that of the whole batch's loss.
"""

import sys
from collections.abc import Iterable, Sequence
from types import FrameType

import torch

from samestep.base import sites
from samestep.base.errors import SamestepError
from samestep.lanes import scheduler
from samestep.lanes.autograd import Collective, perform
from samestep.lanes.lane import current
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
