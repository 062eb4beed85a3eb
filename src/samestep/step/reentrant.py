"""Gradients through `checkpoint(..., use_reentrant=True)`, which `autograd.grad` can't give.

Such a block differentiates itself into `.grad`. So hooks move each gradient from there to the
lane that is running, before another lane can add to it.
"""

import sys
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager

import torch
from torch.utils.checkpoint import CheckpointFunction

from samestep.lanes.lane import current


def _references() -> int:
    # Each object holds a reference to its class, so this grows while a graph has such a node.
    return sys.getrefcount(CheckpointFunction._backward_cls)


_IDLE_REFERENCES = _references()


class Watch(ExitStack):
    """Lasts for one call.

    Searching a graph is slow. It is done while one of torch's reentrant checkpoints is alive, and,
    for other libraries' copies of that class, where `search` is set.
    """

    def __init__(self, parameters: Callable[[], list[torch.Tensor]], search: bool) -> None:
        super().__init__()
        self._parameters = parameters
        self.search = search
        self.found = False

    def is_reentrant(self, roots: list[torch.Tensor]) -> bool:
        if not ((self.search or _references() > _IDLE_REFERENCES) and is_in(roots)):
            return False
        if not self.found:
            self.found = True
            self.enter_context(_catching(self._parameters()))
        return True


def is_in(roots: list[torch.Tensor]) -> bool:
    todo = [root.grad_fn for root in roots]
    seen = set()
    while todo:
        node = todo.pop()
        if node is not None and node not in seen:
            if node.name() == "CheckpointFunctionBackward":
                return True
            seen.add(node)
            todo += [following for following, _ in node.next_functions]
    return False


def _take(parameter: torch.Tensor) -> None:
    assert current.running is not None
    assert parameter.grad is not None
    caught = current.running.caught
    gradient, parameter.grad = parameter.grad, None
    caught[id(parameter)] = (
        caught[id(parameter)] + gradient if id(parameter) in caught else gradient
    )


@contextmanager
def _catching(parameters: list[torch.Tensor]) -> Iterator[None]:
    pending = {each: each.grad for each in parameters if each.requires_grad}
    hooks = [parameter.register_post_accumulate_grad_hook(_take) for parameter in pending]
    for parameter in pending:
        parameter.grad = None
    try:
        yield
    finally:
        for hook in hooks:
            hook.remove()
        for parameter, gradient in pending.items():
            parameter.grad = gradient
