"""Finds where the script builds an optimizer or a scheduler otherwise than when it was saved."""

import copy
import re
import warnings
from collections.abc import Callable, Iterable, Iterator
from typing import Any

from torch.optim import Optimizer
from torch.optim.lr_scheduler import ReduceLROnPlateau

from samestep.base.errors import SamestepError
from samestep.checkpoint.rate_functions import RateFunctions
from samestep.state.tracked import Tracked

# What a scheduler's steps change.
_PROGRESS = {"last_epoch", "_step_count", "_last_lr", "best", "num_bad_epochs", "cooldown_counter"}
_PROGRESS |= {"T_cur", "T_i", "base_lrs", "_is_initial", "_get_lr_called_within_step", "verbose"}
_RATES = "lr", "initial_lr", "max_lr", "min_lr"
_NOT_COMPARED = "params", "param_names", "initial_lr"
# A script may choose these by its device.
_KERNEL_CHOICES = "foreach", "fused", "capturable"
# It stands among the edited keys for a scheduler's class or function.
_CODE = "the code"
_NUMBER = re.compile(r"-?\d+\.?\d*(?:e[-+]?\d+)?")
_WORD = re.compile(rf"{_NUMBER.pattern}|\w+")
_WRAPPING = re.compile(r"(tensor|array|np\.\w+)(?=\()|, (device='[^']*'|dtype=[\w.]+)")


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


def _changes(old: dict[str, str], new: dict[str, str], keys: list[str]) -> list[str]:
    return [f"{key} was {old[key]} and is now {new[key]}" for key in keys]


def _listed(changes: list[str]) -> str:
    return "; ".join(changes[:6])


def _meaning(text: str) -> list[Any]:
    """Alike for 0 and 0.0, a list and a tuple, a number and a tensor, and a set in any order."""
    words: list[Any] = _WORD.findall(_WRAPPING.sub("", text))
    words = [repr(float(each)) if _NUMBER.fullmatch(each) else each for each in words]
    return sorted(words) if text.startswith("{") else words


def _differing(old: dict[str, str], new: dict[str, str]) -> list[str]:
    return [key for key in new if key in old and _meaning(old[key]) != _meaning(new[key])]


def _as_set(optimizer: Optimizer) -> dict[str, str]:
    """As `describe`, but with the present rate in place of a schedule's first."""
    groups = [{**each, "initial_lr": each.get("lr")} for each in optimizer.param_groups]
    return describe({"param_groups": groups})


class Hyperparameters:
    """`winner` is `Run`'s argument: "checkpoint", "script", or None to refuse an edit."""

    def __init__(
        self,
        tracked: Tracked,
        state: dict[str, Any],
        winner: str | None,
        say: Callable[[str], None],
    ) -> None:
        self._tracked, self._state, self._winner, self._say = tracked, state, winner, say
        self.script_wins = winner == "script"
        # By name: those that the run trains by, as the script once built them.
        self._in_force: dict[str, dict[str, str]] = {}
        self._functions: dict[str, RateFunctions] = {}
        self._kinds: dict[str, str] = {}
        # The same for those that another has replaced between two loops, by name and number.
        self._phases: dict[str, dict[str, str]] = {}
        # As built now: a scheduler's state, and its optimizer's groups or an optimizer's own.
        self._built: dict[str, tuple[Any, list[dict[str, Any]]]] = {}
        self._as_tracked: dict[str, dict[str, str]] = {}
        self._as_restored: dict[str, dict[str, str]] = {}
        # Schedulers that were built on an optimizer that had been restored.
        self._built_late: set[str] = set()
        self._edited: dict[str, list[str]] = {}
        self._refused: dict[str, list[str]] = {}

    def saved(self) -> dict[str, Any]:
        """For a checkpoint's state."""
        schedulers = {
            name: {"kind": kind, **self._functions[name].saved()}
            for name, kind in self._kinds.items()
        }
        in_force, phases = dict(self._in_force), dict(self._phases)
        return {"hyperparameters": in_force, "schedulers": schedulers, "phases": phases}

    def note_rates(self) -> None:
        for each in self._functions.values():
            each.note()

    def of_optimizers(self) -> dict[str, dict[str, str]]:
        return {name: _as_set(each) for name, each in self._tracked.optimizers().items()}

    def on_track(self, name: str) -> None:
        """Before the object is restored."""
        objects = self._tracked.objects
        value, (context, number) = objects[name], self._tracked.marks[name]
        if name in self._built and not context and number:
            self._phases[f"{name} {number - 1}"] = self._in_force[name]
        for table in (self._edited, self._as_restored, self._built, self._kinds):
            table.pop(name, None)
        if isinstance(value, Optimizer):
            self._built[name], self._as_tracked[name] = (None, _groups(value)), _as_set(value)
            self._in_force[name] = describe({"param_groups": value.param_groups})
        elif optimizer := _optimizer_of(value):
            self._built[name] = copy.deepcopy(value.state_dict()), _groups(optimizer)
            bounds = {k: v for k, v in optimizer.param_groups[0].items() if k in _RATES[2:]}
            self._in_force[name] = describe({**value.state_dict(), **bounds})
            self._functions[name] = RateFunctions(value, self._state)
            self._kinds[name] = type(value).__name__
            if any(objects[each] is optimizer for each in self._as_restored):
                self._built_late.add(name)

    def compare(self, name: str, checkpoint: dict[str, Any], state: Any, is_same: bool) -> None:
        """After the object is restored from `state`.

        Without `is_same` it stands in for one that the script tracked in a later iteration.
        """
        value = self._tracked.objects[name]
        if isinstance(value, Optimizer):
            self._as_restored[name] = _as_set(value)
        if name not in self._built or name in self._edited:
            return
        now, reached = self._in_force[name], describe(state)
        # Format 1 has only the values that the loop has come to.
        recorded = checkpoint.get("hyperparameters", {}).get(name)
        saved = reached if recorded is None else recorded
        keys = self._edited[name] = _differing(saved, now)
        if recorded is None and not self.script_wins:
            self._in_force[name] = {key: each for key, each in now.items() if key not in keys}
        elif not self.script_wins:
            self._in_force[name] = saved
        if self._winner is None and is_same and recorded and name not in self._built_late:
            # A script may build its optimizer with the rate that its loop has come to.
            lost = {*_differing(reached, now), *(now.keys() - reached.keys())}
            lost = {key for key in lost if key.split()[0] not in _KERNEL_CHOICES}
            self._refuse(name, _changes(saved, now, [key for key in keys if key in lost]))
            keys = [key for key in keys if key not in lost]
        if (changes := _changes(saved, now, keys)) and is_same:
            side = "new" if self.script_wins else "checkpoint's"
            self._say(f"in {name!r}, {_listed(changes)}. Going on with the {side} values.")
        if name in self._kinds and is_same:
            self._compare_code(name, checkpoint.get("schedulers", {}).get(name))

    def compare_finished(self, name: str, checkpoint: dict[str, Any]) -> None:
        """For an object that isn't restored, since the saved run had gone on to another."""
        context, number = self._tracked.marks[name]
        saved = checkpoint.get("phases", {}).get(f"{name} {number}")
        if saved and not context and name in self._built and not self.script_wins:
            now, self._in_force[name] = self._in_force[name], saved
            keys = [k for k in _differing(saved, now) if k.split()[0] not in _KERNEL_CHOICES]
            if self._winner is None:
                self._refuse(name, _changes(saved, now, keys))

    def _refuse(self, name: str, changes: list[str]) -> None:
        self._refused.setdefault(name, []).extend(changes)

    def _compare_code(self, name: str, saved: dict[str, Any] | None) -> None:
        """A checkpoint holds no class and no function, so the script's is the one that runs."""
        if saved and saved["kind"] != self._kinds[name]:
            change = f"the scheduler was a {saved['kind']} and is now a {self._kinds[name]}"
        elif not (change := self._functions[name].compare(saved)):
            return
        self._edited[name].append(_CODE)
        if self._winner is None and saved:
            self._refuse(name, [change])
        else:
            self._say(f"in {name!r}, {change}. Going on with the new one.")

    def newly_set(self, name: str, before: dict[str, str]) -> list[tuple[int, str, Any]]:
        """What the script has put into an optimizer's groups since `track`, unlike its first start.

        It gives each group's index, the key and the value.
        """
        optimizer = self._tracked.objects[name]
        if not isinstance(optimizer, Optimizer):
            return []
        now = _as_set(optimizer)
        as_before = before.keys() - _differing(before, now)
        keys = set(_differing(self._as_tracked[name], now)) - as_before
        places = [(int(i or 0), key) for key, _, i in (k.partition(" of group ") for k in keys)]
        groups = optimizer.param_groups
        return [(i, key, groups[i][key]) for i, key in places if key in groups[i]]

    def compare_assignments(self, restored: Iterable[str]) -> list[str]:
        """At the first loop: it names the optimizers whose new values stand despite a scheduler."""
        objects, standing = self._tracked.objects, []
        for name in self._as_restored.keys() & restored:
            was, now = self._as_restored[name], _as_set(objects[name])
            schedulers = [k for k in self._kinds if _optimizer_of(objects[k]) is objects[name]]
            if not schedulers or any(self._edited.get(each) for each in (name, *schedulers)):
                continue
            changes = _changes(was, now, _differing(was, now))
            if self._winner is None:
                self._refuse(name, changes)
            elif changes and self.script_wins:
                standing.append(name)
        return standing

    def require_unedited(self) -> None:
        if found := [f"In {k!r}, {_listed(v)}.\n" for k, v in self._refused.items() if v]:
            raise SamestepError(
                f"The script's hyper-parameters differ from the checkpoint's.\n{''.join(found)}"
                "Change them back, or start a new run folder. To go on from the checkpoint, pass "
                'hyperparameters="script" to Run for the new values, or "checkpoint" for the old.'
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
                edited = {key: state[key] for key in self._edited[name] if key in state}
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
