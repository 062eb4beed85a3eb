"""This process's devices and cores."""

import ctypes
import math
import os
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, suppress
from pathlib import Path
from typing import Any, NamedTuple

import torch

from samestep.base import compat, deterministic
from samestep.base.errors import SamestepError
from samestep.base.seeds import CPU

# Without it, older releases of cuBLAS may give other bits in each run.
CUBLAS_WORKSPACE = "CUBLAS_WORKSPACE_CONFIG", ":4096:8"


class Visible(NamedTuple):
    """The devices that a process sees, by names that are the same in every process."""

    names: list[str]
    current: int = 0


def usable_cores() -> int:
    """A container's CPU quota counts too, which the affinity doesn't show."""
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()
    return max(1, int(min([cores or 1, *cpu_quotas()])))


def cpu_quotas(root: Path = Path("/")) -> Iterator[float]:
    """In cores, of this process's cgroup and those above it, in version 2 or 1."""
    with suppress(OSError):
        for line in (root / "proc/self/cgroup").read_text().splitlines():
            _, controllers, name = line.split(":", 2)
            if controllers and "cpu" not in controllers.split(","):
                continue
            files = ["cpu.cfs_quota_us", "cpu.cfs_period_us"] if controllers else ["cpu.max"]
            # A container may see its own cgroup as the root, under the host's name for it.
            for group in (own := Path(name.lstrip("/")), *own.parents):
                folder = root / "sys/fs/cgroup" / controllers / group
                with suppress(OSError):
                    quota, period = " ".join((folder / each).read_text() for each in files).split()
                    if quota.isdecimal():
                        yield int(quota) / int(period)


def accelerator() -> tuple[str, int]:
    """The type and the number of this host's devices, or "cpu" and 0. It starts none."""
    for kind in ("cuda", compat.plugged_in_device_type()):
        if hasattr(torch, kind) and (count := torch.get_device_module(kind).device_count()):
            return kind, count
    return "cpu", 0


def resolve(wanted: str) -> str:
    """The type of device that `Run(device=wanted)` means."""
    if wanted == "auto":
        return "cuda" if torch.cuda.device_count() else "cpu"
    if wanted not in ("cpu", "cuda", compat.plugged_in_device_type()):
        raise SamestepError(f"device must be 'auto', 'cpu' or 'cuda', not {wanted!r}.")
    if wanted != "cpu" and not torch.get_device_module(wanted).device_count():
        raise SamestepError(f"device={wanted!r} was asked for, but torch sees no GPU. Use 'cpu'.")
    return wanted


def default_variable(name: str, value: str, stack: ExitStack) -> None:
    """Sets an environment variable that is unset, until `stack` closes."""
    if name not in os.environ:
        os.environ[name] = value
        stack.callback(os.environ.pop, name, None)


def look(kind: str, stack: ExitStack) -> Visible:
    if kind == "cpu":
        return Visible([])
    default_variable(*CUBLAS_WORKSPACE, stack)
    module = torch.get_device_module(kind)
    # NCCL takes processes whose NCCL_HOSTID differs for different hosts, even on one GPU.
    host = os.environ.get("NCCL_HOSTID", "")
    names = [f"{host}{module.get_device_properties(i).uuid}" for i in range(module.device_count())]
    return Visible(names, module.current_device())


def assign(seen: Sequence[Visible]) -> list[range]:
    """Each process's devices. Processes that see the same ones divide them, in order of rank.

    No launcher's variable is needed, and `mp.spawn` and some `srun` scripts set none.
    """
    neighbours: dict[tuple[str, ...], list[int]] = {}
    for rank, visible in enumerate(seen):
        neighbours.setdefault(tuple(visible.names), []).append(rank)
    shares: dict[int, range] = {}
    for names, ranks in neighbours.items():
        each = max(1, len(names) // len(ranks))
        firsts = [position * each % len(names) for position in range(len(ranks))]
        # Device 0 is also the default, so only another shows that the script has chosen.
        current = [seen[rank].current for rank in ranks]
        if any(current) and current != firsts:
            firsts, each = current, 1
        shares |= {r: range(first, first + each) for r, first in zip(ranks, firsts, strict=True)}
    return [shares[rank] for rank in range(len(seen))]


def choose(kind: str, seen: Sequence[Visible], rank: int) -> tuple[list[torch.device], bool]:
    """This process's devices, and whether any two processes share one."""
    if kind == "cpu":
        return [CPU], False
    shares = assign(seen)
    used = {visible.names[share.start] for visible, share in zip(seen, shares, strict=True)}
    return [torch.device(kind, index) for index in shares[rank]], len(used) < len(seen)


def make_current(device: torch.device) -> None:
    """This outlasts the run: to go back to device 0 would give every process a context there."""
    if device.type != "cpu":
        torch.get_device_module(device).set_device(device)


def spare_bytes(device: torch.device) -> float:
    """What samestep may take of a GPU's free memory for copies that it could do without."""
    measure = getattr(torch.get_device_module(device), "mem_get_info", None)
    return measure(device)[0] // 4 if measure else math.inf


def make_deterministic(device: torch.device, stack: ExitStack, warn_only: bool = False) -> None:
    """Until `stack` closes, kernels are chosen the same way in every run."""
    if device.type == "cpu":
        return
    stack.callback(
        torch.use_deterministic_algorithms,
        torch.are_deterministic_algorithms_enabled(),
        warn_only=torch.is_deterministic_algorithms_warn_only_enabled(),
    )
    torch.use_deterministic_algorithms(True, warn_only=warn_only)
    stack.enter_context(deterministic.supplied(device.type))
    # torch's switch doesn't reach the flash-attn package. transformers reads this one for it.
    default_variable("FLASH_ATTENTION_DETERMINISTIC", "1", stack)
    switches: list[tuple[Any, str]] = [
        (torch.backends.cudnn, "benchmark"),
        # It would cost a kernel for each new tensor, and only code that reads garbage needs it.
        (torch.utils.deterministic, "fill_uninitialized_memory"),
    ]
    for module, name in switches:
        stack.callback(setattr, module, name, getattr(module, name))
        setattr(module, name, False)


_M_TRIM_THRESHOLD, _M_MMAP_THRESHOLD = -1, -3
_KEPT_BYTES = 1 << 30
_LARGEST_MMAP_THRESHOLD = 32 << 20


def keep_freed_memory() -> None:
    """Tells glibc's malloc to keep what each step frees, or the next would fault it in anew.

    A user's own settings are left alone.
    """
    if any(name.startswith(("MALLOC_", "GLIBC_TUNABLES")) for name in os.environ):
        return
    libc = ctypes.CDLL(None)
    if hasattr(libc, "gnu_get_libc_version"):
        # Setting either one stops glibc from adapting the other.
        libc.mallopt(_M_MMAP_THRESHOLD, _LARGEST_MMAP_THRESHOLD)
        libc.mallopt(_M_TRIM_THRESHOLD, _KEPT_BYTES)
