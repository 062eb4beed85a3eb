"""What a framework needs that has its own loop and checkpoints. `hf` and `lightning` stand on it.

It gives each DataLoader to `Front.feed`, and each batch of that to `Front.train` or `Front.score`.
Its checkpoints take `Front.state_dict()` along.
"""

from samestep.integrations.front.driver import Front
from samestep.integrations.front.feeds import Feed
from samestep.integrations.front.lazy import LazyBatch

__all__ = ["Feed", "Front", "LazyBatch"]
