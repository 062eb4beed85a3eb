"""The only source of gradients: a hook on each tracked parameter, which empties its `.grad`."""

from collections.abc import Sequence

import torch
from torch.utils.hooks import RemovableHandle

from samestep.base import compat, scalars
from samestep.base.scalars import Scalar
from samestep.lanes.lane import current


class GradientHooks:
    """They stay from step to step, and so does what is known of the functions' graphs."""

    def __init__(self) -> None:
        self.parameters: Sequence[torch.Tensor] = ()
        self._handles: list[RemovableHandle] = []
        self._attached_for: object = None
        self._held: dict[torch.Tensor, torch.Tensor] = {}
        # The functions whose graph ends in tracked parameters alone.
        self.plain: set[object] = set()

    def attach(self, parameters: Sequence[torch.Tensor]) -> None:
        """The script's own hooks come first, so that they find the lane's gradient in `.grad`."""
        tables = list(map(compat.post_accumulate_hooks, parameters))
        if self._attached_for != (ids := list(map(id, parameters)), tables):
            for handle in self._handles:
                handle.remove()
            self.parameters = parameters
            self._handles = [p.register_post_accumulate_grad_hook(hand_over) for p in parameters]
            self._attached_for = ids, [compat.post_accumulate_hooks(p).copy() for p in parameters]

    def set_aside(self) -> None:
        """What `.grad` holds from another backward pass must not become part of a lane's."""
        for parameter in self.parameters:
            if parameter.grad is not None:
                self._held.setdefault(parameter, parameter.grad)
                parameter.grad = None

    def scale(self, factor: Scalar) -> None:
        """As on a rank, what `fn`'s own backward calls have left in `.grad` counts too."""
        for parameter in self.parameters:
            if parameter.grad is not None:
                parameter.grad = parameter.grad * scalars.on(parameter.grad, factor)

    def discard(self) -> None:
        for parameter in self.parameters:
            parameter.grad = None

    def put_back(self) -> None:
        while self._held:
            parameter, gradient = self._held.popitem()
            parameter.grad = gradient


def hand_over(parameter: torch.Tensor) -> None:
    running, gradient = current.running, parameter.grad
    if running is None or gradient is None:
        return
    if running.take_gradient is None:
        running.has_own_gradients = True
    else:
        parameter.grad = None
        running.take_gradient(parameter, gradient)
