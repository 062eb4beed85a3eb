"""Tells a preview, `next(iter(loader))`, from the start of a loop."""

import dis
import functools
from types import CodeType, FrameType

_CALLS = ("CALL", "CALL_FUNCTION")
_BOOKKEEPING = ("PRECALL", "PUSH_NULL", "EXTENDED_ARG")


def is_next_of_iter(frame: FrameType) -> bool:
    """Whether the call that `frame` is making is the `iter` of `next(iter(name))`.

    A pass must be placed when it is made, before anything shows what it is for. A preview that
    isn't recognised costs an error after some resumes, and never a wrong one.
    """
    return frame.f_lasti in _offsets(frame.f_code)


@functools.lru_cache(maxsize=256)
def _offsets(code: CodeType) -> frozenset[int]:
    found: set[int] = set()
    steps = [each for each in dis.get_instructions(code) if each.opname not in _BOOKKEEPING]
    for first in range(len(steps) - 3):
        if [each.argval for each in steps[first : first + 2]] == ["next", "iter"]:
            call = next((i for i in range(first, len(steps)) if steps[i].opname in _CALLS), -1)
            if 0 <= call < len(steps) - 1:
                found.update(range(steps[call - 1].offset + 1, steps[call + 1].offset))
    return frozenset(found)
