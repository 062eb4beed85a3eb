"""`transformers.Trainer` on samestep. It needs the extra `hf`."""

from samestep.integrations.hf.trainer import Trainer, TrainerMixin

__all__ = ["Trainer", "TrainerMixin"]
