"""Memory for the large results of collectives."""

import ctypes
import mmap

import torch

# From this size on, malloc takes new pages from the kernel for every tensor.
LARGE_BYTES = 32 << 20


def large_like(tensor: torch.Tensor) -> torch.Tensor:
    """Like `empty_like`, with huge pages: faulting in small ones takes longer than a sum."""
    result = torch.empty_like(tensor)
    if result.is_cpu and hasattr(mmap, "MADV_HUGEPAGE"):
        skipped = -result.data_ptr() % mmap.PAGESIZE
        start, size = result.data_ptr() + skipped, result.nbytes - skipped
        # Only a hint, so a kernel that refuses it does no harm.
        ctypes.CDLL(None).madvise(ctypes.c_void_p(start), ctypes.c_size_t(size), mmap.MADV_HUGEPAGE)
    return result
