"""TRL's GRPO and RLOO trainers. A lane generates once, and trains on that in the next steps."""

import itertools
from collections.abc import Iterator
from typing import Any

import torch
from torch.utils.data import BatchSampler
from transformers import set_seed

from samestep.base.errors import SamestepError
from samestep.integrations.hf.ranks import with_batches
from samestep.integrations.hf.refusals import refuse_trainer
from samestep.integrations.hf.saving import Base

_SERVED = {"trl.trainer.grpo_trainer", "trl.trainer.rloo_trainer"}


class _AsOnRanks:
    """A sampler's order of any epoch, with the last batch filled from the start, as on ranks."""

    def __init__(self, sampler: Any, fills_to: int) -> None:
        self._sampler, self._fills_to, self._epoch = sampler, fills_to, 0

    def set_epoch(self, epoch: int) -> None:
        self._epoch = epoch

    def __len__(self) -> int:
        return -(-len(self._sampler) // self._fills_to) * self._fills_to

    def __iter__(self) -> Iterator[int]:
        if (sampler := self._sampler).shuffle:  # its generator goes on from epoch to epoch
            sampler.generator.manual_seed(sampler.seed)
            for _ in range(self._epoch):
                torch.randperm(sampler.num_samples, generator=sampler.generator)
        order = sampler if len(sampler) == len(self) else itertools.cycle(sampler)
        return itertools.islice(order, len(self))


class Rollouts(Base):
    def __init__(self, *arguments: Any, **options: Any) -> None:
        super().__init__(*arguments, **options)
        if not hasattr(self, "_buffered_inputs"):
            return
        if _SERVED.isdisjoint(each.__module__ for each in type(self).__mro__):
            refuse_trainer(self, "it sizes the batches that it generates by the processes")
        args = self.args
        rows = args.per_device_train_batch_size * args.steps_per_generation
        if args.generation_batch_size != rows * self.lanes:
            raise SamestepError(
                f"{type(args).__name__} has sized its batches for world_size="
                f"{args.generation_batch_size // rows}, and there are {self.lanes} lanes. Make it "
                f"in a `with samestep.hf.lanes_as_ranks({self.lanes}):` block."
            )
        set_seed(args.seed)  # the constructor has given each process another

    def _for_lanes(self, loader: Any) -> Any:
        """A lane finds its own rewards among all by its rank, so the parts must be equal."""
        loader = super()._for_lanes(loader)
        batches: Any = getattr(loader, "batch_sampler", None)
        sampler: Any = getattr(batches, "sampler", None)
        if type(sampler).__module__ != "trl.trainer.utils" or not hasattr(self, "_buffered_inputs"):
            return loader
        size, drop_last = batches.batch_size, batches.drop_last
        sampler = _AsOnRanks(sampler, 1 if drop_last else size * self.lanes)
        return with_batches(loader, BatchSampler(sampler, size, drop_last))
