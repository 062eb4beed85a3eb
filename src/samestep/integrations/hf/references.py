"""`precompute_ref_log_probs` of TRL's DPO and KTO trainers, in the batches of one process.

On several, Accelerate would fill the last batch, whose padding and bits would then be others.
"""

from typing import Any

import torch

from samestep.base.partition import share
from samestep.integrations.front import Front
from samestep.integrations.hf.ranks import alone
from samestep.integrations.hf.saving import Base


class References(Base):
    _front: Front

    def _precompute_ref_logps(self, dataset: Any, name: str, batch_size: int) -> Any:
        front, plain = self._front, super()._precompute_ref_logps
        if front.run.world_size == 1 or not hasattr(dataset, "select"):
            return plain(dataset, name, batch_size)
        # Sharded weights need every process in each forward pass.
        if self._shard is not None:
            with alone(front):
                return plain(dataset, name, batch_size)
        batches = share(-(-len(dataset) // batch_size), front.run.world_size, front.rank)
        columns = {}
        if rows := range(len(dataset))[batches.start * batch_size : batches.stop * batch_size]:
            with alone(front):
                mine = plain(dataset.select(rows), name, batch_size)
            added = mine.remove_columns(dataset.column_names).with_format("arrow")[:]
            columns = {key: torch.tensor(added[key].to_numpy()) for key in added.column_names}
        parts = [each for each in front.run.gather(columns) if each]
        for key in parts[0]:
            dataset = dataset.add_column(key, torch.cat([e[key] for e in parts]).cpu().numpy())
        return dataset
