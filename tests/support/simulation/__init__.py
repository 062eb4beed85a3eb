"""A simulated accelerator, "sim", and an NCCL-like backend for it, "strict".

`install()` can't be undone, so call it only in a child process.
"""

import functools

from . import device, kernels, strict
from .device import Counts, counting, stall
from .strict import fail_transfers, sent_bytes, stall_transfers

__all__ = [
    "Counts",
    "counting",
    "fail_transfers",
    "install",
    "sent_bytes",
    "stall",
    "stall_transfers",
]


@functools.cache
def install():
    device.register()
    kernels.register()
    strict.register()
