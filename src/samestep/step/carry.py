"""State that a lane carries from one batch to the next."""

import dataclasses
import sys
from typing import Any

import torch

from samestep.comm import values
from samestep.comm.communicator import Communicator
from samestep.data.batch import LaneAssignment
from samestep.errors import SamestepError, notice
from samestep.lanes.lane import Running, current
from samestep.nests import map_leaves
from samestep.scalars import Scalar


class Carry:
    """What `run.carry` returns. Inside `fn`, `value` is the running lane's own: a nest of tensors.

    It is None until it is set in the current pass, detached when it is set, and kept apart for
    training and evaluation.
    """

    def __init__(self, comm: Communicator, assignment: LaneAssignment) -> None:
        self._comm, self._assignment = comm, assignment
        # For training and for evaluation, each lane's value with the name of its pass.
        self._kept: dict[bool, dict[int, tuple[str, Any]]] = {True: {}, False: {}}
        self._gathered: dict[int, Any] = {}

    @property
    def value(self) -> Any:
        running = _running()
        if self not in running.carried:
            made_in, nest = self._kept[running.training].get(running.lane.index, ("", None))
            if made_in != running.pass_name:
                return None
            # A copy, so that an edit in place is undone with a call that fails or is skipped.
            running.carried[self] = map_leaves(_packed, nest)
        return running.carried[self]

    @value.setter
    def value(self, nest: Any) -> None:
        _running().carried[self] = map_leaves(_packed, nest)

    def keep(self, running: Running) -> None:
        # `carry.value["h"] = h` goes past the setter.
        nest = map_leaves(lambda tensor: _packed(tensor, copy=False), running.carried[self])
        self._kept[running.training][running.lane.index] = running.pass_name, nest

    def forget_evaluation(self) -> None:
        self._kept[False] = {}

    def gather_state(self) -> None:
        """Every process calls this before a save."""
        parts = values.gather(self._comm, _plain(self._kept[True]), "save")
        if self._comm.rank == 0:
            self._gathered = dict(sorted(item for part in parts for item in part.items()))

    def state_dict(self) -> dict[str, Any]:
        return {"lanes": self._assignment.lanes, "values": self._gathered}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        lanes, hosted, _ = self._assignment
        if state["lanes"] == lanes:
            self._kept[True] = {k: _typed(v) for k, v in state["values"].items() if k in hosted}
        elif hosted.start == 0:
            notice("the lanes have other rows now, so their carried state starts empty.")


def _running() -> Running:
    if current.running is None:
        raise SamestepError(
            "A carry has a value for each lane. Use it inside the function given to step, "
            "backward or evaluate."
        )
    return current.running


def keep_carried(lanes: list[Running], unless: Scalar = False) -> None:
    """At the end of a call. The condition is read only if some lane carries something."""
    carried = [(carry, running) for running in lanes for carry in running.carried]
    if carried and not unless:
        for carry, running in carried:
            carry.keep(running)


def _packed(tensor: torch.Tensor, copy: bool = True) -> torch.Tensor:
    """Detached, and laid out as a checkpoint gives it back: strides can change a kernel's bits."""
    tensor = tensor.detach()
    if tensor.is_sparse:
        return tensor.coalesce().clone()
    if copy or not tensor.is_contiguous():
        return tensor.clone(memory_format=torch.contiguous_format)
    return tensor


def _is_record(value: object) -> bool:
    named_tuple = isinstance(value, tuple) and hasattr(value, "_fields")
    return named_tuple or dataclasses.is_dataclass(value)


def _plain(nest: Any) -> Any:
    """Named tuples and dataclasses as dicts that name their class, which a checkpoint can hold."""

    def as_dict(record: Any) -> dict[str, Any]:
        names = getattr(record, "_fields", None) or [f.name for f in dataclasses.fields(record)]
        where = [type(record).__module__, type(record).__qualname__]
        if _find(*where) is not type(record):
            raise SamestepError(
                f"A carry holds a {where[1]}, which a resume couldn't find by name. Define the "
                "class at the top level of a module, or carry a dict."
            )
        return {"$record": where, **{name: _plain(getattr(record, name)) for name in names}}

    return map_leaves(as_dict, nest, _is_record)


def _find(module: str, name: str) -> Any:
    """A record class that is already imported. A checkpoint can make us import or call no other."""
    found: Any = sys.modules.get(module)
    for part in name.split("."):
        found = getattr(found, part, None)
    if not isinstance(found, type):
        return None
    return found if dataclasses.is_dataclass(found) or hasattr(found, "_fields") else None


def _typed(nest: Any) -> Any:
    def as_record(fields: dict[str, Any]) -> Any:
        where = fields.pop("$record")
        if (kind := _find(*where)) is None:
            raise SamestepError(
                f"The checkpoint carries a {'.'.join(where)}. Define it before run.carry."
            )
        if issubclass(kind, tuple):
            return tuple.__new__(kind, map(_typed, fields.values()))
        record = object.__new__(kind)
        for name, value in fields.items():
            object.__setattr__(record, name, _typed(value))
        return record

    return map_leaves(as_record, nest, lambda each: isinstance(each, dict) and "$record" in each)
