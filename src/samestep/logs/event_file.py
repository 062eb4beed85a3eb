"""Copies the rows of metrics.jsonl into TensorBoard's event files."""

import importlib.util
import math
import struct
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from samestep.base import limits
from samestep.base.errors import SamestepError


def require_tensorboard() -> None:
    if importlib.util.find_spec("tensorboard") is None:
        raise SamestepError(
            "TensorBoard isn't installed. Run pip install '.[tensorboard]' in samestep's clone, or "
            "leave out tensorboard=True (in a recipe, --tensorboard)."
        )


class EventFile:
    """One file for each start. Unlike SummaryWriter it has no queue for a kill to lose, and its
    files sort in the order of their writing, whatever the hosts' names and clocks.
    """

    def __init__(self, metrics: Path, step: int) -> None:
        """`metrics` has just been cut back to the checkpoint of `step`."""
        from tensorboard.compat.proto import event_pb2
        from tensorboard.summary.writer.record_writer import RecordWriter

        self._run, self._event = metrics.parent, event_pb2.Event
        folder = self._run / "tensorboard"
        folder.mkdir(exist_ok=True)
        endings = [path.suffix[1:] for path in folder.glob("events.out.tfevents.*")]
        number = max((int(each) + 1 for each in endings if each.isdecimal()), default=0)
        self._writer = RecordWriter((folder / f"events.out.tfevents.{number:06}").open("xb"))
        # At a START, TensorBoard forgets the events from that step on, so that step's rows that
        # still hold are written again. A first file gets all the rows so far.
        since = step if number else 0
        self._add(0, file_version="brain.Event:2")
        self._add(since, session_log={"status": "START"})
        for row in limits.json_rows(metrics):
            self.write(row, since)

    def write(self, row: dict[str, Any], since: int = 0) -> None:
        step = row.get("step")
        if isinstance(step, int) and step >= since:
            logged = {name: value for name, value in row.items() if name not in ("step", "epoch")}
            if values := list(self._values("", logged)):
                self._add(step, summary={"value": values})

    def _values(self, prefix: str, logged: dict[str, Any]) -> Iterator[dict[str, Any]]:
        for name, value in logged.items():
            tag = (prefix + name).encode(errors="replace").decode()
            if value is None or isinstance(value, int | float):
                yield {"tag": tag, "simple_value": math.nan if value is None else float(value)}
            elif isinstance(value, dict) and isinstance(value.get("image"), str):
                if (path := self._run / value["image"]).is_file():
                    with path.open("rb") as file:
                        data = limits.read(file, path)
                    width, height = struct.unpack(">II", data[16:24])
                    image = {"width": width, "height": height, "encoded_image_string": data}
                    yield {"tag": tag, "image": image}
            elif isinstance(value, dict):
                yield from self._values(f"{tag}/", value)

    def _add(self, step: int, **content: Any) -> None:
        event = self._event(wall_time=time.time(), step=step, **content)
        self._writer.write(event.SerializeToString())
        self._writer.flush()

    def close(self) -> None:
        self._writer.close()
