"""Notices that the script builds an optimizer or a scheduler otherwise than when it was saved."""

import copy
import math
import warnings
from collections.abc import Callable, Iterator
from typing import Any

from torch.optim import Optimizer
from torch.optim.lr_scheduler import LambdaLR, ReduceLROnPlateau

from samestep.state.tracked import Tracked

# What a scheduler's steps change.
_PROGRESS = {"last_epoch", "_step_count", "_last_lr", "best", "num_bad_epochs", "cooldown_counter"}
_PROGRESS |= {"T_cur", "T_i", "base_lrs", "_is_initial", "_get_lr_called_within_step", "verbose"}
_RATES = "lr", "initial_lr", "max_lr", "min_lr"
_NOT_COMPARED = "params", "param_names", "initial_lr"


def _leaves(value: Any, path: str) -> Iterator[tuple[str, str]]:
    if isinstance(value, dict) and all(type(key) is str for key in value):
        for key, each in value.items():
            yield from () if key in _PROGRESS else _leaves(each, f"{path}.{key}".lstrip("."))
    elif isinstance(value, list) and any(isinstance(each, dict) for each in value):
        for index, each in enumerate(value):
            yield from _leaves(each, f"{path}.{index}")
    elif " at 0x" not in repr(value):
        yield path, repr(value)


def describe(state: dict[str, Any]) -> dict[str, str]:
    """The hyper-parameters in an optimizer's or a scheduler's state, as text."""
    if "param_groups" not in state:
        return dict(_leaves(state, ""))
    found: dict[str, str] = {}
    for index, group in enumerate(state["param_groups"]):
        values = {**group, "lr": group.get("initial_lr", group.get("lr"))}
        where = f" of group {index}" * bool(index)
        for key in (key for key in values if key not in _NOT_COMPARED):
            found.update(_leaves(values[key], key + where))
    return found


def _groups(optimizer: Optimizer) -> list[dict[str, Any]]:
    groups = optimizer.param_groups
    return copy.deepcopy([{k: v for k, v in each.items() if k != "params"} for each in groups])


def _optimizer_of(value: Any) -> Optimizer | None:
    inner = getattr(value, "optimizer", None)
    return inner if isinstance(inner, Optimizer) and hasattr(value, "last_epoch") else None


class Hyperparameters:
    def __init__(self, tracked: Tracked, script_wins: bool, say: Callable[[str], None]) -> None:
        self._tracked, self.script_wins, self._say = tracked, script_wins, say
        # By name: those that the run trains by, as the script once built them.
        self.in_force: dict[str, dict[str, str]] = {}
        # As built now: a scheduler's state, and its optimizer's groups or an optimizer's own.
        self._built: dict[str, tuple[Any, list[dict[str, Any]]]] = {}
        self._edited: dict[str, list[str]] = {}

    def on_track(self, name: str) -> None:
        """Before the object is restored."""
        value = self._tracked.objects[name]
        self._edited.pop(name, None)
        if isinstance(value, Optimizer):
            self._built[name] = None, _groups(value)
            self.in_force[name] = describe({"param_groups": value.param_groups})
        elif optimizer := _optimizer_of(value):
            self._built[name] = copy.deepcopy(value.state_dict()), _groups(optimizer)
            bounds = {k: v for k, v in optimizer.param_groups[0].items() if k in _RATES[2:]}
            self.in_force[name] = describe({**value.state_dict(), **bounds})

    def compare(self, name: str, saved: dict[str, str] | None, state: Any) -> None:
        """After the object is first restored from `state`. Format 1 has no `saved`."""
        if name not in self._built or name in self._edited:
            return
        now, value = self.in_force[name], self._tracked.objects[name]
        saved = describe(state) if saved is None else saved
        keys = self._edited[name] = [key for key in now if saved.get(key, now[key]) != now[key]]
        changes = [f"{key} was {saved[key]} and is now {now[key]}" for key in keys]
        if not self.script_wins:
            self.in_force[name] = saved
        if isinstance(value, LambdaLR) and not keys:
            self._compare_function(name, value)
        if changes:
            self._say(
                f"in {name!r}, {'; '.join(changes[:6])}. "
                + (
                    "Going on with the new values."
                    if self.script_wins
                    else "Going on with the checkpoint's values. For the new ones, pass "
                    'hyperparameters="script" to Run.'
                )
            )

    def _compare_function(self, name: str, scheduler: LambdaLR) -> None:
        """A checkpoint holds no function, so the script's is the one that runs."""
        was, step = float(scheduler.get_last_lr()[0]), scheduler.last_epoch
        now = float(scheduler.base_lrs[0] * scheduler.lr_lambdas[0](step))
        if not math.isclose(was, now, rel_tol=1e-6):
            self._edited[name].append("lr_lambdas")
            self._say(
                f"the function of {name!r} gave a rate of {was:.6g} at its step {step}, and now "
                f"gives {now:.6g}. Going on with the new function."
            )

    def apply(self) -> bool:
        """Puts the script's edits into the restored objects, and says whether there were any."""
        if not (self.script_wins and any(self._edited.values())):
            return False
        objects = self._tracked.objects
        for name, optimizer in self._tracked.optimizers().items():
            schedulers = [k for k in self._edited if _optimizer_of(objects[k]) is optimizer]
            edited = self._edited.get(name, [])
            for key, _, index in (each.partition(" of group ") for each in edited):
                group, built = (
                    each[int(index or 0)] for each in (optimizer.param_groups, self._built[name][1])
                )
                group.update(
                    {k: built[k] for k in (_RATES if key == "lr" else [key]) if k in built}
                )
            is_new = any(each.split()[0] in _RATES for each in edited)
            if is_new or any(self._edited[each] for each in schedulers):
                self._follow_new_schedule(optimizer, schedulers)
        return True

    def _follow_new_schedule(self, optimizer: Optimizer, names: list[str]) -> None:
        """The rate becomes what the new schedule gives after as many steps as the old one took."""
        steps: dict[Any, int] = {}
        for name in names:
            scheduler, (state, groups) = self._tracked.objects[name], self._built[name]
            if isinstance(scheduler, ReduceLROnPlateau):  # its steps depended on metrics
                edited = {key: state[key] for key in self._edited[name]}
                scheduler.load_state_dict({**scheduler.state_dict(), **edited})
                continue
            steps[scheduler] = scheduler.last_epoch - state["last_epoch"]
            scheduler.load_state_dict(copy.deepcopy(state))
            for group, built in zip(optimizer.param_groups, copy.deepcopy(groups), strict=False):
                group.update({key: built[key] for key in _RATES if key in built})
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")  # of steps without the optimizer's
            for step in range(max(steps.values(), default=0)):
                for scheduler in (each for each, count in steps.items() if step < count):
                    scheduler.step()
