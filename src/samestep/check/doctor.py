"""`samestep doctor`: what a run would find here."""

import platform
import socket
import statistics
import time
from collections.abc import Callable

import torch

from samestep.comm import placement
from samestep.comm.devices import usable_cores
from samestep.run import Run

_LARGE_BYTES = 8 << 20


def examine(device: str, transport: str) -> None:
    """Every process calls this."""
    place = placement.detect()
    with Run(lanes=place.size, threads=1, device=device, transport=transport) as run:
        name = torch.cuda.get_device_name(run.device) if run.device.type == "cuda" else ""
        mine = (
            f"host {socket.gethostname()}, device {run.device} {name}".rstrip()
            + f", {run.threads} thread of {usable_cores()} cores, Python "
            f"{platform.python_version()}, torch {torch.__version__}"
        )
        run.print(f"launcher: {place.launcher}\nprocesses: {run.world_size}")
        for rank, line in enumerate(run.gather(mine)):
            run.print(f"  {rank}: {line}")
        run.print(f"transport: {run.transport}")
        if run.world_size == 1:
            run.print("There is no link to measure. Use `samestep doctor -n 2`.")
            return
        large = torch.zeros(_LARGE_BYTES if run.is_main else 0, dtype=torch.uint8)
        run.print(f"latency: {_seconds(lambda: run.gather(0), 200) * 1e6:,.0f} µs for all to meet")
        rate = _LARGE_BYTES / _seconds(lambda: run.broadcast(large), 9) / 1e6
        run.print(f"bandwidth: {rate:,.0f} MB/s from process 0 to each of the others")


def _seconds(action: Callable[[], object], repeats: int) -> float:
    times = []
    for _ in range(repeats):
        began = time.perf_counter()
        action()
        times.append(time.perf_counter() - began)
    return statistics.median(times)
