"""Counts a cross entropy's targets where autograd's graph doesn't show them.

An evaluation has no graph, and torch.compile's is one node.
"""

import inspect
import sys
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F

from samestep.base import compat, patches


class Averaged(list[tuple[torch.Tensor, Callable[[], torch.Tensor]]]):
    """Each cross entropy that a lane has averaged, with a way to count its targets."""

    def __init__(self) -> None:
        self.has_sum = False  # whether it has also summed one
        self._values: list[torch.Tensor] = []

    def add(self, loss: torch.Tensor, target: torch.Tensor, options: dict[str, Any]) -> None:
        self.append((loss, partial(_count, target, options)))
        self._values.append(loss.detach().to(torch.double, copy=True))  # before any `loss += ...`

    def count_of(self, value: Any, otherwise: Any) -> Any:
        """The targets of the cross entropy that has this value. No GPU is waited for."""
        for loss, (_, count) in zip(self._values, self, strict=True):
            is_it = (loss == value) | (loss.isnan() & (value != value))
            otherwise = torch.where(is_it, count(), otherwise)
        return otherwise


class _Counted(threading.local):
    averaged: Averaged | None = None


_counted = _Counted()


@contextmanager
def averaging() -> Iterator[Averaged]:
    """In a lane."""
    _counted.averaged = found = Averaged()
    try:
        yield found
    finally:
        _counted.averaged = None


def _count(target: torch.Tensor, options: dict[str, Any]) -> torch.Tensor:
    kept: torch.Tensor = target != options.get("ignore_index", -100)
    weight = options.get("weight")
    return (kept if weight is None else kept * weight[target * kept]).sum()


def _counting(plain: Callable[..., Any]) -> Callable[..., Any]:
    """For the kernels that torch's functions call, however the script has imported those."""

    def counting(input: Any, target: Any, *others: Any, **options: Any) -> Any:
        loss = plain(input, target, *others, **options)
        if not torch.compiler.is_compiling() and (found := _counted.averaged) is not None:
            given = dict(zip(("weight", "reduction", "ignore_index"), others, strict=False))
            given |= options
            reduction = given.get("reduction", compat.MEAN)
            if reduction == compat.MEAN and not target.is_floating_point():
                found.add(loss, target, given)
            found.has_sum |= reduction == compat.SUM
        return loss

    return counting


_COUNTING = [
    _counting(getattr(patches.CROSS_ENTROPY.owner, e)) for e in patches.CROSS_ENTROPY.names
]


def counting_targets() -> patches.Applied:
    """For `averaging`. An evaluation builds no graph in which to find what a loss is a mean of."""
    return patches.CROSS_ENTROPY.apply(*_COUNTING)


_compiler_patch: list[patches.Applied] = []


def prepare_compiler() -> None:
    """If the script has imported it."""
    compat.use_static_shapes()
    if not _compiler_patch and "torch._dynamo" in sys.modules:
        plain = patches.FX_COMPILE.original()

        def compile_graph(tracer: Any, module: Any, *others: Any) -> Any:
            if tracer.export or not (entropies := _entropies_in(module.graph)):
                return plain(tracer, module, *others)
            finish = _give_out(module, entropies)
            return partial(finish, plain(tracer, module, *others))

        _compiler_patch.append(patches.FX_COMPILE.apply(compile_graph))


def release_compiler() -> None:
    compat.allow_dynamic_shapes()
    if _compiler_patch:
        _compiler_patch.pop().undo()


def _entropies_in(graph: Any) -> dict[Any, dict[str, Any]]:
    """The nodes that average over targets, with their arguments."""
    found: dict[Any, dict[str, Any]] = {}
    for node in (each for each in graph.nodes if each.target in (F.cross_entropy, F.nll_loss)):
        given = inspect.signature(node.target).bind(*node.args, **node.kwargs).arguments
        is_mean = given.get("reduction", "mean") == "mean"
        if is_mean and not given["target"].meta["example_value"].is_floating_point():
            found[node] = {k: given[k] for k in ("target", "weight", "ignore_index") if k in given}
    return found


def _terms_at(node: Any) -> list[compat.Term]:
    """The compiler's stand-ins for tensors have a graph, as real ones do."""
    example = getattr(node, "meta", {}).get("example_value")
    try:
        return compat.terms_of(example) if isinstance(example, torch.Tensor) else []
    except RuntimeError:  # they have no values
        return []


def _give_out(module: Any, entropies: dict[Any, dict[str, Any]]) -> Callable[..., Any]:
    """Adds their values and arguments to the graph's outputs. The result takes those off again."""
    graph, end = module.graph, module.graph.find_nodes(op="output")[0]
    own, extra, names = list(end.args[0]), [], [["loss", *each] for each in entropies.values()]
    # By the memory of a term's count, the position of its cross entropy.
    origins: dict[int, int] = {}
    for at, (node, given) in enumerate(entropies.items()):
        for term in (each for each in _terms_at(node) if each.targets):
            origins.setdefault(compat.storage_id(term.count), at)
        with graph.inserting_after(node):
            value = graph.call_method("detach", (node,))
        with graph.inserting_after(value):
            extra += [graph.call_method("clone", (value,)), *given.values()]
    losses = {}
    for position, terms in enumerate(map(_terms_at, own)):
        ats = [origins.get(compat.storage_id(e.count)) if e.targets else None for e in terms]
        if any(at is not None for at in ats):
            losses[position] = [(at, e.has_factor) for at, e in zip(ats, terms, strict=True)]
    end.args = ((*own, *extra),)
    module.recompile()
    size = len(own)

    def finish(compiled: Callable[..., Any], *arguments: Any) -> Any:
        averaged = _counted.averaged
        _counted.averaged = None  # a backend may run the plain kernels
        try:
            outputs = list(compiled(*arguments))
        finally:
            _counted.averaged = averaged
        rest = iter(outputs[size:])
        found = [{name: next(rest) for name in each} for each in names]
        if averaged is not None:
            for each in found:
                averaged.add(each["loss"], each["target"], each)
        for position, terms in losses.items():
            outputs[position] = loss = outputs[position].clone()
            loss.grad_fn.metadata[compat.TERMS] = [
                compat.UNKNOWN_TERM if at is None else _term(found[at], has_factor)
                for at, has_factor in terms
            ]
        return tuple(outputs[:size])

    return finish


def _term(given: dict[str, Any], has_factor: bool) -> compat.Term:
    count = _count(given["target"], given).double()
    return compat.Term(count, False, given["target"].numel() or 1, has_factor)
