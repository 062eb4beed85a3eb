"""Who is reading a rank or a world size outside a lane, and whether anything is made of it.

There the figure can't be every lane's. To print it, or to ask "is this rank 0?", does no harm.
"""

import dis
import functools
import itertools
import sys
from collections.abc import Iterator
from types import CodeType, FrameType
from typing import cast

from samestep.base.sites import Site

# Lightning's properties, which only pass the figure on.
_PASSING = "world_size", "num_devices", "global_rank"


def _module_of(frame: FrameType) -> str:
    return str(frame.f_globals.get("__name__", ""))


def _callers() -> list[FrameType]:
    """Outwards, up to the first that isn't torch's or ours."""
    frames = [frame := sys._getframe(1)]
    while frame.f_back and (
        frame.f_code.co_name in _PASSING or _module_of(frame).startswith(("torch.", "samestep."))
    ):
        frames.append(frame := frame.f_back)
    return frames


def is_in_a_collective() -> bool:
    """Whether torch itself is asking, as `all_gather_object` does."""
    names = [e.f_code.co_name for e in _callers() if _module_of(e).startswith("torch.distributed")]
    return bool(names) and names[-1] not in ("get_rank", "get_world_size")


def is_asked_by_lightning() -> bool:
    return _module_of(_callers()[-1]).startswith("lightning.")


def reader() -> FrameType:
    return _callers()[-1]


def frames_of_a_hook() -> list[FrameType]:
    """The script's, from the reader out to the hook that Lightning has called."""
    frames, frame = [], cast(FrameType | None, reader())
    while frame and not _module_of(frame).endswith("pytorch.trainer.call"):
        frames += [frame] * (not _module_of(frame).startswith(("lightning.", "torch.")))
        frame = frame.f_back
    return frames if frame else []


@functools.cache
def _after(code: CodeType, offset: int) -> list[dis.Instruction]:
    rest = (each for each in dis.get_instructions(code) if each.offset > offset)
    return list(
        itertools.islice((e for e in rest if e.opname not in ("EXTENDED_ARG", "TO_BOOL")), 3)
    )


def _coming(frame: FrameType | None) -> Iterator[dis.Instruction]:
    """What is done next with the value, also by the caller of a helper that returns it."""
    while frame:
        for each in _after(frame.f_code, frame.f_lasti):
            if each.opname == "RETURN_VALUE":
                break
            yield each
        else:
            return
        frame = frame.f_back


def use(may_keep_a_test: bool, may_format: bool = True) -> Site | None:
    """The line that reads the figure, unless it only prints it or compares it with 0, 1 or 2."""
    frame = _callers()[-1]
    if _module_of(frame).startswith("lightning."):
        return None
    coming = list(itertools.islice(_coming(frame), 3))
    first, second, third = (*(each.opname for each in coming), "", "", "")[:3]
    is_test = first in ("LOAD_CONST", "LOAD_SMALL_INT") and coming[0].argval in (0, 1, 2)
    is_test &= second == "COMPARE_OP" and (may_keep_a_test or "JUMP" in third)
    if is_test or first.startswith("POP_JUMP") or (may_format and first.startswith("FORMAT_")):
        return None
    return frame.f_code.co_filename, frame.f_lineno
