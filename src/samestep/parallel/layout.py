"""Where each parameter lies in a flat row of bytes, and who updates which part. Pure functions.

The row is cut into *segments* that depend on the parameters and the lane count alone. Processes
own whole segments, so the same kernels run on the same pieces whatever the process count.
"""

import heapq
from collections.abc import Hashable, Sequence
from typing import NamedTuple

_ALIGNMENT = 64


class Item(NamedTuple):
    """A parameter: its number of elements, their size, and what must match within a segment."""

    numel: int
    itemsize: int
    kind: Hashable


class Piece(NamedTuple):
    """Elements `start` to `stop` of a parameter, which lie at byte `offset` of the row."""

    parameter: int
    start: int
    stop: int
    offset: int


class Segment(NamedTuple):
    start: int
    stop: int
    pieces: list[Piece]


def _round_up(size: int) -> int:
    return -(-size // _ALIGNMENT) * _ALIGNMENT


def arrange(items: Sequence[Item], lanes: int, max_bytes: int) -> tuple[list[int], list[Segment]]:
    """Each parameter's offset, and the segments, which tile the row."""
    total = sum(_round_up(item.numel * item.itemsize) for item in items)
    count = lanes * max(1, -(-total // (lanes * max_bytes)))
    length = _round_up(-(-total // count))
    kinds = {kind: rank for rank, kind in enumerate(dict.fromkeys(item.kind for item in items))}

    offsets = [0] * len(items)
    segments: list[Segment] = []
    offset, kind = 0, None
    for index in sorted(range(len(items)), key=lambda index: kinds[items[index].kind]):
        item, start = items[index], 0
        offsets[index] = offset
        while start < item.numel:
            if offset % length == 0 or item.kind != kind:
                segments.append(Segment(offset, offset, []))
                kind = item.kind
            stop = min(item.numel, start + (length - offset % length) // item.itemsize)
            segments[-1].pieces.append(Piece(index, start, stop, offset))
            offset += _round_up((stop - start) * item.itemsize)
            segments[-1] = segments[-1]._replace(stop=offset)
            start = stop
    return offsets, segments


def deal(segments: Sequence[Segment], processes: int) -> list[list[Segment]]:
    """Each process's segments. Each segment goes to the process that has the fewest bytes so far.

    So every layer is spread over all processes, and whichever gradient the backward pass has just
    finished can leave on all links at once.
    """
    owned: list[list[Segment]] = [[] for _ in range(processes)]
    loads = [(0, process) for process in range(processes)]
    for segment in segments:
        size, process = loads[0]
        owned[process].append(segment)
        heapq.heapreplace(loads, (size + segment.stop - segment.start, process))
    return owned


def stages(segments: Sequence[Segment], min_bytes: int) -> list[range]:
    """The segments' positions, in consecutive groups of at least `min_bytes` but for the last."""
    found, first, size = [], 0, 0
    for position, segment in enumerate(segments, 1):
        size += segment.stop - segment.start
        if size >= min_bytes or position == len(segments):
            found.append(range(first, position))
            first, size = position, 0
    return found


def runs(segments: Sequence[Segment], items: Sequence[Item]) -> list[Segment]:
    """The segments of each kind, joined into one."""
    joined: dict[Hashable, Segment] = {}
    for segment in segments:
        kind = items[segment.pieces[0].parameter].kind
        joined[kind] = joined.get(kind, segment)._replace(stop=segment.stop)
    return list(joined.values())
