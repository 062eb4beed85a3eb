"""The only source of gradients: a hook on each tracked parameter, which empties its `.grad`."""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch.utils.hooks import RemovableHandle

from samestep import _torch
from samestep.lanes.lane import current


def hand_over(parameter: torch.Tensor) -> None:
    running, gradient = current.running, parameter.grad
    if running is not None and running.take_gradient is not None and gradient is not None:
        parameter.grad = None
        running.take_gradient(parameter, gradient)


class _Hook(NamedTuple):
    parameter: torch.Tensor
    handle: RemovableHandle


class Hooks:
    def __init__(self) -> None:
        self.parameters: Sequence[torch.Tensor] = ()
        self._hooks: dict[int, _Hook] = {}
        self._held: dict[torch.Tensor, torch.Tensor] = {}

    def attach(self, parameters: Sequence[torch.Tensor]) -> None:
        """The script's own hooks come first, so that they find the lane's gradient in `.grad`."""
        earlier, self._hooks, self.parameters = self._hooks, {}, parameters
        for parameter in parameters:
            hook = earlier.pop(id(parameter), None)
            if (
                hook
                and next(reversed(_torch.post_accumulate_hooks(parameter)), 0) != hook.handle.id
            ):
                hook.handle.remove()
                hook = None
            self._hooks[id(parameter)] = hook or _Hook(
                parameter, parameter.register_post_accumulate_grad_hook(hand_over)
            )
        for hook in earlier.values():
            hook.handle.remove()

    def __contains__(self, tensor: torch.Tensor) -> bool:
        return id(tensor) in self._hooks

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
