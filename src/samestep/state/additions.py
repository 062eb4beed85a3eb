"""What lanes add to the modules' lists and dicts, for a framework that keeps every lane's.

`self.outputs.append(...)` is how a LightningModule collects an epoch.
"""

from typing import Any

from samestep.base import compat
from samestep.state import edits
from samestep.state.attributes import container_of, follow
from samestep.state.edits import ADD, TAIL, NotData
from samestep.state.modules import ModuleState
from samestep.state.tensors import as_tensor


def take(state: ModuleState, of_first: bool) -> tuple[list[Any], list[str]]:
    """Takes out the running lane's additions, and names the numbers that it has changed besides.

    With `of_first`, only the first module's additions are taken.
    """
    taken, changed = [], []
    for change in state.attributes.changes():
        position, path, container, before, _ = change
        is_table = bool(path) and path[0] in compat.MODULE_ATTRIBUTES
        for edit in edits.edits_of(change) if not (is_table or (of_first and position)) else ():
            is_appended = (
                edit.kind == TAIL and type(container) is list and edit.value[0] == len(before)
            )
            if not (is_appended or (edit.kind == ADD and path)):
                if type(edit.value) in (int, float) or as_tensor(edit.value) is not None:
                    changed.append(state.name(position, edit.path))
                continue
            try:
                edits.as_data(edit)
            except NotData:
                continue  # a notice says that it can't be sent
            taken.append(
                (position, path, edit.value[1] if is_appended else {edit.path[-1]: edit.value})
            )
            del container[slice(len(before), None) if is_appended else edit.path[-1]]
    return taken, changed


def put(state: ModuleState, taken: list[Any]) -> None:
    """Every process calls this with each lane's, in order."""
    for position, path, new in taken:
        module = state.attributes.modules[position]
        _merge(container_of(follow(module, path), module), new)


def _merge(held: Any, new: Any) -> None:
    if isinstance(held, list):
        held.extend(new)
        return
    for key, value in new.items():
        if key in held and isinstance(value, list | dict) and type(held[key]) is type(value):
            _merge(held[key], value)
        elif key not in held:
            held[key] = value
