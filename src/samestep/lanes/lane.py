"""A lane, as `fn` sees it and as its process keeps it."""

import threading
from collections import defaultdict
from collections.abc import Callable
from typing import Any, NamedTuple

import torch

from samestep.base.errors import SamestepError


class Lane(NamedTuple):
    """Lane `index` of `count`, whose part is `size` samples from `offset` in the batch."""

    index: int  # type: ignore[assignment]
    count: int  # type: ignore[assignment]
    offset: int
    size: int


class LaneRequest(NamedTuple):
    """One lane's call to a collective. It goes to every process."""

    lane: int
    call: str
    members: tuple[int, ...]
    grad: int
    detail: Any
    tensor: torch.Tensor


# Given the requests of all members, and the positions of those hosted here, it gives their results.
Combine = Callable[[list[LaneRequest], list[int]], list[Any]]


class Running:
    """A lane during one call of `fn` and its backward pass."""

    def __init__(
        self,
        lane: Lane,
        filled: int,
        device: torch.device,
        training: bool,
        pass_name: str,
        wait: Callable[["Running"], None],
    ) -> None:
        self.lane = lane
        self.filled = filled  # how many lanes have samples; they are the first ones
        self.device, self.training, self.pass_name = device, training, pass_name
        # Whether it has called a collective of torch.distributed; its sends and receives by route.
        self.uses_distributed = False
        self.letters: dict[tuple[Any, ...], int] = defaultdict(int)
        # By carry, the value that this lane has set or read.
        self.carried: dict[Any, Any] = {}
        self._wait = wait
        self.request: LaneRequest | None = None
        self.combine: Combine | None = None
        self.site: Any = None
        self.has_collectives = self.has_reduced_a_number = False
        self.result: Any = None
        self.gate: threading.Lock | None = None
        # One output of each differentiable collective, and a leaf that they all depend on. The
        # backward pass starts from these too, so it joins the others even if the loss doesn't.
        self.tokens: dict[object, torch.Tensor] = {}
        self.anchor: torch.Tensor | None = None
        # What the lane's gradients are multiplied by, once its backward pass has made them.
        self.weight: Any = 1.0
        # Whether `fn` has itself run a backward pass into `.grad`.
        self.has_own_gradients = False
        # During the backward pass, what takes a parameter and its gradient.
        self.take_gradient: Callable[[torch.Tensor, torch.Tensor], None] | None = None
        # While code runs that calls `backward` itself, its `engine.body.Body`.
        self.body: Any = None

    def exchange(self, request: LaneRequest, combine: Combine, site: Any) -> Any:
        """Waits until all members have made their request, and returns this lane's result."""
        self.request, self.combine, self.site = request, combine, site
        self.has_collectives = True
        self.has_reduced_a_number |= "all_reduce" in request.call and request.tensor.numel() == 1
        self._wait(self)
        result, self.result = self.result, None
        return result


class _Current(threading.local):
    running: Running | None = None
    # The lane for which a dataset is being read, with split="lanes".
    reading: Lane | None = None
    has_asked = False


current = _Current()


def lane() -> Lane:
    """Inside `fn`, the lane that is running. Anywhere else, the only lane of an empty batch.

    In a dataset that is read with split="lanes", it is the lane that the dataset serves.
    """
    if current.running:
        return current.running.lane
    current.has_asked = True
    return current.reading or Lane(0, 1, 0, 0)


def require_outside(call: str) -> None:
    if current.running:
        raise SamestepError(
            f"{call} was called inside a run.parts loop, whose body runs once for each lane. Call "
            "it below that loop. For a part's figures, use run.record."
            if current.running.body
            else f"{call} was called inside the function given to step, backward or evaluate, "
            "which runs once for each lane. Call it from the loop."
        )
