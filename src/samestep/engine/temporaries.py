"""What a `run.parts` body assigns and the code below it reads, such as `loss`.

That would be the value of a process's last lane, which depends on the number of processes. It gets
that of the first lane, so the main process always has lane 0's, as rank 0 would under DDP.
"""

from collections.abc import Generator, Iterator
from contextlib import closing
from typing import Any

from samestep.state import frames


def of_the_first_lane(parts: Generator[Any, None, None]) -> Iterator[Any]:
    first: dict[str, Any] = {}
    count = 0
    with closing(parts):
        for count, part in enumerate(parts, 1):
            yield part
            if count == 1 and (frame := frames.innermost()):
                names = frames.read_below_the_loop(frame.f_code, frame.f_lasti)
                held = frames.variables(frame) if names else {}
                first = {name: held[name] for name in names if name in held}
                del frame, held
    if count > 1 and first and (frame := frames.innermost()):
        for name, value in first.items():
            frames.assign(frame, name, value)
