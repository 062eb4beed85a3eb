"""Trainer's evaluation loop sees whole batches, as on one process. Each sample comes once."""

import functools
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import torch
from transformers.trainer_pt_utils import nested_concat

from samestep.integrations.front import Feed, Front, LazyBatch, averaging, lane
from samestep.integrations.hf.ranks import unprepared
from samestep.integrations.hf.saving import Base
from samestep.metrics import Each, Mean, Sum

_IGNORED = -100


class Count(NamedTuple):
    """What a loss is a mean over: as `compute_loss` has said, or as Trainer has offered it."""

    count: Any
    is_declared: bool


counted: dict[int, Count] = {}  # by lane


class _Batches:
    """As Accelerate's loaders do, it says when it is at its last batch."""

    remainder = -1

    def __init__(self, feed: Feed, gradient_state: Any) -> None:
        self._feed, self._gradient_state = feed, gradient_state
        self.dataset, self.end_of_dataloader = feed.dataset, False

    def __len__(self) -> int:
        return len(self._feed)

    def __iter__(self) -> Iterator[LazyBatch]:
        batches = iter(self._feed)
        following = next(batches, None)
        self._gradient_state._add_dataloader(self)
        try:
            while batch := following:
                following = next(batches, None)
                self.end_of_dataloader = following is None
                yield batch
        finally:
            self._gradient_state._remove_dataloader(self)


class Evaluating(Base):
    _front: Front
    _batch_losses: torch.Tensor | None
    preprocess_logits_for_metrics: Any

    def _for_lanes(self, loader: Any) -> Any:
        """The loader that a feed is made of, for training too."""
        return unprepared(loader)

    def evaluation_loop(self, dataloader: Any, *arguments: Any, **options: Any) -> Any:
        if not self.is_in_train:
            self._open()
            self._front.track(model=self.model, trainer=self._kept, **self._script.tracked)
        feed = self._front.feed(self._for_lanes(dataloader), "evaluation")
        batches = _Batches(feed, self.accelerator.gradient_state)
        # The logits are made small in the lanes, before they travel.
        self._preprocess = self.preprocess_logits_for_metrics
        self.preprocess_logits_for_metrics = None
        self.gather_function, self._batch_losses, self._samples = self._gathered, None, 0
        self.accelerator.pad_across_processes = lambda values, **_: values
        try:
            output = super().evaluation_loop(batches, *arguments, **options)
        finally:
            self.preprocess_logits_for_metrics = self._preprocess
            del self.accelerator.pad_across_processes
        return output._replace(num_samples=self._samples)

    def _gathered(self, values: Any) -> Any:
        """The loop first asks for the loss, which it has repeated for one device's batch."""
        losses, self._batch_losses = self._batch_losses, None
        return values if losses is None else losses

    def _predict_in_lanes(
        self, plain: Callable[..., Any], model: Any, inputs: Any, *others: Any, **options: Any
    ) -> Any:
        if not isinstance(inputs, LazyBatch):
            return plain(model, inputs, *others, **options)

        def predict(part: Any) -> dict[str, Any]:
            samples = inputs.samestep_samples(part)
            tokens = self._tokens(part, samples)
            counted.pop(lane().index, None)
            with averaging() as averaged:
                loss, logits, labels = plain(model, part, *others, **options)
            if logits is not None and self._preprocess is not None:
                logits = self._preprocess(logits, labels)
            count, is_declared = counted.pop(lane().index, (tokens, False))
            if loss is not None and not is_declared:
                count = averaged.count_of(loss, count)
            return {
                "loss": None if loss is None else Mean(loss, count),
                "samples": Sum(samples),
                "outputs": Each((logits, labels)),
            }

        scores, device = self._front.score(predict, inputs), self.args.device
        self._after_lanes()
        self._samples += scores["samples"]
        columns = zip(*(each.open(device) for each in scores["outputs"]), strict=True)
        join = functools.partial(nested_concat, padding_index=_IGNORED)
        logits, labels = (None if c[0] is None else functools.reduce(join, c) for c in columns)
        if "loss" not in scores:
            return None, logits, labels
        loss = torch.tensor(scores["loss"], device=device)
        self._batch_losses = loss.repeat(scores["samples"])
        return loss, logits, labels

    def _tokens(self, part: Any, samples: int) -> Any:
        """What a lane's loss is a mean over, if neither a cross entropy nor Trainer says."""
        labels = part.get("shift_labels", part.get("labels")) if hasattr(part, "get") else None
        if not torch.is_tensor(labels) or labels.dim() < 2 or labels.is_floating_point():
            return samples
        is_causal = hasattr(self.model, "generate") and not self.model.config.is_encoder_decoder
        shifts = is_causal and "shift_labels" not in part
        return (labels[..., int(shifts) :] != _IGNORED).sum()
