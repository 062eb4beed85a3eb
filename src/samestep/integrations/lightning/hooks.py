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

_SCRIPT_S_KINDS = "[LightningModule]", "[LightningDataModule]", "[Callback]"
# The hooks in which results are combined.
_AT_AN_END = "_epoch_end", "on_validation_end", "on_test_end", "on_predict_end"
RANKS = "Or run the stock script with `samestep run --ranks`."
_IN_THE_SCRIPT = (
    "The script calls torch.distributed's all_reduce, all_gather or the like after the trainer has "
    "run. Every process already has all lanes' results, so they would count several times. Remove "
    f"the call. {RANKS}"
)

_plain_profile = patches.LIGHTNING_HOOKS.original()


class Hook:
    """One call of a hook."""

    def __init__(self, front: Front, name: str) -> None:
        self._front, self.name = front, name
        self._is_one = False
        # Where it has first computed with the world's size, and with the rank.
        self.size_used: sites.Site | None = None
        self.rank_used: sites.Site | None = None

    def world_size(self) -> int:
        if self._is_one:
            return 1
        self.size_used = self.size_used or readers.use(may_keep_a_test=True)
        return self._front.lanes

    def note_rank(self) -> None:
        self.rank_used = self.rank_used or readers.use(may_keep_a_test=True)

    def combine(self, call: str) -> None:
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

    def install(self, front: Front, profiler: Callable[[], Any]) -> None:
        def profile(owner: Any, action: str) -> Any:
            if owner is profiler() and action.startswith("["):
                return self._calling(front, owner, action)
            return _plain_profile(owner, action)

        if not self._is_installed:
            front.on_close((stack := ExitStack()).close)
            stack.enter_context(lanes_as_world())
            stack.enter_context(refusing_to_combine(_IN_THE_SCRIPT))
            stack.enter_context(patches.LIGHTNING_HOOKS.apply(profile))
            stack.callback(setattr, self, "_is_installed", False)
            self._is_installed = True

    @contextmanager
    def _calling(self, front: Front, profiler: Any, action: str) -> Iterator[str]:
        """The strategy's own methods, which `optimizer_step` encloses, see the processes."""
        name, outer = action.rpartition(".")[2], self.running
        hook = self.running = Hook(front, name) if action.startswith(_SCRIPT_S_KINDS) else None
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
        if hook and hook.size_used and hook.rank_used:
            self.splits[name] = hook.rank_used


@contextmanager
def as_processes() -> Iterator[None]:
    """For a trainer that is made in another's hook."""
    before = show(None, None)
    try:
        yield
    finally:
        show(*before)
