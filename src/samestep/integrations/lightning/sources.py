"""What the source of a hook or a step shows about its attributes. A plain int or list can't."""

import ast
import inspect
import textwrap
from collections.abc import Iterator
from functools import lru_cache
from types import CodeType, FunctionType
from typing import Any, NamedTuple

from samestep.base import sites

RANKS = "Or run the stock script with `samestep run --ranks`."
RANK, SIZE = "rank", "world_size"
# The attributes and functions that give each figure.
SPELLINGS = {
    RANK: frozenset({"global_rank", "get_rank"}),
    SIZE: frozenset({"world_size", "num_devices", "get_world_size"}),
}
_FILLING = {"append", "appendleft", "extend", "add", "update", "setdefault", "clear"}


@lru_cache(maxsize=1024)
def _nodes(code: CodeType) -> list[Any]:
    """Of a function, with the file's line numbers. There are none if it has no source."""
    try:
        lines, first = inspect.getsourcelines(code)
        tree = ast.parse("if 1:\n" + textwrap.indent("".join(lines), " "))
    except (OSError, SyntaxError):
        return []
    return list(ast.walk(ast.increment_lineno(tree, first - 2)))


def _name(node: Any) -> str:
    return str(getattr(node, "attr", None) or getattr(node, "id", ""))


def _pairs(target: Any, value: Any) -> Iterator[tuple[Any, Any]]:
    if not isinstance(target, ast.Tuple):
        yield target, value
        return
    is_paired = isinstance(value, ast.Tuple) and len(value.elts) == len(target.elts)
    for index, each in enumerate(target.elts):
        yield from _pairs(each, value.elts[index] if is_paired else ast.Starred(value))


class Assigned(NamedTuple):
    """`owner.name = value`, where the value is made from a figure, or is the plain figure."""

    owner: str
    name: str
    is_plain: bool
    # If the value is a call: the positions and keywords of the arguments that are, and how.
    given: dict[Any, bool]


@lru_cache(maxsize=1024)
def assigned(code: CodeType, line: int, names: tuple[tuple[str, bool], ...]) -> list[Assigned]:
    """From `line` on, which reads the figure. `names` stand for it, and say if they are plain."""
    known, found = dict(names), []

    def has_it(value: Any) -> bool:
        return any(_name(each) in known for each in ast.walk(value))

    def is_plain(value: Any) -> bool:
        if isinstance(value, ast.IfExp):  # `get_rank() if is_initialized() else 0`
            return is_plain(value.body) and isinstance(value.orelse, ast.Constant)
        is_bare_call = isinstance(value, ast.Call) and not (value.args or value.keywords)
        return known.get(_name(value.func if is_bare_call else value), False)

    statements: list[Any] = [e for e in _nodes(code) if isinstance(e, ast.Assign | ast.AnnAssign)]
    for each in sorted(statements, key=lambda each: each.lineno):
        wholes = getattr(each, "targets", None) or [each.target]
        is_here = each.lineno <= line and not isinstance(each.value, ast.Tuple)
        for target, value in (pair for whole in wholes for pair in _pairs(whole, each.value)):
            if each.end_lineno < line or not value or not (is_here or has_it(value)):
                continue
            arguments = [*enumerate(getattr(value, "args", []))] if type(value) is ast.Call else []
            arguments += [(e.arg, e.value) for e in getattr(value, "keywords", [])]
            given = {key: is_plain(argument) for key, argument in arguments if has_it(argument)}
            known |= {_name(target): is_plain(value)} if _name(target) else {}
            if isinstance(target, ast.Attribute) and not isinstance(value, ast.Compare):
                found.append(Assigned(_name(target.value), target.attr, is_plain(value), given))
    return found


@lru_cache(maxsize=1024)
def read_in(code: CodeType) -> frozenset[str]:
    """The outer variables, and the module's attributes, whose contents a function uses.

    To fill one, to count in it or to give it another name is no use.
    """
    nodes, unused = _nodes(code), set[Any]()
    for each in nodes:
        if isinstance(each, ast.Attribute) and each.attr in _FILLING:
            unused.update(ast.walk(each))
        elif isinstance(each, ast.Compare) and isinstance(each.ops[0], ast.In | ast.NotIn):
            unused.update(ast.walk(each.comparators[0]))
        elif isinstance(each, ast.Subscript) and not isinstance(each.ctx, ast.Load):
            unused.update(ast.walk(each.value))
        elif isinstance(each, ast.Assign) and isinstance(each.targets[0], ast.Name):
            unused.add(each.value)
    counts = {name for each in nodes for name in _counted_in(each)}
    own = {e.id for e in nodes if isinstance(e, ast.Name) and isinstance(e.ctx, ast.Store)}
    own = (own | {*code.co_varnames}) - {"self", "pl_module", *code.co_freevars}
    loads = (each for each in nodes if isinstance(getattr(each, "ctx", None), ast.Load))
    return frozenset(_name(e) for e in loads if e not in unused and _root(e) not in own) - counts


def _counted_in(node: Any) -> set[str]:
    """The table whose entry a statement makes from the table itself."""
    target = node.targets[0] if isinstance(node, ast.Assign) else getattr(node, "target", None)
    if not isinstance(target, ast.Subscript) or not isinstance(node, ast.Assign | ast.AugAssign):
        return set()
    source = node if isinstance(node, ast.AugAssign) else node.value
    is_count = ast.unparse(target.value) in map(ast.unparse, ast.walk(source))
    return {_name(target.value)} if is_count else set()


def _root(node: Any) -> str:
    return _root(node.value) if isinstance(node, ast.Attribute | ast.Subscript) else _name(node)


def read_in_training(module: Any) -> frozenset[str]:
    """By `training_step`, and by the script's functions, methods and callables that it names."""
    names, seen, waiting = set[str](), set[int](), [module.training_step]
    while waiting:
        value = waiting.pop()
        value = getattr(value, "__func__", value)
        if id(value) in seen:
            continue
        seen.add(id(value))
        if isinstance(value, list | tuple):
            waiting += filter(callable, value[:100])
        elif not isinstance(value, FunctionType):
            methods = (getattr(type(value), each, None) for each in ("forward", "__call__"))
            waiting += [each for each in methods if isinstance(each, FunctionType)]
        elif hasattr(value, "__wrapped__"):
            waiting.append(value.__wrapped__)
        elif sites.is_users(value.__code__.co_filename):
            names |= read_in(value.__code__)
            used = {*map(_name, _nodes(value.__code__))}
            # `self(x)` calls forward.
            is_called = any(_name(getattr(e, "func", 0)) == "self" for e in _nodes(value.__code__))
            for name in used | {"forward"} if is_called else used:
                waiting += inspect.getattr_static(module, name, None), value.__globals__.get(name)
            waiting += map(_contents, value.__closure__ or ())
    return frozenset(names)


def _contents(cell: Any) -> Any:
    try:
        return cell.cell_contents
    except ValueError:  # it is yet to be assigned
        return None
