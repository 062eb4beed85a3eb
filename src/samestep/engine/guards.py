"""Catches training that goes past the engine, or on a gradient that it hasn't finished."""

import traceback
import weakref
from collections.abc import Callable, Container, Sequence
from itertools import chain

import torch
from torch.optim import Optimizer
from torch.optim.optimizer import register_optimizer_step_pre_hook
from torch.utils.weak import WeakIdKeyDictionary

from samestep.base.errors import SamestepError
from samestep.lanes.lane import current
from samestep.state.tracked import Tracked

Parameters = Sequence[torch.Tensor]


class UpdateGuard:
    """Keeps the script's optimizers from a gradient that isn't whole, or isn't finite.

    The script may deal with a NaN itself, as a GradScaler does. So it is refused only here.
    """

    def __init__(self) -> None:
        self._error: SamestepError | None = None

    def arm(self, error: SamestepError, is_sound: Callable[[Parameters], bool]) -> None:
        self.disarm()
        self._error, self._is_sound = error, is_sound
        self._handle = register_optimizer_step_pre_hook(self._before_step)

    def review(self, parameters: Parameters) -> None:
        if self._error and self._is_sound(parameters):
            self.disarm()

    def disarm(self) -> None:
        if self._error:
            self._error = None
            self._handle.remove()

    def _before_step(self, optimizer: Optimizer, *_: object) -> None:
        assert self._error
        is_from_scaler = getattr(optimizer, "found_inf", None) is not None
        parameters = [each for group in optimizer.param_groups for each in group["params"]]
        if not (self._is_sound(parameters) or (is_from_scaler and self._is_sound is are_finite)):
            raise self._error


def are_finite(parameters: Parameters) -> bool:
    gradients = (each.grad for each in parameters if each.grad is not None)
    return all((g.coalesce().values() if g.is_sparse else g).isfinite().all() for g in gradients)


class LostGradients:
    """Refuses an optimizer's own `step` on a tensor whose gradient the lanes didn't sum.

    A loss may well pass through a teacher or a discriminator that it doesn't train. Only an
    optimizer's step shows that the script wanted that gradient.
    """

    def __init__(self, tracked: Tracked) -> None:
        self._tracked = tracked
        # By id. A lane's backward pass has left out these, or has added its own share to `.grad`.
        self._dropped = weakref.WeakValueDictionary[int, torch.Tensor]()
        self._partial = weakref.WeakValueDictionary[int, torch.Tensor]()
        self._handles, self._has_marks = WeakIdKeyDictionary(), False
        # How many tensors each optimizer had when they were last looked at.
        self._sizes = weakref.WeakKeyDictionary[Optimizer, int]()

    def close(self) -> None:
        for handle in list(self._handles.values()):
            handle.remove()

    def note_trained(self, ids: Container[int]) -> None:
        """A call has summed the gradients of these."""
        for marks in (self._dropped, self._partial) if self._has_marks else ():
            for each in [each for each in marks if each in ids]:
                del marks[each]

    def note_left_out(self, leaves: Parameters, tracked: Parameters) -> None:
        """These are in a lane's graph, and the call doesn't sum their gradients."""
        self._dropped.update({id(each): each for each in leaves})
        self._has_marks = True
        self._watch(leaves, tracked)

    def _watch(self, leaves: Parameters, tracked: Parameters) -> None:
        known = set(map(id, tracked))
        for leaf in leaves:
            if id(leaf) not in known and leaf.requires_grad and leaf not in self._handles:
                self._handles[leaf] = leaf.register_post_accumulate_grad_hook(self._accumulated)

    def _accumulated(self, leaf: torch.Tensor) -> None:
        if current.running:
            self._partial[id(leaf)], self._has_marks = leaf, True
        else:  # the loop makes this one's gradient by itself
            self._partial.pop(id(leaf), None)
            self._dropped.pop(id(leaf), None)

    def after_step(self, optimizer: Optimizer) -> None:
        if current.running:  # an inner loop of the lane's own
            return
        groups = [group["params"] for group in optimizer.param_groups]
        if self._sizes.get(optimizer) != (size := sum(map(len, groups))):
            # The search of a graph misses a branch that is taken later, and a reentrant function.
            self._sizes[optimizer] = size
            leaves = [each for each in chain(*groups) if each.is_leaf]
            self._watch(leaves, list(self._tracked.parameters().values()))
        if not (self._has_marks and (self._dropped or self._partial)):
            return
        partial = [each for each in chain(*groups) if id(each) in self._partial]
        dropped = [each for each in chain(*groups) if self._dropped.pop(id(each), None) is not None]
        lost = [each for each in partial if each.grad is not None]
        if lost or (dropped and all(each.grad is None for each in dropped)):
            raise self._error(optimizer, (lost or dropped)[0])

    def _error(self, optimizer: Optimizer, leaf: torch.Tensor) -> SamestepError:
        kind = type(optimizer).__name__
        if name := self._tracked.names().get(id(leaf)):
            return SamestepError(
                f"{kind}.step() found no gradient for {name}, since run.step differentiates only "
                "the optimizers that it is given. Pass all that share the loss, as in "
                "run.step(fn, batch, [optimizer, other])."
            )
        return SamestepError(
            f"{kind} holds a tensor of shape {list(leaf.shape)} that is in no tracked model, so it "
            "doesn't get the batch's gradient. Track its module, as in run.track(head=head); a "
            "lone tensor must be an nn.Parameter for that. Under Trainer or Lightning, make it a "
            "part of the model."
        )


# By the module that steps the optimizer: what it is, and what to use.
_LOOPS = {
    "transformers.trainer": ("transformers.Trainer", "samestep.hf.Trainer(..., lanes=L)"),
    "lightning.pytorch.trainer.trainer": (
        "Lightning's Trainer",
        "Trainer(strategy=samestep.lightning.Strategy(lanes=L))",
    ),
}
_LOOPS["pytorch_lightning.trainer.trainer"] = _LOOPS["lightning.pytorch.trainer.trainer"]


class StockLoops:
    """Refuses a framework's own loop under a `Run`, since it doesn't go through samestep.

    It is called after each step of any optimizer.
    """

    def __init__(self) -> None:
        self.is_on, self.has_trained = True, False

    def __call__(self, _: object) -> None:
        is_ours, self.has_trained = self.has_trained, False
        if is_ours or not self.is_on:
            return
        for frame, _ in traceback.walk_stack(None):
            if found := _LOOPS.get(frame.f_globals.get("__name__", "")):
                raise SamestepError(
                    f"{found[0]} is training by itself, and samestep.Run doesn't cover that: the "
                    f"result would depend on the process count. Remove the Run, and use {found[1]} "
                    "or `samestep run --ranks`."
                )
