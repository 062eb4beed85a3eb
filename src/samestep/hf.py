"""`transformers.Trainer` on samestep. It needs the extra `hf`."""

from samestep.integrations.hf import Trainer, TrainerMixin, lanes_as_ranks

__all__ = ["Trainer", "TrainerMixin", "lanes_as_ranks"]
