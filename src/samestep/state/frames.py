"""The script's frames: their variables, and the `for` statements that are open in them."""

import builtins
import ctypes
import dis
import functools
import inspect
import sys
from collections.abc import Container, Iterator
from types import CodeType, FrameType, ModuleType
from typing import Any, NamedTuple

from samestep.base import sites

UNBOUND: Any = object()
_WRITES_THROUGH = sys.version_info >= (3, 13)  # PEP 667


def package_of(module_name: object) -> str:
    return str(module_name).partition(".")[0]


@functools.cache
def is_script_file(filename: str) -> bool:
    if filename.startswith("<"):  # typed, executed, or sent to this process by cloudpickle
        return not filename.startswith("<frozen")
    is_installed = "-packages" in filename or filename.startswith(sites.PACKAGE)
    return sites.is_users(filename) and not is_installed


def callers() -> Iterator[FrameType]:
    """From the innermost outwards, without samestep's own."""
    frame: FrameType | None = sys._getframe(1)
    while frame:
        if not frame.f_code.co_filename.startswith(sites.PACKAGE):
            yield frame
        frame = frame.f_back


def of_script(packages: Container[str] = ()) -> list[FrameType]:
    """The outermost first. `packages` count as the script, although they are installed."""
    return [each for each in callers() if is_script(each, packages)][::-1]


def innermost() -> FrameType | None:
    return next((each for each in callers() if is_script_file(each.f_code.co_filename)), None)


def is_script(frame: FrameType, packages: Container[str]) -> bool:
    return is_script_file(frame.f_code.co_filename) or (
        package_of(frame.f_globals.get("__name__")) in packages
    )


def is_function(frame: FrameType) -> bool:
    return bool(frame.f_code.co_flags & inspect.CO_OPTIMIZED)


def variables(frame: FrameType) -> dict[str, Any]:
    found = dict(held := frame.f_locals)
    if is_function(frame) and not _WRITES_THROUGH:
        held.clear()  # it is a copy, and would keep the values alive
    return found


def assign(frame: FrameType, name: str, value: Any) -> None:
    """As a debugger does. A name that the function doesn't have is dropped."""
    held = frame.f_locals
    held[name] = value
    if is_function(frame) and not _WRITES_THROUGH:
        ctypes.pythonapi.PyFrame_LocalsToFast(ctypes.py_object(frame), ctypes.c_int(0))
        held.clear()


class Statement(NamedTuple):
    """A `for` statement, whose own iterator no variable holds."""

    start: int
    end: int
    line: int
    # What its expression loads, in order: a name with its attributes, or () for a constant.
    loads: list[tuple[str, ...]]
    targets: list[str]
    # The targets that the code ever reads.
    used: list[str]
    most_arguments: int

    def values(self, frame: FrameType) -> list[Any]:
        """Of its `loads`, as far as they can be had without running the script's code."""
        scope, found = {**vars(builtins), **frame.f_globals, **variables(frame)}, []
        for names in self.loads:
            value = scope.get(names[0], UNBOUND) if names else UNBOUND
            for name in names[1:]:
                value = _attribute(value, name)
            found.append(value)
        return found


def _attribute(value: Any, name: str) -> Any:
    if isinstance(value, ModuleType):
        return vars(value).get(name, UNBOUND)
    return inspect.getattr_static(value, name, UNBOUND)


def open_statements(frame: FrameType) -> list[Statement]:
    """The outermost first."""
    return [e for e in _statements(frame.f_code) if e.start <= frame.f_lasti < e.end]


def asking_statement(frame: FrameType) -> Statement:
    """The `for` that is asking for its next item, or else what stands on the present line."""
    found = (each for each in _statements(frame.f_code) if each.start == frame.f_lasti)
    line = frame.f_lineno
    return next(found, None) or Statement(
        0, 0, line, _loads(_on_line(frame.f_code, line)), [], [], 0
    )


def _loads(steps: list[dis.Instruction]) -> list[tuple[str, ...]]:
    loads: list[tuple[str, ...]] = []
    for each in steps:
        if each.opname in ("LOAD_ATTR", "LOAD_METHOD") and loads:
            loads[-1] += (each.argval,) * bool(loads[-1])
        loads += [(name,) for name in names_in(each, "LOAD")]
        loads += [()] * (each.opname in ("LOAD_CONST", "LOAD_SMALL_INT"))
    return loads


def names_in(step: dis.Instruction, verb: str) -> list[str]:
    """The variables that an instruction loads or stores. Some do both, or take two."""
    kinds = "FAST", "NAME", "GLOBAL", "DEREF"
    if not any(f"{verb}_{kind}" in step.opname for kind in kinds):
        return []
    names = list(step.argval) if isinstance(step.argval, tuple) else [step.argval]
    is_mixed = step.opname.startswith("STORE") and "LOAD" in step.opname
    return [names[verb == "LOAD"]] if is_mixed else names


@functools.lru_cache(maxsize=256)
def _statements(code: CodeType) -> list[Statement]:
    steps = [each for each in dis.get_instructions(code) if each.opname != "EXTENDED_ARG"]
    read = {name for each in steps for name in names_in(each, "LOAD")} | {*code.co_cellvars}
    read |= {name for inner in codes_in(code) if inner is not code for name in inner.co_names}
    found = []
    for at, step in enumerate(steps):
        if step.opname != "FOR_ITER":
            continue
        first, depth = at, 0
        while first and depth < 1:  # back to where the expression began
            first -= 1
            depth += dis.stack_effect(steps[first].opcode, steps[first].arg, jump=False)
        loads = _loads(steps[first:at])
        targets: list[str] = []
        wanted = 1
        for each in steps[at + 1 :]:
            wanted += (each.arg or 0) - 1 if each.opname == "UNPACK_SEQUENCE" else 0
            targets += names_in(each, "STORE")
            if len(targets) >= wanted or not each.opname.startswith(("UNPACK", "STORE")):
                break
        calls = [each.arg or 0 for each in steps[first:at] if each.opname.startswith("CALL")]
        line = next(n for a, b, n in code.co_lines() if a <= step.offset < b) or 0
        used = [name for name in targets if name in read]
        found.append(
            Statement(step.offset, step.argval, line, loads, targets, used, max(calls, default=0))
        )
    return found


@functools.lru_cache(maxsize=256)
def read_below_the_loop(code: CodeType, start: int) -> list[str]:
    """What the `for` at `start` assigns before it reads it, and the code below reads first."""
    end = next((each.end for each in _statements(code) if each.start == start), start)
    inside: dict[str, str] = {}
    below: dict[str, str] = {}
    for step in (each for each in dis.get_instructions(code) if each.offset > start):
        for verb in ("STORE", "LOAD"):
            for name in names_in(step, verb):
                (inside if step.offset < end else below).setdefault(name, verb)
    return [name for name in inside if (inside[name], below.get(name)) == ("STORE", "LOAD")]


def variable_names(code: CodeType) -> set[str]:
    """All that it or its inner functions load as variables."""
    steps = (step for each in codes_in(code) for step in dis.get_instructions(each))
    return {name for step in steps for name in names_in(step, "LOAD")} | {*code.co_cellvars}


def codes_in(code: CodeType) -> Iterator[CodeType]:
    yield code
    for each in code.co_consts:
        if isinstance(each, CodeType):
            yield from codes_in(each)


@functools.lru_cache(maxsize=256)
def _on_line(code: CodeType, line: int) -> list[dis.Instruction]:
    spans = [range(first, end) for first, end, number in code.co_lines() if number == line]
    return [e for e in dis.get_instructions(code) if any(e.offset in span for span in spans)]


def reads_counts() -> bool:
    """Whether the script's innermost function looks at `run.steps`, a position or an index."""
    innermost = of_script()[-1:]
    return any({"index", "steps", "position"}.intersection(e.f_code.co_names) for e in innermost)


def words_of_caller() -> str:
    """The names on the script's line. They tell one place from another after lines have moved."""
    frame = innermost()
    return _words(frame.f_code, frame.f_lineno) if frame else ""


def open_lines() -> list[tuple[CodeType, int]]:
    return [(each.f_code, each.f_lineno) for each in of_script()]


def words_of_callers(outer: Container[tuple[CodeType, int]]) -> str:
    """The same for all the script's calls that are open, but for the `outer` ones."""
    return "; ".join(_words(*each) for each in open_lines() if each not in outer)


@functools.cache
def _words(code: CodeType, line: int) -> str:
    steps = _on_line(code, line)
    names = {name for each in steps for verb in ("LOAD", "STORE") for name in names_in(each, verb)}
    return " ".join([code.co_name, *sorted(names)])
