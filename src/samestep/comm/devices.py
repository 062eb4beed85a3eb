"""This process's device and cores."""

import os

import torch

from samestep.comm.placement import Placement
from samestep.errors import SamestepError
from samestep.seeds import CPU


def usable_cores() -> int:
    if hasattr(os, "sched_getaffinity"):
        return len(os.sched_getaffinity(0))
    return os.cpu_count() or 1


def choose_devices(wanted: str, placement: Placement, gpus: int) -> list[torch.device]:
    """The share of a process that sees `gpus` GPUs. It follows from the local rank alone."""
    if wanted not in ("auto", "cpu", "cuda"):
        raise SamestepError(f"device must be 'auto', 'cpu' or 'cuda', not {wanted!r}.")
    if wanted == "cpu" or (wanted == "auto" and not gpus):
        return [CPU]
    if not gpus:
        raise SamestepError("device='cuda' was asked for, but torch sees no GPU. Use 'cpu'.")
    # A scheduler may show each task only the GPU that is its own.
    if gpus == 1 and placement.launcher == "srun":
        return [torch.device("cuda", 0)]
    if placement.local_rank >= gpus:
        raise SamestepError(
            f"Process {placement.rank} is number {placement.local_rank} on its host, which shows "
            f"{gpus} GPU(s). Start at most {gpus} process(es) a host, or pass device='cpu'."
        )
    # A launcher that doesn't say how many processes the host has leaves that at 1.
    known = placement.local_size > 1 or placement.size == 1
    each = max(1, gpus // placement.local_size) if known else 1
    return [torch.device("cuda", placement.local_rank * each + i) for i in range(each)]


def activate(device: torch.device, deterministic: bool) -> None:
    """Makes `device` the current one, with kernels that are chosen the same way in every run."""
    if device.type == "cuda":
        os.environ.setdefault("CUBLAS_WORKSPACE_CONFIG", ":4096:8")
        torch.cuda.set_device(device)
        torch.cuda.init()
        if deterministic:
            torch.backends.cudnn.benchmark = False
            torch.use_deterministic_algorithms(True)
