"""torchmetrics in a step. What a lane logs of a metric is worked out again for the whole batch.

An AUROC or a recall is no mean of the lanes'. So each lane notes how it got from the value of a
call to the figure that it logs, and those operations are repeated on the value for all lanes.
"""

import hashlib
from collections.abc import Callable, Sequence
from contextlib import ExitStack
from functools import cache, partial
from typing import Any, NamedTuple

import torch
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_flatten, tree_leaves, tree_unflatten
from torchmetrics import Metric

from samestep.base import compat, patches
from samestep.base.errors import SamestepError
from samestep.integrations.front import Front, apart, current, value_of, view

_plain_forward, _plain_sync = Metric.forward, Metric.sync

# A call is the metric's name in the module, and how often the lane had called it before.
Call = tuple[str, int]
# How to get a value, from a function that gives that of a call.
Recipe = Callable[[Callable[[Call], Any]], Any]
# By a metric's name, the state of each of a lane's calls to it.
States = dict[str, list[Any]]
# By running lane.
_traces: dict[int, "Trace"] = {}


class Source(NamedTuple):
    value: Any  # it must stay alive, since it is known by its id
    recipe: Recipe
    # The recipe as a text, by which the lanes' are compared; and whether it has no operation.
    formula: str
    is_direct: bool


class Trace(TorchFunctionMode):
    """Follows the values of one lane's calls, in a `with trace.following():` block."""

    def __init__(self, module: Any) -> None:
        super().__init__()
        self._names: dict[int, str] = module._metric_attributes
        self._stack, self._is_on, self._is_inside = ExitStack(), False, False
        self.states: States = {}
        self._known: dict[int, Source] = {}

    def following(self, lane: int) -> ExitStack:
        _traces[lane] = self
        self._stack.callback(_traces.pop, lane)
        return self._stack

    def source_of(self, value: Any) -> Source | None:
        return self._known.get(id(value))

    def unseen(self, work: Callable[[], Any]) -> Any:
        """The mode is off meanwhile, since it costs more than a small operation does."""
        is_on_top = self._is_on and compat.function_modes()[-1:] == [self]
        before, self._is_inside = self._is_inside, True
        if is_on_top:
            compat.pop_function_mode()
        try:
            return work()
        finally:
            self._is_inside = before
            if is_on_top:
                compat.push_function_mode(self)

    def call(self, meter: Any, forward: Callable[[], Any]) -> Any:
        if self._is_inside or (name := self._names.get(id(meter))) is None:
            return forward()
        # The state of a metric that is made of others is theirs.
        is_compound = sum(isinstance(each, Metric) for each in meter.modules()) > 1
        value, state = self.unseen(
            lambda: (forward(), None) if is_compound else apart(meter, forward)
        )
        call = name, len(self.states.setdefault(name, []))
        self.states[name].append(state)
        self._note(value, lambda values: values(call), str(call), is_direct=True)
        if not self._is_on:  # only now, since a mode slows every operation
            self._is_on = True
            self._stack.enter_context(self)
        return value

    def _note(self, result: Any, recipe: Recipe, formula: str, is_direct: bool) -> None:
        all_leaves = cache(lambda values: tree_leaves(recipe(values)))
        formula = hashlib.sha256(formula.encode()).hexdigest()[:16]
        for index, leaf in enumerate(tree_leaves(result)):
            if isinstance(leaf, torch.Tensor | float):
                own = partial(_leaf, all_leaves, index)
                self._known[id(leaf)] = Source(leaf, own, f"{formula} {index}", is_direct)

    def _may_have_a_source(self, value: Any) -> bool:
        if isinstance(value, dict | list | tuple):
            return any(
                map(self._may_have_a_source, value.values() if isinstance(value, dict) else value)
            )
        return id(value) in self._known

    @torch.compiler.disable  # type: ignore[untyped-decorator]
    def __torch_function__(self, func: Any, _: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **(kwargs or {}))
        if self._is_inside or not any(map(self._may_have_a_source, (*args, kwargs))):
            return result
        leaves, form = tree_flatten((args, kwargs or {}))
        sources = [self.source_of(each) for each in leaves]
        if not any(sources):
            return result
        # Together with the lane's other tensors, it is a figure of the lane's own.
        if any(torch.is_tensor(e) and not s for e, s in zip(leaves, sources, strict=True)):
            for each in tree_leaves(result):
                self._known.pop(id(each), None)
            return result

        def recipe(values: Callable[[Call], Any]) -> Any:
            whole = [s.recipe(values) if s else e for e, s in zip(leaves, sources, strict=True)]
            args, kwargs = tree_unflatten(whole, form)
            return func(*args, **kwargs)

        operands = [s.formula if s else e for e, s in zip(leaves, sources, strict=True)]
        self._note(result, recipe, f"{func.__name__}{operands}", is_direct=False)
        return result


def _leaf(all_leaves: Recipe, index: int, values: Callable[[Call], Any]) -> Any:
    leaf = all_leaves(values)[index]
    return leaf.clone() if torch.is_tensor(leaf) else leaf  # the next operation may be in place


def whole_value(module: Any, lanes: Sequence[States], call: Call) -> Any:
    """From the states of the lanes that have called the metric."""
    name, number = call
    meter, states = module.get_submodule(name), [each[name] for each in lanes if name in each]
    if len(set(map(len, states))) > 1:
        raise SamestepError(
            f"The lanes call the metric {name} a different number of times in one step, and log "
            "the value of a call. Use a metric for each figure, or log the metric itself."
        )
    if states[0][number] is None:
        return meter._forward_cache
    return value_of(meter, [each[number] for each in states])


@torch.compiler.disable  # type: ignore[untyped-decorator]
def _forward(meter: Any, *arguments: Any, **options: Any) -> Any:
    forward = partial(_plain_forward, meter, *arguments, **options)
    trace = _traces.get(current.running.lane.index) if current.running else None
    return trace.call(meter, forward) if trace else forward()


def _sync(front: Front, meter: Any, *arguments: Any, **options: Any) -> None:
    """`compute` in a step has the epoch so far, of all lanes. In a hook it has that already."""
    if not current.running:
        if not view():
            _plain_sync(meter, *arguments, **options)
        return
    total = front.run.engine.modules.meters.with_earlier(meter)
    if total is None or not options.get("should_sync", True):
        _plain_sync(meter, *arguments, **options)
        return
    own = meter._copy_state_dict()
    if current.running.lane.index == 0:
        vars(meter).update({name: total[name] for name in own})
    _plain_sync(meter, *arguments, **options | {"distributed_available": lambda: True})
    meter._cache = own


def install(front: Front) -> None:
    def sync(meter: Any, *arguments: Any, **options: Any) -> None:
        _sync(front, meter, *arguments, **options)

    if Metric.forward is not _forward:
        front.on_close(patches.METRIC.apply(_forward, sync).undo)
