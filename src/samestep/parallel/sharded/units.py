"""Divides a model into *units*, whose weights are gathered together."""

from collections import defaultdict
from collections.abc import Iterator
from typing import Any

from torch import nn

from samestep.base.errors import SamestepError

_LISTS = nn.ModuleList, nn.ModuleDict, nn.Sequential


def blocks_of(model: nn.Module, kinds: Any) -> list[nn.Module]:
    """The modules of these classes, or else the repeated blocks."""
    if kinds is None:
        return list(_repeated(model))
    kinds = tuple(kinds) if isinstance(kinds, list | tuple | set | frozenset) else (kinds,)
    for kind in kinds:
        if not (isinstance(kind, type) and issubclass(kind, nn.Module)):
            what = f"a {type(kind).__name__}" if isinstance(kind, nn.Module) else repr(kind)
            raise SamestepError(f"units takes module classes, as in units=Block, and not {what}.")
        if not any(isinstance(each, kind) for each in model.modules()):
            raise SamestepError(
                f"The model has no {kind.__name__}. Give units the class of its repeated block, "
                "or leave units out."
            )
    return [each for each in model.modules() if isinstance(each, kinds)]


def _has_weights(module: nn.Module) -> bool:
    return next(module.parameters(), None) is not None


def _repeated(module: nn.Module) -> Iterator[nn.Module]:
    """The outermost members of a list in which a class with weights comes several times."""
    children = list(filter(_has_weights, module.children()))
    by_class = defaultdict(list)
    for child in children if isinstance(module, _LISTS) else ():
        by_class[type(child)].append(child)
    for child in children:
        # Stages, or pairs of attention and feed-forward, are lists of blocks themselves.
        is_block = len(by_class[type(child)]) > 1 and not isinstance(child, _LISTS)
        yield from [child] if is_block else _repeated(child)


def divide(model: nn.Module, blocks: list[nn.Module]) -> list[list[nn.Module]]:
    """Each unit's modules. Besides the blocks, each largest subtree without one is a unit."""
    is_block, seen = set(blocks).__contains__, set[nn.Module]()
    units: list[list[nn.Module]] = []

    def visit(module: nn.Module, unit: list[nn.Module] | None) -> None:
        if module in seen or not _has_weights(module):
            return
        seen.add(module)
        if unit is None or is_block(module):
            units.append(unit := [])
            is_list = isinstance(module, nn.ModuleList | nn.ModuleDict) or module is model
            is_open = not is_block(module) and (is_list or any(map(is_block, module.modules())))
        else:
            is_open = False
        unit.append(module)
        for child in module.children():
            visit(child, None if is_open else unit)

    visit(model, None)
    return units
