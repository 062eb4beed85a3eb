"""Keeps torch.compile's choice of kernels independent of who hosts a lane."""

import sys
import threading
from contextvars import ContextVar
from typing import Any

# Reading torch's settings is slow. By its version they belong to a thread or to a context.
_set_on_thread: ContextVar[int] = ContextVar("samestep static shapes", default=0)


def use_static_shapes() -> None:
    """Otherwise a lane's kernels depend on the shapes that its process has compiled before.

    The settings belong to a thread, so each lane's thread calls this.
    """
    dynamo = sys.modules.get("torch._dynamo")
    if not dynamo or _set_on_thread.get() == threading.get_ident():
        return
    _set_on_thread.set(threading.get_ident())
    if (config := dynamo.config).automatic_dynamic_shapes:
        config.automatic_dynamic_shapes = False
        # Shapes past this limit run eagerly, and which those are differs between processes.
        config.cache_size_limit = max(config.cache_size_limit, config.accumulated_cache_size_limit)


def uncompiled(value: Any) -> Any:
    """The model inside a compiled one, so that a checkpoint has the plain model's keys."""
    dynamo = sys.modules.get("torch._dynamo")
    return value._orig_mod if dynamo and isinstance(value, dynamo.OptimizedModule) else value
