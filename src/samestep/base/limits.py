"""How large and how deeply nested a file may be, and readers that hold to that.

docs/checkpoint-format.md states the limits. What samestep writes is held to them too, so that it
can always read it again.
"""

import json
import os
from collections.abc import Iterator
from pathlib import Path
from typing import IO, Any

from samestep.base.errors import SamestepError

MB = 1 << 20
NESTING = 200
# Of a manifest, a row, a picture or an index of weights.
FILE_BYTES = 64 * MB
# Of the JSON that holds a script's own values.
STATE_BYTES = 2048 * MB
# safetensors' own limit.
HEADER_BYTES = 100_000_000


class LimitError(SamestepError):
    """Its message begins with the name of what is too large. A caller adds the fix."""


def require_size(size: int, most: int, name: object) -> None:
    if size > most:
        raise LimitError(f"{name} has {size:,} bytes, and the limit is {most:,}")


def require_shallow(value: Any, name: object) -> None:
    level = [value]
    for _ in range(NESTING + 1):
        if not (nests := [each for each in level if isinstance(each, dict | list | tuple)]):
            return
        level = [item for e in nests for item in (e.values() if isinstance(e, dict) else e)]
    raise too_deep(name)


def too_deep(name: object) -> LimitError:
    return LimitError(f"{name} is nested deeper than the limit of {NESTING} levels")


def read(file: IO[bytes], name: object, most: int = FILE_BYTES) -> bytes:
    require_size(size := file.seek(0, os.SEEK_END), most, name)
    file.seek(0)
    return file.read(size)


def parse_json(data: bytes | str, name: object) -> Any:
    """It raises a ValueError for what isn't JSON."""
    try:
        value = json.loads(data)
    except RecursionError:
        raise too_deep(name) from None
    except MemoryError:
        raise LimitError(f"{name} holds more values than fit in memory") from None
    if len(data) > 2 * NESTING:
        require_shallow(value, name)
    return value


def read_json(path: Path, most: int = FILE_BYTES) -> Any:
    with path.open("rb") as file:
        return parse_json(read(file, path.name, most), path.name)


def lines(file: IO[bytes], name: object) -> Iterator[bytes]:
    while line := file.readline(FILE_BYTES + 1):
        if len(line) > FILE_BYTES:
            raise LimitError(f"{name} has a line of more than the limit of {FILE_BYTES:,} bytes")
        yield line


def json_rows(path: Path) -> Iterator[dict[str, Any]]:
    """It passes over a line that a kill has cut short, or an editor has spoilt."""
    with path.open("rb") as file:
        for number, line in enumerate(lines(file, path), 1):
            try:
                row = parse_json(line.decode(errors="replace"), f"line {number} of {path}")
            except ValueError:
                continue
            if isinstance(row, dict):
                yield row
