"""The world as a hook sees it. It runs once on each process, and has all that the lanes had.

A rank's hook has a share of the results, and combines the shares. Here that takes a world of one.
But a rank's hook also scales a rate or a batch size by the world's size, which takes the lanes. So
whichever a hook does first settles its world, and to combine in a world of lanes is refused.
"""

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import torch

from samestep.base import patches, sites
from samestep.base.errors import SamestepError
from samestep.integrations.front import (
    Front,
    View,
    lanes_as_world,
    readers,
    refusing_to_combine,
    show,
)
from samestep.integrations.lightning.sources import RANK, RANKS, SIZE, read_in
from samestep.integrations.lightning.stored import Mark, Stored

_SCRIPT_S_KINDS = "[LightningModule]", "[LightningDataModule]", "[Callback]"
# The hooks in which results are combined.
_AT_AN_END = "_epoch_end", "on_validation_end", "on_test_end", "on_predict_end"
_IN_THE_SCRIPT = (
    "The script calls torch.distributed's all_reduce, all_gather or the like after the trainer has "
    "run. Every process already has all lanes' results, so they would count several times. Remove "
    f"the call. {RANKS}"
)

_plain_profile = patches.LIGHTNING_HOOKS.original()


class Hook:
    """One call of a hook."""

    def __init__(self, front: Front, action: str) -> None:
        self._front, (self.owner, _, self.name) = front, action.rpartition(".")
        self._is_one = False
        # Where it has first computed with the world's size, and with the rank.
        self.size_used: sites.Site | None = None
        self.rank_used: sites.Site | None = None
        # The attributes in which it stores either.
        self.stores: dict[tuple[int, str, Mark], Any] = {}

    def _use(self, figure: str) -> sites.Site | None:
        if site := readers.use(may_keep_a_test=True):
            for holder, name, mark in Stored.targets(figure, readers.frames_of_a_hook()):
                self.stores[id(holder), name, mark] = holder
        return site

    def world_size(self) -> int:
        site = self._use(SIZE)
        if self._is_one:
            return 1
        self.size_used = self.size_used or site
        return self._front.lanes

    def note_rank(self) -> None:
        is_writer = self._front.rank and readers.reader().f_code.co_name.startswith("write_on_")
        if is_writer and (site := readers.use(may_keep_a_test=True, may_format=False)):
            raise SamestepError(
                f"A prediction writer uses its rank at {sites.describe(site)}. Every process has "
                "all predictions, so a file for each rank would repeat them. Write under "
                f"`if trainer.is_global_zero:`. {RANKS}"
            )
        site = self._use(RANK)
        self.rank_used = self.rank_used or site

    def combine(self, call: str) -> None:
        if kept := self._front.kept_by_lanes():
            read = (read_in(each.f_code) & kept for each in readers.frames_of_a_hook())
            if names := sorted(set[str]().union(*read)):
                raise SamestepError(
                    f"{self.name} calls {call}, and reads `{names[0]}`, of which each lane has its "
                    "own. A hook sees only lane 0's. Combine it in the step, or collect it in a "
                    f"list that the step doesn't read. {RANKS}"
                )
        if self.size_used:
            raise SamestepError(
                f"{self.name} calls {call} after it has read the world size, at "
                f"{sites.describe(self.size_used)}. That is the {self._front.lanes} lanes, but a "
                "hook runs once and already has all lanes' results, so there is nothing to "
                f"combine. Remove the call and the use of the size. {RANKS}"
            )
        self._is_one = True

    # torch.distributed asks these three.

    def rank(self) -> int:
        if not readers.is_in_a_collective():
            self.note_rank()
        return self._front.rank

    def size(self) -> int:
        if readers.is_in_a_collective():
            return 1
        self._is_one |= self.name.endswith(_AT_AN_END) and not self.size_used
        return self.world_size()

    def call(self, name: str, tensor: torch.Tensor) -> torch.Tensor:
        """The main process stands for the one device, so all get its value."""
        if name == "barrier":
            self._front.barrier(f"a barrier in {self.name}")
            return tensor
        if not name.endswith(" 0") and name[-1].isdigit():
            raise SamestepError(
                f"{self.name} calls {name}. A hook runs once for all lanes, so only rank 0 can be "
                f"the source or the target. {RANKS}"
            )
        if not name.startswith("broadcast"):
            self.combine(f"torch.distributed's {name}")
        main: torch.Tensor = self._front.run.broadcast(tensor)
        return main


class Hooks:
    """Gives each call of one trainer's hooks its `Hook`."""

    def __init__(self) -> None:
        self.running: Hook | None = None
        # By a hook's name, where it has computed with the rank, if it has also used the size.
        self.splits: dict[str, sites.Site] = {}
        self._is_installed = False

    def install(self, front: Front, profiler: Callable[[], Any], ask: Callable[[str], int]) -> None:
        """`ask` gives the rank or the world size."""

        def profile(owner: Any, action: str) -> Any:
            if owner is profiler() and action.startswith("["):
                return self._calling(front, owner, action)
            return _plain_profile(owner, action)

        if not self._is_installed:
            front.on_close((stack := ExitStack()).close)
            self.stored = vars(self).get("stored") or Stored(front, ask)
            stack.enter_context(self.stored.watching())
            stack.enter_context(lanes_as_world())
            stack.enter_context(refusing_to_combine(_IN_THE_SCRIPT))
            stack.enter_context(patches.LIGHTNING_HOOKS.apply(profile))
            stack.callback(setattr, self, "_is_installed", False)
            self._is_installed = True

    @contextmanager
    def _calling(self, front: Front, profiler: Any, action: str) -> Iterator[str]:
        """The strategy's own methods, which `optimizer_step` encloses, see the processes."""
        name, outer = action.rpartition(".")[2], self.running
        hook = self.running = Hook(front, action) if action.startswith(_SCRIPT_S_KINDS) else None
        before = show(
            View(front.rank, front.lanes, front.lanes, front.device) if hook else None, hook
        )
        try:
            profiler.start(action)
            yield action
        finally:
            self.running = outer
            show(*before)
            profiler.stop(action)
        for (_, attribute, mark), holder in hook.stores.items() if hook else ():
            self.stored.mark(holder, attribute, mark)
        if hook and hook.size_used and hook.rank_used:
            self.splits[name] = hook.rank_used
