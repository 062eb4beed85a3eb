"""What a framework needs that has its own loop and checkpoints. `hf` and `lightning` stand on it.

It gives each DataLoader to `Front.feed`, and each batch of that to `Front.train` or `Front.score`.
Its checkpoints take `Front.state_dict()` along.
"""

from samestep.front.driver import Front
from samestep.front.feeds import Feed
from samestep.front.lazy import LazyBatch

__all__ = ["Feed", "Front", "LazyBatch"]
