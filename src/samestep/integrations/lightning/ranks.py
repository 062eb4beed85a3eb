"""What Lightning sees of processes. In a lane the ranks are the lanes. For hooks see `hooks.py`."""

import os
from functools import cache
from typing import Any

import torch
from lightning.pytorch.strategies import DDPStrategy
from lightning.pytorch.utilities.rank_zero import rank_zero_only

from samestep.base import patches
from samestep.integrations.front import as_processes, current, detect_placement, lane, readers
from samestep.integrations.lightning.hooks import Hooks


@cache
def count_lanes_as_devices() -> None:
    plain = patches.NUM_DEVICES.original().fget

    def num_devices(trainer: Any) -> Any:
        if not isinstance(trainer.strategy, Ranks) or readers.is_asked_by_lightning():
            return plain(trainer)
        return trainer.world_size // trainer.num_nodes

    patches.NUM_DEVICES.apply(property(num_devices))


class Ranks(DDPStrategy):
    def __init__(self, lanes: int | None, start_method: str) -> None:
        super().__init__(start_method=start_method)
        with as_processes():
            self._lanes, self._place = lanes, detect_placement()
        self._hooks = Hooks()
        count_lanes_as_devices()
        self._front: Any = None

    @property
    def _is_launched(self) -> bool:
        return self._place.launcher != "none" or "SAMESTEP_CHECK" in os.environ

    def _configure_launcher(self) -> None:
        if not self._is_launched:
            super()._configure_launcher()

    @property
    def _process(self) -> int:
        rank: int = self._place.rank if self._is_launched else super().global_rank
        return rank

    @property
    def global_rank(self) -> int:
        if current.running:
            return lane().index
        if hook := self._hooks.running:
            hook.note_rank()
        return self._process

    @property
    def local_rank(self) -> int:
        return lane().index if current.running else self._local_process

    @property
    def _local_process(self) -> int:
        rank: int = self._place.local_rank if self._is_launched else super().local_rank
        return rank

    @property
    def world_size(self) -> int:
        if current.running:
            return current.running.filled
        if hook := self._hooks.running:
            return hook.world_size()
        size: int = self._front.lanes if self._front else self._lanes or super().world_size
        return size

    @property
    def root_device(self) -> torch.device:
        devices = self.parallel_devices
        device: torch.device = devices[self._local_process % len(devices)]
        return self._front.device if self._front else device

    def set_world_ranks(self) -> None:
        if self._is_launched:
            rank_zero_only.rank = self._process
        else:
            super().set_world_ranks()

    def setup_distributed(self) -> None:
        """Processes that Lightning has started get torchrun's variables, which the run reads."""
        self.set_world_ranks()
        environment = self.cluster_environment
        if not self._is_launched and environment.world_size() > 1:
            os.environ.update(
                RANK=str(self._process),
                WORLD_SIZE=str(environment.world_size()),
                LOCAL_RANK=str(self.local_rank),
                LOCAL_WORLD_SIZE=str(self.num_processes),
                MASTER_ADDR=environment.main_address,
                MASTER_PORT=str(environment.main_port),
            )
            self._place = detect_placement()

    def barrier(self, name: str | None = None) -> None:
        if self._front and not current.running:
            self._front.barrier(f"Lightning's barrier {name or ''}".strip())

    def reduce(self, tensor: Any, group: Any = None, reduce_op: Any = "mean") -> Any:
        """Outside the lanes every process has the whole, as one device would."""
        if current.running:
            return super().reduce(tensor, group, reduce_op)
        if (hook := self._hooks.running) and not readers.is_asked_by_lightning():
            hook.combine("strategy.reduce")
        return tensor

    def all_gather(self, tensor: Any, group: Any = None, sync_grads: bool = False) -> Any:
        if current.running:
            return super().all_gather(tensor, group, sync_grads)
        if hook := self._hooks.running:
            hook.combine("all_gather")
        return tensor[None]

    def reduce_boolean_decision(self, decision: bool, all: bool = True) -> bool:
        decisions = self._front.gather(bool(decision))
        return bool(min(decisions) if all else max(decisions))
