"""The only source of gradients: a hook on each tracked parameter, which empties its `.grad`."""

from collections.abc import Sequence

import torch
from torch.utils.hooks import RemovableHandle

from samestep import _torch
from samestep.lanes.lane import current


def hand_over(parameter: torch.Tensor) -> None:
    running, gradient = current.running, parameter.grad
    if running is not None and running.take_gradient is not None and gradient is not None:
        parameter.grad = None
        running.take_gradient(parameter, gradient)


class Hooks:
    def __init__(self) -> None:
        self.parameters: Sequence[torch.Tensor] = ()
        self._handles: list[RemovableHandle] = []
        self._attached_for: object = None
        self._held: dict[torch.Tensor, torch.Tensor] = {}

    def attach(self, parameters: Sequence[torch.Tensor]) -> None:
        """The script's own hooks come first, so that they find the lane's gradient in `.grad`."""
        tables = list(map(_torch.post_accumulate_hooks, parameters))
        if self._attached_for != (ids := list(map(id, parameters)), tables):
            for handle in self._handles:
                handle.remove()
            self.parameters = parameters
            self._handles = [p.register_post_accumulate_grad_hook(hand_over) for p in parameters]
            self._attached_for = ids, [_torch.post_accumulate_hooks(p).copy() for p in parameters]

    def set_aside(self) -> None:
        """What `.grad` holds from another backward pass must not become part of a lane's."""
        for parameter in self.parameters:
            if parameter.grad is not None:
                self._held.setdefault(parameter, parameter.grad)
                parameter.grad = None

    def put_back(self) -> None:
        while self._held:
            parameter, gradient = self._held.popitem()
            parameter.grad = gradient
