"""This process's device and cores."""

import os

import torch

from samestep.cluster.placement import Placement
from samestep.errors import SamestepError
from samestep.seeds import CPU


def usable_cores() -> int:
    if hasattr(os, "sched_getaffinity"):
        return len(os.sched_getaffinity(0))
    return os.cpu_count() or 1


def choose_device(wanted: str, placement: Placement, gpus: int) -> torch.device:
    """The device for a process that sees `gpus` GPUs. It follows from the local rank alone."""
    if wanted not in ("auto", "cpu", "cuda"):
        raise SamestepError(f"device must be 'auto', 'cpu' or 'cuda', not {wanted!r}.")
    if wanted == "cpu" or (wanted == "auto" and not gpus):
        return CPU
    if not gpus:
        raise SamestepError("device='cuda' was asked for, but torch sees no GPU. Use 'cpu'.")
    if placement.local_rank >= gpus:
        raise SamestepError(
            f"Process {placement.rank} is number {placement.local_rank} on its host, which shows "
            f"{gpus} GPU(s). Start at most {gpus} process(es) a host, or pass device='cpu'."
        )
    return torch.device("cuda", placement.local_rank)


def activate(device: torch.device) -> None:
    """Makes `device` the current one, with kernels that are chosen the same way in every run."""
    if device.type == "cuda":
        os.environ.setdefault("CUBLAS_WORKSPACE_CONFIG", ":4096:8")
        torch.cuda.set_device(device)
        torch.cuda.init()
        torch.backends.cudnn.benchmark = False
        torch.backends.cudnn.deterministic = True
