"""Knows a device's arithmetic by what a few small kernels give, and not by its name."""

import os
from typing import Any

import torch
import torch.nn.functional as F

from samestep.base.digests import digest
from samestep.base.errors import SamestepError
from samestep.comm.communicator import Communicator
from samestep.trace.rows import changed

# The vector levels of torch's own kernels on x86, as ATEN_CPU_CAPABILITY names them.
_LEVEL = "ATEN_CPU_CAPABILITY"
_LEVELS = "default", "avx2", "avx512"
# By kernel, the variable that steers its library, and a value that any current x86 CPU takes.
_VARIABLES = {
    "matrix products": ("MKL_CBWR", "COMPATIBLE"),
    "convolutions": ("ONEDNN_MAX_CPU_ISA", "AVX2"),
}
Fingerprint = dict[str, Any]


def fingerprint(device: torch.device) -> Fingerprint:
    """On a GPU the host's kernels are left out, so that hosts of several kinds can share a run."""
    threads = torch.get_num_threads()
    torch.set_num_threads(1)
    try:
        with torch.autocast(device.type, enabled=False), torch.no_grad():
            results = _results(device)
    finally:
        torch.set_num_threads(threads)
    found: Fingerprint = {
        "kernels": {name: digest({"": each})[:8] for name, each in results.items()}
    }
    if device.type == "cpu":
        found["level"] = torch.backends.cpu.get_cpu_capability().lower()
        found["variables"] = {
            name: os.environ.get(name) for name in (_LEVEL, *dict(_VARIABLES.values()))
        }
    return found


def _results(device: torch.device) -> dict[str, torch.Tensor]:
    # Whole numbers and one division, which every machine rounds alike.
    x = ((torch.arange(67 * 531, device="cpu") ** 2 % 1009 - 504).float() / 257).view(67, 531)
    x = x.to(device)
    images, filters = x.view(-1)[:8192].view(2, 16, 16, 16), x.view(-1)[:2304].view(16, 16, 3, 3)
    others = x.exp(), x.tanh(), F.gelu(x), x.softmax(1), F.layer_norm(x, (531,)), x.sum(1)
    return {
        "matrix products": x @ x.T,
        "convolutions": F.conv2d(images, filters),
        "other kernels": torch.cat([each.view(-1) for each in others]),
    }


def to_get(wanted: Fingerprint, now: Fingerprint) -> str:
    """The settings that would give a process the `wanted` arithmetic, if there are such."""
    variables, present = dict(wanted.get("variables", {})), now.get("variables", {})
    if wanted.get("level") != now.get("level") and _lower(wanted, now) == wanted.get("level", 0):
        variables[_LEVEL] = wanted["level"]
    settings = [
        f"{name}={value}" if value else f"{name} unset"
        for name, value in variables.items()
        if value != present.get(name, value)
    ]
    return f" To get that arithmetic, start with {' and '.join(settings)}." if settings else ""


def _lower(first: Fingerprint, second: Fingerprint) -> str | None:
    levels = [str(each.get("level")) for each in (first, second)]
    return min(levels, key=_LEVELS.index) if set(levels) <= set(_LEVELS) else None


def require_alike(mine: Fingerprint, comm: Communicator) -> None:
    """Every process calls this."""
    first, *others = comm.payloads("Run()", mine)
    for rank, other in enumerate(others, 1):
        if not (kinds := changed(first["kernels"], other["kernels"])):
            continue
        fix, settings = "Use devices of one kind, with one release of torch", []
        if lower := _lower(first, other):
            settings = ["=".join(_VARIABLES[each]) for each in kinds if each in _VARIABLES]
            settings += [f"{_LEVEL}={lower}"] * (first["level"] != other["level"])
        if settings:
            fix = f"Start every process with {' and '.join(settings)}, or use one kind of CPU"
        raise SamestepError(
            f"Processes 0 and {rank} round differently in {' and in '.join(kinds)}, so the bits "
            f"would depend on which process has which lanes. {fix}. To give up equal bits, pass "
            "deterministic=False."
        )
