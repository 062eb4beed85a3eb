"""What a piece of the script's code does with names, as its bytecode shows."""

import dis
import functools
import math
from collections.abc import Sequence
from types import CodeType, FrameType
from typing import NamedTuple

from samestep.state import frames

# Stands among the counts for `table[key] += n`.
AN_ITEM = "[]"
_ADDS = {"INPLACE_ADD": "+=", "BINARY_ADD": "+"}
_ADD_IN_PLACE = {"add_", "index_add_", "scatter_add_", "index_put_", "put_"}
_ITEMS = "BINARY_SUBSCR", "STORE_SUBSCR"


class Names(NamedTuple):
    # Variables and attributes; and those of them that it assigns or deletes.
    used: frozenset[str]
    stored: frozenset[str]
    # Those that it adds to, or keeps an extreme in; and those to which it adds a plain 1.
    counts: frozenset[str]
    ones: frozenset[str]
    # The variables that it reads before it assigns them.
    carried: frozenset[str]


@functools.lru_cache(maxsize=1024)
def of(code: CodeType, start: int = 0, end: float = math.inf) -> Names:
    """Of the instructions between two offsets, with the functions that those define."""
    steps = [
        each
        for each in dis.get_instructions(code)
        if each.opname != "EXTENDED_ARG" and start <= each.offset < end
    ]
    first: dict[str, str] = {}
    used, stored, counts, ones = set[str](), set[str](), set[str](), set[str]()
    for at, step in enumerate(steps):
        for verb in ("STORE", "DELETE", "LOAD"):
            for name in frames.names_in(step, verb):
                first.setdefault(name, verb)
        used.update(_named(step, "LOAD"), [step.argval] * (step.opname == "LOAD_CLOSURE"))
        stored.update(_named(step, "STORE"), _named(step, "DELETE"))
        for name in _named(step, "STORE") if step.opname.startswith("STORE") else ():
            if kind := _count(steps, at, name):
                (ones if kind == "one" else counts).add(name)
    for inner in (of(each.argval) for each in steps if isinstance(each.argval, CodeType)):
        used, stored = used | inner.used, stored | inner.stored
        counts, ones = counts | inner.counts, ones | inner.ones
    counts.update([AN_ITEM] * bool(used & _ADD_IN_PLACE))
    carried = {name for name in stored if first.get(name) == "LOAD"}
    return Names(*map(frozenset, (used | stored, stored, counts, ones, carried)))


def reads_to_store(frame: FrameType, name: str) -> bool:
    """Whether the statement that is assigning an attribute has used its old value."""
    lines = frame.f_code.co_lines()
    start = min(offset for offset, _, line in lines if line and line >= frame.f_lineno)
    return name in of(frame.f_code, start, frame.f_lasti).used


def _named(step: dis.Instruction, verb: str) -> list[str]:
    if step.opname.startswith(verb) and step.opname.endswith(("_ATTR", "_METHOD")):
        return [step.argval]
    is_item = step.opname == _ITEMS[verb == "STORE"] or (verb, step.argrepr) == ("LOAD", "[]")
    return [AN_ITEM] if is_item else frames.names_in(step, verb)


def _count(steps: Sequence[dis.Instruction], at: int, name: str) -> str:
    """For an assignment: "one" for `n += 1`, "count" for another sum or an extreme, or else ""."""
    last = at - 1
    while last > max(0, at - 4) and steps[last].opname.startswith(("SWAP", "ROT", "LOAD")):
        last -= 1  # the owner of an attribute, or an item's key
    sign = _ADDS.get(steps[last].opname) or steps[last].argrepr * ("BINARY" in steps[last].opname)
    left = _operands(steps, last, 1)
    if sign == "+=" or (sign == "+" and name in (AN_ITEM, *_named(steps[left - 1], "LOAD"))):
        is_one = left == last - 1 and repr(steps[left].argval) == "1"
        return "one" if is_one and name != AN_ITEM else "count"
    if steps[last].opname.startswith("CALL"):
        start = next((i for i in range(last, 0, -1) if steps[i].starts_line), 0)
        loaded = {each for step in steps[start:last] for each in _named(step, "LOAD")}
        return "count" * bool(name in loaded and loaded & {"max", "min"})
    return ""


def _operands(steps: Sequence[dis.Instruction], at: int, count: int) -> int:
    """Where the code begins that makes so many operands of the instruction `at`."""
    while at > 0 and count > 0:
        at -= 1
        count -= dis.stack_effect(steps[at].opcode, steps[at].arg, jump=False)
    return at
