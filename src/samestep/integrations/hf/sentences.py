"""The trainers of sentence-transformers. For any other trainer, nothing here has an effect."""

import itertools
import sys
from collections.abc import Iterator
from contextlib import ExitStack, nullcontext
from typing import Any

import torch
from torch import nn
from torch.utils.data import BatchSampler, RandomSampler

from samestep.base import patches
from samestep.integrations.front import Front, current, lane
from samestep.integrations.hf.ranks import with_batches
from samestep.integrations.hf.saving import Base

# By lane, the terms of its loss, if the loss is a dict.
_terms: dict[int, dict[str, torch.Tensor]] = {}


class _WholeRounds:
    """A batch sampler, less the last batches if they are too few for each lane to get one."""

    def __init__(self, batches: Any, lanes: int) -> None:
        self._batches, self._lanes = batches, lanes

    def set_epoch(self, epoch: int) -> None:
        if hasattr(self._batches, "set_epoch"):
            self._batches.set_epoch(epoch)

    def __len__(self) -> int:
        return len(self._batches) // self._lanes * self._lanes

    def __iter__(self) -> Iterator[Any]:
        return itertools.chain.from_iterable(zip(*[iter(self._batches)] * self._lanes))  # noqa: B905


class Sentences(Base):
    _front: Front

    @property
    def _is_for_sentences(self) -> bool:
        return any(e.__module__.startswith("sentence_transformers.") for e in type(self).__mro__)

    def __init__(self, *arguments: Any, **options: Any) -> None:
        super().__init__(*arguments, **options)
        if not self._is_for_sentences:
            return
        # Their arguments do this for several processes, and would leave one with other batches.
        self.args.dataloader_drop_last |= self.lanes > 1
        # The first read stores functions in the model, which a checkpoint would have to keep.
        getattr(self.model, "similarity_fn_name", None)
        losses = self.loss if isinstance(self.loss, dict) else {"": self.loss}
        in_model = set(self.model.parameters())
        for name, loss in losses.items():  # the optimizer trains their parameters too
            if isinstance(loss, nn.Module) and set(loss.parameters()) - in_model:
                self.track(**{f"loss {name}".strip(): loss})

    def _resume(self, checkpoint: str | None) -> None:
        if self._is_for_sentences and self._saved and "epoch is stopped" not in self._saved:
            self._front.say(
                "other batches",
                "an earlier samestep wrote this checkpoint. It dealt out other batches than "
                "sentence-transformers does, so the bits will differ from those of its run.",
            )
        super()._resume(checkpoint)

    def _for_lanes(self, loader: Any) -> Any:
        """The batches that Accelerate would deal to the ranks."""
        loader = super()._for_lanes(loader)
        batches = getattr(loader, "batch_sampler", None)
        if not self._is_for_sentences or type(batches) in (BatchSampler, type(None)):
            return loader
        assert batches is not None
        if type(batches).__iter__ is BatchSampler.__iter__:
            sampler = batches.sampler
            if type(sampler) is RandomSampler:  # Accelerate seeds it from `data_seed`
                sampler = RandomSampler(loader.dataset, sampler.replacement, sampler.num_samples)
            batches = BatchSampler(sampler, batches.batch_size, batches.drop_last)
        elif self.lanes > 1:
            batches = _WholeRounds(batches, self.lanes)
        return with_batches(loader, batches)

    def evaluation_loop(self, *arguments: Any, **options: Any) -> Any:
        """Every process runs the whole evaluator."""
        with ExitStack() as stack:
            module = sys.modules.get(patches.SHARED_EVALUATOR.path)
            if hasattr(module, *patches.SHARED_EVALUATOR.names):
                alone = patches.SHARED_EVALUATOR.apply(lambda *_, **__: nullcontext(True))
                stack.enter_context(alone)
            return super().evaluation_loop(*arguments, **options)

    def compute_loss(self, *arguments: Any, **options: Any) -> Any:
        """A cached loss calls `backward` on pieces of itself. Those aren't the lane's loss."""
        if not (self._is_for_sentences and (running := current.running)):
            return super().compute_loss(*arguments, **options)
        body, running.body = running.body, None
        try:
            return super().compute_loss(*arguments, **options)
        finally:
            running.body = body

    def track_loss_components(self, loss: dict[str, torch.Tensor]) -> None:
        """They are logged as means over the processes, and each of those has lane 0's."""
        if current.running:
            _terms[lane().index] = {name: each.detach() for name, each in loss.items()}
        else:
            super().track_loss_components(loss)

    def _track_terms(self) -> None:
        if self._is_for_sentences:
            by_lane = {k: v for each in self._front.run.gather(_terms) for k, v in each.items()}
            _terms.clear()
            terms = [by_lane[index] for index in sorted(by_lane)]
            columns = {name: [e[name] for e in terms if name in e] for e in terms for name in e}
            if means := {name: torch.stack(v).double().mean() for name, v in columns.items()}:
                self.track_loss_components(means)
