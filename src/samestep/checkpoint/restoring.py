"""Hands a checkpoint's state to the objects as they are tracked."""

import platform
import weakref
from collections.abc import Callable
from contextlib import suppress
from dataclasses import asdict
from typing import Any

import torch
from torch import nn
from torch.optim import Optimizer

from samestep.base.errors import SamestepError
from samestep.checkpoint import changes, contents, entries
from samestep.checkpoint.hyperparameters import Hyperparameters
from samestep.checkpoint.prelude import Prelude
from samestep.checkpoint.small_state import refill
from samestep.config import Settings
from samestep.parallel.kernels import is_elementwise, is_muon
from samestep.parallel.sharded.model import sharded_names
from samestep.parallel.state import Later, UnreadState, unread_state
from samestep.state.tracked import Tracked
from samestep.trace import arithmetic

# The entries of an optimizer's state that lie in parts, by the parameter's number and the key.
_Large = dict[tuple[int, str], contents.StoredTensor]
# It rises with each release that changes the bits of some script. CHANGELOG.md has the steps to
# upgrade. A checkpoint that names no version has 1. These scripts differ from the version before:
# 3: A plain cross entropy with ignored targets, class weights or label smoothing, or over lanes
#    that are collated apart, is weighted by its targets, also inside torch.compile; in a front, one
#    that is added to another term is not. Lanes keep their own attributes and variables. An
#    optimizer or a step hook no longer draws from its process's last lane. A sharded matrix's
#    gradients from several calls under autocast are added in 16 bits, as without sharding.
# 2: `clip` sums its norm in one order for all optimizers. Backward starts from 1, which shows with
#    a lane count that isn't a power of two, a `Mean`, fp16, or a hook that isn't linear. Gradients
#    of 16-bit parameters are summed in 32 bits. An optimizer with a hook or a wrapped `step`, and a
#    model on several GPUs, get the usual kernels. A parameter in several reentrant checkpoints has
#    its later gradients summed apart. Each evaluation, each pass read by `batch.whole()`, and each
#    sample of a dataset with its own generator has new random numbers. A lane behaves as a rank if
#    `fn` calls torch.distributed or writes attributes or frozen parameters, and a Hugging Face
#    output's loss is a mean over the whole batch's tokens.
_ROUNDING = 3


def conditions(
    settings: Settings, device: torch.device, precision: str, compress: str | None
) -> dict[str, Any]:
    """All that the bits depend on, besides the script."""
    if device.type != "cpu":
        kind = torch.get_device_module(device).get_device_name(device)
    else:
        kind = f"{platform.machine()} {torch.backends.cpu.get_cpu_capability()}"
    versions = {"torch": str(torch.__version__), "rounding": _ROUNDING}
    return {
        **asdict(settings),
        **versions,
        "device": f"{device.type} {kind}",
        "precision": precision,
        "compress": compress,
        "arithmetic": arithmetic.fingerprint(device),
    }


def require_seed(saved: dict[str, Any], now: dict[str, Any]) -> None:
    if saved["seed"] != now["seed"]:
        raise SamestepError(
            f"The seed was {saved['seed']} and is now {now['seed']}. Change it back to resume, "
            "or start a new run folder."
        )


class UnreadOptimizers(weakref.WeakSet[Optimizer]):
    """The optimizers whose state is still in the checkpoint, which may be pruned or moved."""

    def read(self) -> None:
        while self:
            if state := unread_state(self.pop()):
                state.read()


class Restorer:
    """Holds a checkpoint until the first step after the resume."""

    def __init__(
        self,
        checkpoint: contents.Checkpoint,
        tracked: Tracked,
        hyperparameters: Hyperparameters,
        prelude: Prelude,
        say: Callable[[str], None],
    ) -> None:
        self._checkpoint, self.close = checkpoint, checkpoint.close
        self._tracked, self._prelude = tracked, prelude
        self._device, self._hyperparameters, self._say = tracked.comm.device, hyperparameters, say
        # By name: why a model that the script has yet to change couldn't be restored.
        self._mismatches: dict[str, entries.Mismatch] = {}
        self._saved: dict[str, Any] = checkpoint.state["objects"]
        self._marks: dict[str, list[Any]] = checkpoint.state["tracked_at"]
        self.waiting = set(self._saved)
        self._optional = {name for name, entry in self._saved.items() if "by_process" in entry}
        self.edited_after_loop: list[str] = checkpoint.state["edited_after_loop"]
        # Whether the script has yet to repeat the `run.save` that wrote the checkpoint.
        self.awaits_save = bool(checkpoint.state["clock"]["point"]["saves"])
        # The fingerprint of each object, as it was just after it was restored.
        self._restored: dict[str, str | None] = {}
        self._has_applied = self._has_checked = False
        self.unread = UnreadOptimizers()

    def restore_state(self, state: dict[str, Any]) -> list[str]:
        """Puts the saved values into `run.state`, and names those that it had to replace."""
        saved = self._checkpoint.decode(self._checkpoint.state["state"], self._device)
        replaced = []
        for key, value in saved.items():
            name, held = f"run.state[{key!r}]", state.setdefault(key, value)
            if changes.fingerprint(held, name) == changes.fingerprint(value, name):
                continue
            replaced.append(name)
            state[key] = refill(held, value)
        return replaced

    def on_track(self, names: list[str], catching_up: bool) -> None:
        """A script may track a name several times, as for an optimizer in each phase.

        The saved state goes to the object that is tracked at the same point as the saved one.
        """
        for name in names:
            value = self._tracked.objects[name]
            self._restored.pop(name, None)
            if name not in self._saved:
                if catching_up:
                    self._say(f"{name!r} is not in the checkpoint, so it starts as it was built.")
            elif self._marks[name] == self._tracked.marks[name]:
                if not (catching_up and self._has_to_wait(name, names)):
                    self._restore_if_ready(name, catching_up)
            elif not catching_up and name in self.waiting:
                self.waiting.discard(name)
                self._say(f"{name!r} is tracked anew, so it starts as it was built.")
            else:
                self._hyperparameters.compare_finished(name, self._checkpoint.state)
            # A scheduler sets the learning rate when it is built, which may be after `track`.
            for other in sorted(self._restored.keys() - set(names)):
                if self._tracked.objects[other] is getattr(value, "optimizer", None):
                    self._restore(other)
        if self._has_checked:
            self._hyperparameters.require_unedited()

    def _has_to_wait(self, name: str, names: list[str]) -> bool:
        """A scheduler that is tracked later must find the optimizer as the script has built it."""
        prelude = self._prelude
        if prelude.is_same_script and not prelude.is_over:
            return name in prelude.held
        schedulers = self.waiting.intersection(self._checkpoint.state.get("schedulers", ()))
        return isinstance(self._tracked.objects[name], Optimizer) and (
            self._hyperparameters.script_wins or (prelude.is_over and bool(schedulers - {*names}))
        )

    def release(self, names: set[str], is_at_loop: bool) -> None:
        """Restores objects that were held back for the code above the loop."""
        objects, before = self._tracked.objects, self._checkpoint.state["prelude"]["groups"]
        # The script may have called `eval` in order to look at the weights.
        evaluating = [each for each in self._tracked.modules() if not (each.training or is_at_loop)]
        names = {k for k in names & self.waiting if self._marks[k] == self._tracked.marks[k]}
        newly_set = {k: self._hyperparameters.newly_set(k, before.get(k, {})) for k in names}
        with torch.inference_mode(False):
            for name in sorted(names, key=lambda k: (not isinstance(objects[k], nn.Module), k)):
                self._restore_if_ready(name, catching_up=True)
        for module in evaluating:
            module.training = False
        for name in names & self._restored.keys():
            for index, key, value in newly_set[name]:
                objects[name].param_groups[index][key] = value

    def require_unedited(self) -> None:
        """From here on an edited hyper-parameter is refused, unless `Run` says which side wins."""
        if self._prelude.is_same_script and not self._has_checked:
            for name in self._hyperparameters.compare_assignments(self._restored):
                self._restored[name] = changes.of_object(name, self._tracked)
        self._has_checked = True
        self._hyperparameters.require_unedited()

    def _restore_if_ready(self, name: str, catching_up: bool) -> None:
        """The code on the way may still add a head or a parameter group, prune or cast."""
        value = self._tracked.objects[name]
        is_early = isinstance(value, Optimizer) and bool(self._mismatches)
        if catching_up and (is_early or entries.lacks_groups(value, self._saved[name])):
            return
        try:
            self._restore(name)
        except entries.Mismatch as error:
            loops = self._checkpoint.state["clock"]["loops"].values()
            may_change = self._is_built_alike(name) or any(each["sealed"] for each in loops)
            if not (catching_up and (may_change or self._prelude.held)):
                raise
            self._mismatches[name] = error

    def _is_built_alike(self, name: str) -> bool:
        """Format 1 doesn't say how a model was when it was tracked."""
        now = self._tracked.listings.get(name)
        listings = self._checkpoint.state.get("tracked_as", self._tracked.listings)
        return now is not None and listings.get(name) == now

    def require_whole(self) -> None:
        """At the end of a script that hasn't trained, and has had a model as it was built."""
        if self._has_checked:  # the script may have caught the refusal
            self._hyperparameters.require_unedited()
        for name in self.waiting.intersection(self._mismatches):
            raise self._mismatches[name]

    def require_no_second_edit(self) -> None:
        if again := [k for k in self.edited_after_loop if self._has_changed(k)]:
            raise SamestepError(
                f"{', '.join(map(repr, again))} was saved after the code below the loop had "
                "changed it, and that code has now changed it a second time. Keep the call to "
                "run.save() that follows it, or pass resume= an earlier checkpoint."
            )

    def require_as_the_loop_left(self) -> None:
        """Before the loop goes on from a checkpoint that was saved below it."""
        if self.edited_after_loop:
            raise SamestepError(
                f"{', '.join(map(repr, self.edited_after_loop))} changed between the end of the "
                "loop and the newest checkpoint, so to train on wouldn't make one longer run. Pass "
                f"resume= an earlier one, or {self._checkpoint.folder} to keep the change."
            )

    def _has_changed(self, name: str) -> bool:
        return (
            name in self._restored
            and changes.of_object(name, self._tracked) != self._restored[name]
        )

    def keep_settings(self) -> bool:
        """A learning rate that is set after `track` stands, unless a scheduler is in charge."""
        objects, has_any = self._tracked.objects, False
        scheduled = [getattr(each, "optimizer", None) for each in objects.values()]
        for name, before in self._restored.items():
            if isinstance(objects[name], Optimizer) and objects[name] not in scheduled:
                self._restored[name] = changes.of_object(name, self._tracked)
                if self._restored[name] != before:
                    self._say(f"going on with the script's changes to {name!r} since run.track.")
                    has_any = True
        return has_any

    def put_back(self, state: dict[str, Any], context: str, expected: bool) -> None:
        """Undoes what the script changed on its way here, where the checkpoint has it already."""
        changed = list(filter(self._has_changed, self._restored))
        # Models first, since an optimizer's state takes its form from their parameters.
        objects = self._tracked.objects
        for name in sorted(objects, key=lambda name: not isinstance(objects[name], nn.Module)):
            waiting = name in self.waiting
            if name in changed or (waiting and self._marks[name] == self._tracked.marks[name]):
                self._restore(name)
            elif waiting and not context.startswith(self._marks[name][0]):
                # It was tracked in an iteration that is over. The next one may track another.
                with suppress(entries.Mismatch):
                    self._restore(name)
        self._apply_edits()
        undone = [*map(repr, changed), *self.restore_state(state)]
        if undone and not expected:
            self._say(
                f"restored {', '.join(undone)} from the checkpoint, and dropped the edits made on "
                "the way to its place. To keep an edit, make it inside the batch loop."
            )

    def put_back_models(self) -> None:
        """Before a body runs again that may copy their weights."""
        for name in list(filter(self._has_changed, self._restored)):
            if isinstance(self._tracked.objects[name], nn.Module):
                with suppress(entries.Mismatch):  # that body gives it the saved form
                    self._restore(name)

    def finish(self) -> None:
        if missing := sorted(self.waiting.difference(self._tracked.objects, self._optional)):
            raise SamestepError(
                f"The checkpoint has {', '.join(map(repr, missing))}, which this script hasn't "
                "tracked before its first step. Pass the same names to run.track as before, or "
                "start a new run folder."
            )
        for name in sorted(self.waiting.intersection(self._tracked.objects)):
            self._restore(name)
        if not self._has_applied:
            self._apply_edits()

    def _apply_edits(self) -> None:
        self._has_applied = True
        if self._hyperparameters.apply():
            self._restored = {k: changes.of_object(k, self._tracked) for k in self._restored}

    def _restore(self, name: str) -> None:
        value = self._tracked.objects[name]
        encoded, large = self._without_large_state(value, self._saved[name])
        if isinstance(value, nn.Module) and "module" in encoded:
            entry = self._checkpoint.decode({"module": encoded["module"]}, self._device)
            entry["state"] = self._checkpoint.weights(name, sharded_names(value), self._device)
        else:
            entry = self._checkpoint.decode(encoded, self._device)
        entries.load(name, value, entry, self._tracked, resize=self._is_built_alike(name))
        if large:
            self._leave_unread(name, entry["state"], large)
        is_same = self._marks[name] == self._tracked.marks[name]
        self._hyperparameters.compare(name, self._checkpoint.state, entry["state"], is_same)
        self.waiting.discard(name)
        self._restored[name] = changes.of_object(name, self._tracked)
        if self._has_checked:
            self._hyperparameters.require_unedited()

    def _without_large_state(self, value: Any, entry: Any) -> tuple[Any, _Large]:
        is_cut = isinstance(value, Optimizer) and (is_elementwise(value) or is_muon(value))
        states = entry["state"]["state"] if is_cut and "optimizer" in entry else {}
        large: _Large = {}
        small = []
        for number, state in states.get("items", ()):
            stored = {key: self._checkpoint.stored(each) for key, each in state.items()}
            large |= {(number, key): each for key, each in stored.items() if each}
            small.append([number, {key: each for key, each in state.items() if not stored[key]}])
        if not large:
            return entry, {}
        return {**entry, "state": {**entry["state"], "state": {**states, "items": small}}}, large

    def _leave_unread(self, name: str, saved: dict[str, Any], large: _Large) -> None:
        optimizer = self._tracked.objects[name]
        by_number = entries.numbered_parameters(optimizer, saved)
        for (number, key), stored in large.items():
            parameter = by_number[number]
            optimizer.state[parameter][key] = (
                Later(tuple(stored.strides), stored.run, stored.whole)
                if stored.shape == parameter.shape
                else stored.whole().to(parameter.device)
            )

        def on_read() -> None:
            """To look at the state is no change of it."""
            groups = changes.of_groups(optimizer)
            if self._restored.get(name) == groups:
                self._restored[name] = changes.of_object(name, self._tracked)

        UnreadState(optimizer, on_read)
        self.unread.add(optimizer)
