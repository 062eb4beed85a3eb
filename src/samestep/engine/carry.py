"""State that a lane carries from one batch to the next."""

from collections.abc import Iterable
from functools import partial
from typing import Any, NamedTuple, NoReturn

import torch

from samestep.base import records
from samestep.base.errors import SamestepError, notice
from samestep.base.nests import map_leaves
from samestep.comm import values
from samestep.comm.communicator import Communicator
from samestep.comm.membership import Membership
from samestep.lanes.lane import Running, current


class Carry:
    """What `run.carry` returns. Inside `fn`, `value` is the running lane's own: a nest of tensors.

    It is None until it is set in the current pass, detached when it is set, and kept apart for
    training and evaluation.
    """

    def __init__(self, comm: Communicator, membership: Membership) -> None:
        self._comm, self._membership = comm, membership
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

    @property
    def of_lanes(self) -> dict[int, tuple[str, Any]]:
        """What the hosted lanes carry in training."""
        return self._kept[True]

    def keep(self, left: "Carried", training: bool) -> None:
        self._kept[training][left.lane] = left.pass_name, left.nest

    def forget_evaluation(self) -> None:
        self._kept[False] = {}

    def gather_state(self) -> None:
        """Every process calls this before a save."""
        mine = {k: v for k, v in self._kept[True].items() if k in self._membership.hosted}
        parts = values.gather(self._comm, mine, "save")
        if self._comm.rank == 0:
            self._gathered = dict(sorted(item for part in parts for item in part.items()))

    def state_dict(self) -> dict[str, Any]:
        return {"lanes": self._membership.lanes, "values": self._gathered}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        if state["lanes"] == self._membership.lanes:
            hosted = self._membership.held
            self._kept[True] = {k: _typed(v) for k, v in state["values"].items() if k in hosted}
        elif self._membership.hosted.start == 0:
            notice("the lanes have other rows now, so their carried state starts empty.")


def _running() -> Running:
    if current.running is None:
        raise SamestepError(
            "A carry has a value for each lane. Use it inside the function given to step, "
            "backward or evaluate."
        )
    return current.running


class Carried(NamedTuple):
    """What a lane has left in a call, which is kept when that is committed."""

    lane: int
    pass_name: str
    nest: Any


def carried_by(lanes: Iterable[Running]) -> list[tuple[Carry, Carried]]:
    # `carry.value["h"] = h` goes past the setter.
    packed = partial(map_leaves, partial(_packed, copy=False))
    return [
        (carry, Carried(running.lane.index, running.pass_name, packed(nest)))
        for running in lanes
        for carry, nest in running.carried.items()
    ]


def forget_evaluation(tracked: Iterable[object]) -> None:
    for each in tracked:
        if isinstance(each, Carry):
            each.forget_evaluation()


def _packed(tensor: torch.Tensor, copy: bool = True) -> torch.Tensor:
    """Detached, and laid out as a checkpoint gives it back: strides can change a kernel's bits."""
    tensor = tensor.detach()
    if tensor.is_sparse:
        return tensor.coalesce().clone()
    if copy or not tensor.is_contiguous():
        return tensor.clone(memory_format=torch.contiguous_format)
    return tensor


def _typed(nest: Any) -> Any:
    """Format 1 has a carry's named tuples and dataclasses as dicts that name their class."""

    def as_record(fields: dict[str, Any]) -> Any:
        name, fields = ":".join(fields.pop("$record")), _typed(fields)
        is_tuple = issubclass(records.class_named(name) or object, tuple)
        contents = {"fields": {}, "items": [*fields.values()]} if is_tuple else {"fields": fields}
        return records.put_together({"class": name, "items": None, **contents})

    nest = map_leaves(as_record, nest, lambda each: isinstance(each, dict) and "$record" in each)
    return map_leaves(_refuse, nest, lambda each: isinstance(each, records.Undefined))


def _refuse(record: records.Undefined) -> NoReturn:
    raise SamestepError(
        f"The checkpoint carries a {record.parts['class']}. Define it before run.carry."
    )
