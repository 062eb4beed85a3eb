"""`transformers.Trainer` on samestep. It needs the extra `hf`."""

from samestep.integrations.hf.releases import require_known_release

require_known_release()  # under another one, the imports below may fail

from samestep.integrations.hf.ranks import lanes_as_ranks  # noqa: E402
from samestep.integrations.hf.trainer import Trainer, TrainerMixin  # noqa: E402

__all__ = ["Trainer", "TrainerMixin", "lanes_as_ranks"]
