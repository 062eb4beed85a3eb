"""timeline.jsonl: what depends on the wall clock, and so is kept out of metrics.jsonl."""

import contextlib
import json
import mmap
import os
import resource
import sys
import time
from pathlib import Path
from typing import Any

import torch


def append(path: Path, event: str, **fields: Any) -> None:
    row = {"event": event, "time": round(time.time(), 3), **fields}
    # A full disk is reported by the next save.
    with contextlib.suppress(OSError), path.open("a+b") as file:
        if file.tell():
            file.seek(-1, os.SEEK_END)
            if file.read(1) != b"\n":  # a kill has cut the last line short
                file.write(b"\n")
        file.write(json.dumps(row).encode() + b"\n")


def memory(device: torch.device) -> dict[str, int]:
    try:
        resident = int(Path("/proc/self/statm").read_text().split()[1]) * mmap.PAGESIZE
    except OSError:  # other systems tell only the peak
        peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
        resident = peak if sys.platform == "darwin" else peak * 1024
    if device.type == "cpu":
        return {"memory_bytes": resident}
    reserved = torch.get_device_module(device).memory_reserved(device)
    return {"memory_bytes": resident, "gpu_bytes": reserved}
