"""Code that calls `loss.backward()` itself: the body of a `run.parts` loop, or a framework's step.

While a lane runs it, that call is the lane's backward pass, and `.grad` is out of bounds.
"""

import dataclasses
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any

import torch

from samestep.base import compat, patches
from samestep.base.errors import SamestepError
from samestep.engine.losses import SUMMED, LaneLoss, counted, read_loss
from samestep.lanes.lane import Running, current
from samestep.metrics import Mean, Sum

LOOP = """
    for batch in train:
        for x, y in run.parts(batch):
            F.cross_entropy(model(x), y).backward()
        clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        optimizer.zero_grad()
        scheduler.step()"""

# It gets a loss, whether the graph is to stay, and the leaves to which the pass is confined.
Differentiate = Callable[[LaneLoss, bool, Sequence[torch.Tensor]], None]


class Body:
    """What one lane's code has done."""

    def __init__(
        self,
        running: Running,
        differentiate: Differentiate | None,
        trained: Mapping[int, int],
        is_stacked: bool | None = None,
    ) -> None:
        """Without `differentiate` it is an evaluation. `trained` has parameters' ids as keys.

        `is_stacked` is the batch's, or None under a framework.
        """
        self._running, self._differentiate, self.trained = running, differentiate, trained
        self._is_stacked = is_stacked
        # The sum of the losses so far.
        self.loss = LaneLoss(None, 0.0, {}, "")
        self.recorded: dict[str, Any] = {}
        # For a framework that scales the loss before `backward`: the `Mean` or `Sum` that it was.
        self.declared: Mean | Sum | None = None
        # And the part's samples, if it is one ready batch, which to the run is one sample.
        self.samples: int | None = None

    @contextmanager
    def running(self) -> Iterator[None]:
        self._running.body = self
        try:
            yield
        finally:
            self._running.body = None

    def record(self, values: Mapping[str, Any]) -> None:
        if twice := self.recorded.keys() & values.keys():
            raise SamestepError(
                f"{min(twice)!r} was recorded twice for one part. Record it once, or use two names."
            )
        self.recorded.update(values)

    def backward(self, value: Any, retain_graph: bool, inputs: Sequence[torch.Tensor] = ()) -> None:
        if self._differentiate is None:
            raise SamestepError(
                "backward was called in a run.parts loop that began under torch.no_grad(), which "
                "makes it an evaluation. Remove no_grad to train, or use torch.autograd.grad."
            )
        if isinstance(value, torch.Tensor) and self.declared:
            value = dataclasses.replace(self.declared, value=value)
        loss = read_loss(value, self.samples or self._running.lane.size)
        loss, before = counted(loss, self._running, self._is_stacked), self.loss
        if loss.value is None:
            return
        total = loss.value.detach()
        if before.value is not None:
            _require_same_count(before, loss)
            total = before.value + total
        self._running.body = None
        try:
            self._differentiate(loss, retain_graph, inputs)
        except RuntimeError as error:
            if "backward through the graph a second time" not in str(error):
                raise
            raise SamestepError(
                "The loss's graph was already used. A tensor from above the loop, or from an "
                "earlier one, is shared by a process's lanes: compute it in this body, or detach "
                "it. For two calls on one graph, give the first retain_graph=True."
            ) from error
        finally:
            self._running.body = self
        self.loss = loss._replace(value=total)


def declare(loss: Mean | Sum) -> torch.Tensor:
    """Gives the tensor, which the running lane's next `backward` then counts as `loss` says."""
    assert current.running
    if current.running.body:
        current.running.body.declared = loss
    value: torch.Tensor = loss.value.sum() if isinstance(loss, Sum) else loss.value
    return value


def _require_same_count(first: LaneLoss, second: LaneLoss) -> None:
    is_same = first.count is second.count or float(first.count) == float(second.count)
    if (first.kind == SUMMED) != (second.kind == SUMMED) or not is_same:
        raise SamestepError(
            f"One part has backward calls on {first.kind} over {float(first.count):g} things and "
            f"on {second.kind} over {float(second.count):g}. A lane has one weight in the batch, "
            "so give all calls the same count, or add up the losses and call backward once."
        )


def _body() -> Body | None:
    """That of this thread's lane, if the caller is the script's code."""
    running = current.running
    if running is None or running.body is None or running.request or compat.in_backward():
        return None
    body: Body = running.body
    return body


_plain_backward = torch.autograd.backward


def _listed(value: Any) -> list[Any]:
    return list(value) if isinstance(value, Sequence) else [] if value is None else [value]


def _backward(
    tensors: Any,
    grad_tensors: Any = None,
    retain_graph: bool | None = None,
    create_graph: bool = False,
    grad_variables: Any = None,
    inputs: Any = None,
    **newer: Any,
) -> None:
    """It stands in for `torch.autograd.backward`, which `Tensor.backward` calls.

    Later releases of torch add options, which `Tensor.backward` passes even if they are off.
    """
    body = _body()
    leaves = _listed(list(inputs.values()) if isinstance(inputs, Mapping) else inputs)
    if body is None or (leaves and not any(id(each) in body.trained for each in leaves)):
        given = tensors, grad_tensors, retain_graph, create_graph, grad_variables, inputs
        _plain_backward(*given, **newer)
        return
    if asked := [name for name, value in newer.items() if value]:
        raise SamestepError(f"A lane's backward pass doesn't take {asked[0]}. Leave it out.")
    if create_graph:
        raise SamestepError(
            "The whole batch's gradient can't have a graph. For a penalty on a gradient, use "
            "torch.autograd.grad(..., create_graph=True), and add the penalty to the loss."
        )
    roots = _listed(tensors)
    seeds = _listed(grad_tensors) or [None] * len(roots)
    if any(not r.requires_grad or (s is None and r.numel() != 1) for r, s in zip(roots, seeds)):  # noqa: B905
        _plain_backward(tensors, grad_tensors)  # for torch's own error
    with torch.enable_grad():
        terms = [r if s is None else (r * s.detach()).sum() for r, s in zip(roots, seeds)]  # noqa: B905
        loss = sum(terms[1:], terms[0])
    body.backward(loss, bool(retain_graph), leaves)


def _refuse_use(parameter: torch.Tensor) -> None:
    if (body := _body()) and id(parameter) in body.trained and not compat.is_tracing():
        raise SamestepError(
            "A parameter's .grad was used in code that runs once for each lane, as "
            "optimizer.step(), zero_grad() and clipping use it. It holds the whole batch's "
            f"gradient only afterwards. Move that below the inner loop:{LOOP}\n"
            "In Trainer or Lightning, move it to a callback that runs before the optimizer's step."
        )


_GRAD: Any = torch.Tensor.grad


def _get_grad(parameter: torch.Tensor) -> Any:
    _refuse_use(parameter)
    return _GRAD.__get__(parameter)


def _set_grad(parameter: torch.Tensor, gradient: Any) -> None:
    _refuse_use(parameter)
    _GRAD.__set__(parameter, gradient)


_GUARDED_GRAD = property(_get_grad, _set_grad, _GRAD.__delete__)


@contextmanager
def intercepting() -> Iterator[None]:
    """Around all hosted lanes of a call."""
    with patches.BACKWARD.apply(_backward), patches.PARAMETER_GRAD.apply(_GUARDED_GRAD):
        yield
