"""TRL's GRPO and RLOO trainers, which generate once, and train on that in the next steps."""

from typing import Any

from samestep.integrations.hf.refusals import refuse_trainer
from samestep.integrations.hf.saving import Base


class Rollouts(Base):
    def __init__(self, *arguments: Any, **options: Any) -> None:
        super().__init__(*arguments, **options)
        if hasattr(self, "_buffered_inputs"):
            refuse_trainer(self, "it keeps each rank's generated batches for later steps")
