"""Lightning's `Trainer(strategy=...)` on samestep. It needs the extra `lightning`."""

from samestep.integrations.lightning.strategy import Strategy

__all__ = ["Strategy"]
