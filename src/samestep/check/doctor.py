"""`samestep doctor`: what a run would find here."""

import platform
import socket
import statistics
import time
from collections.abc import Callable

import torch

from samestep.comm import placement
from samestep.comm.devices import usable_cores
from samestep.metrics import Sum
from samestep.run import Run

_GRADIENT_BYTES = 32 << 20


def examine(device: str, transport: str) -> None:
    """Every process calls this."""
    place = placement.detect()
    with Run(lanes=place.size, threads=1, device=device, transport=transport) as run:
        device_module = torch.get_device_module(run.device)
        name = "" if run.device.type == "cpu" else device_module.get_device_name(run.device)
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
        links = run.engine.comm.links
        if links and run.transport != "shared":
            run.print(f"backend: {links.transfers.backend}")
        latency_us = _seconds(lambda: run.gather(0), 200) * 1e6
        run.print(f"latency: {latency_us:,.0f} µs for an all-gather between the hosts' CPUs")
        rate = _GRADIENT_BYTES / _seconds(_summing(run), 7) / 1e6
        run.print(f"bandwidth: {rate:,.0f} MB/s of gradient summed and shared, as in training")


def _summing(run: Run) -> Callable[[], None]:
    weights = torch.nn.Parameter(torch.zeros(_GRADIENT_BYTES // 4, device=run.device))
    run.track(weights=weights)

    def backward() -> None:
        run.backward(lambda _: Sum(weights), run.split(torch.zeros(run.lanes))).item()
        weights.grad = None

    return backward


def _seconds(action: Callable[[], object], repeats: int) -> float:
    times = []
    for _ in range(repeats):
        began = time.perf_counter()
        action()
        times.append(time.perf_counter() - began)
    return statistics.median(times)
