"""`accelerator.gather` in a lane: for parts of unequal sizes, and without waiting for metrics.

A lane that waits between its forward and its backward pass keeps its activations meanwhile, so a
process would hold those of all its lanes. TRL's SFT, DPO and Reward trainers gather there, but
only for their logs. So a process's earlier lanes leave their tensors behind and go on. Its last
lane gathers for all of them, and the figures that it computes become the trainer's.
"""

import copy
import sys
from collections import defaultdict, deque
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

import torch
from accelerate.utils import recursively_apply

from samestep.base.errors import SamestepError
from samestep.integrations.front import Front, LazyBatch, all_gather, current, lane
from samestep.integrations.hf.releases import minor_release
from samestep.integrations.hf.saving import Base

_GATHER_FOR_LOGS = {f"trl.trainer.{each}_trainer" for each in ("sft", "dpo", "reward")}
_PASS_ON = {"transformers.trainer", "samestep.integrations.hf.sentences"}
# The releases of TRL in which those were read, and no loss depends on what they gather.
_READ = {(1, 20)}


class _Relay:
    """One batch's tensors, on their way to the last lane of each process."""

    def begin(self, last_lanes: list[int], is_in_order: bool) -> None:
        """Under sharding a process's lanes aren't neighbours, so their rows aren't in order."""
        self.last_lanes, self._is_in_order = last_lanes, is_in_order
        self._left: dict[int, deque[torch.Tensor]] = defaultdict(deque)  # by lane
        # The metrics and the count of tokens, once this process's last lane has them.
        self.figures: tuple[dict[str, Any], int] | None = None

    def gather(self, tensor: torch.Tensor) -> torch.Tensor:
        self._left[lane().index].append(tensor.clone())
        if lane().index not in self.last_lanes:
            return tensor
        mine = {index: each.popleft() for index, each in self._left.items()}
        rows = all_gather(torch.cat([*mine.values()]), group=self.last_lanes)
        if self._is_in_order:
            return rows
        owners = torch.tensor([index for index, each in mine.items() for _ in range(len(each))])
        return rows[all_gather(owners, group=self.last_lanes).argsort(stable=True)]


class Gathering(Base):
    _front: Front
    _metrics: dict[str, Any]
    _total_train_tokens: int

    def _gather(self, plain: Callable[[Any], Any], values: Any) -> Any:
        """It stands in for `accelerator.gather`."""
        running = current.running
        if running is None or running.filled == 1:
            return plain(values)
        running.uses_distributed = True
        frame = sys._getframe(1)
        if is_for_metrics := frame.f_code.co_name == "gather_for_metrics":
            frame = sys._getframe(2)
        is_for_logs = frame.f_globals.get("__name__") in _GATHER_FOR_LOGS
        relay = _relays.get(lane().index) if is_for_logs else None
        # Other code may look for its own rows in the result, by its rank.
        gather: Callable[[torch.Tensor], torch.Tensor] = _evenly
        if is_for_metrics or is_for_logs:
            gather = relay.gather if relay else all_gather
        return recursively_apply(
            lambda each: gather(torch.atleast_1d(each.detach())), values, error_on_other_type=True
        )

    def _only_logs_what_it_gathers(self) -> bool:
        """A subclass's own step might read the figures before the last lane has them."""
        steps = (
            vars(kind)[name]
            for kind in type(self).__mro__
            for name in ("training_step", "compute_loss", "_compute_loss")
            if name in vars(kind)
        )
        modules = {each.__module__ for each in steps} - _PASS_ON
        return (
            bool(modules)
            and modules <= _GATHER_FOR_LOGS
            and minor_release(sys.modules["trl"].__version__) in _READ
        )

    @contextmanager
    def _relaying(self, batch: LazyBatch) -> Iterator[Callable[..., Any]]:
        """Around a training step. It gives what runs `training_step` in a lane."""
        # Also where no lane would wait, or one that a short batch leaves out would fall behind.
        if self._front.lanes == 1 or not self._only_logs_what_it_gathers():
            yield lambda step: step()
            return
        relay, front = _Relay(), self._front
        with front.dealing(lambda: relay.begin(front.last_lanes(batch), self._shard is None)):
            yield partial(self._relay_in_lane, relay)
        # A short batch may have left this process without a lane.
        metrics, self._total_train_tokens = self._front.run.broadcast(relay.figures)
        self._metrics["train"].update(metrics)

    def _relay_in_lane(self, relay: _Relay, step: Callable[[], object]) -> None:
        before = self._metrics, self._total_train_tokens
        self._metrics, _relays[lane().index] = copy.deepcopy(self._metrics), relay
        try:
            step()
            if lane().index in relay.last_lanes:
                relay.figures = dict(self._metrics["train"]), self._total_train_tokens
        finally:
            del _relays[lane().index]
            self._metrics, self._total_train_tokens = before


_relays: dict[int, _Relay] = {}  # by lane


def _evenly(tensor: torch.Tensor) -> torch.Tensor:
    assert current.running
    rows = all_gather(tensor)
    if len(rows) != len(tensor) * current.running.filled:
        raise SamestepError(
            f"accelerator.gather got {len(tensor)} rows from lane {lane().index} and {len(rows)} "
            f"from all {current.running.filled}, and it needs as many from each. If this is a "
            "short last batch, set dataloader_drop_last=True; or start the stock trainer with "
            "`samestep run --ranks R`, which fills it with repeated samples. For a metric, call "
            "accelerator.gather_for_metrics, which takes any number of rows."
        )
    return rows
