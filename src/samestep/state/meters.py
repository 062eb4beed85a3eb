"""torchmetrics objects through one call. Their state is a sum over the lanes, and not lane 0's.

A lane starts from an empty state. The lanes' states are then added to the metric's own, in lane
order and by the reductions that it has declared for DDP. So every process holds the whole.
"""

import copy
import sys
import weakref
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from operator import is_
from typing import Any

import torch

from samestep.base.errors import SamestepError

State = dict[str, Any]
# The attributes that belong to the state, as they are in an empty one.
_COUNT, _BATCH_VALUE = "_update_count", "_forward_cache"
_EMPTY = {_COUNT: 0, _BATCH_VALUE: None, "_computed": None}
# The lane, the metric's number and class, whether the lane has asked for its batch's value, and its
# state.
Share = tuple[int, int, str, bool, State]


def is_in_use() -> bool:
    return "torchmetrics" in sys.modules


def is_meter(value: object) -> bool:
    return _is_a("Metric", value)


def is_collection(value: object) -> bool:
    return _is_a("MetricCollection", value)


def _is_a(name: str, value: object) -> bool:
    return getattr(sys.modules.get("torchmetrics"), name, None) in type(value).__mro__


def state_of(meter: Any) -> State:
    return {name: getattr(meter, name) for name in (*meter._defaults, _COUNT)}


def load(meter: Any, state: State) -> None:
    vars(meter).update(_EMPTY, **state)


def _take(meter: Any) -> State:
    """It leaves the metric empty."""
    state = {name: getattr(meter, name) for name in (*meter._defaults, *_EMPTY)}
    load(meter, {k: [] if isinstance(v, list) else v.clone() for k, v in meter._defaults.items()})
    return state


def _joined(meter: Any, states: Sequence[State]) -> State:
    counts = [each[_COUNT] for each in states]
    joined: State = {_COUNT: sum(counts)}
    for name, reduce in meter._reductions.items():
        parts, kind = [each[name] for each in states], getattr(reduce, "__name__", None)
        if isinstance(parts[0], list):
            joined[name] = [item for part in parts for item in part]
        elif kind == "dim_zero_cat":
            joined[name] = torch.cat(parts)
        elif kind == "dim_zero_mean":
            joined[name] = sum(p * n for p, n in zip(parts, counts, strict=True)) / sum(counts)
        elif reduce is None:  # `compute` joins these itself, from one row for each rank
            dims = meter._defaults[name].dim()
            joined[name] = torch.cat([p if p.dim() > dims else p[None] for p in parts])
        else:
            joined[name] = reduce(torch.stack(torch.broadcast_tensors(*parts)))
    return joined


def apart(meter: Any, call: Callable[[], Any]) -> tuple[Any, State]:
    """In a lane: the value of a call to `meter`, and the state of that call alone."""
    before = _take(meter)
    value, state = call(), state_of(meter)
    own = {k: v.detach().clone() if torch.is_tensor(v) else copy.copy(v) for k, v in state.items()}
    if before[_COUNT]:
        vars(meter).update(_joined(meter, [before, state]))
    return value, own


def value_of(meter: Any, states: Sequence[State]) -> Any:
    """What it computes from these states together. Its own stays."""
    before = _take(meter)
    try:
        load(meter, _joined(meter, states))
        return meter.compute()
    finally:
        vars(meter).update(before)


def _is_wrapper(meter: Any) -> bool:
    return any(kind.__name__ == "WrapperMetric" for kind in type(meter).__mro__)


def _own(wrapper: Any) -> list[Any]:
    """The numbers that it keeps besides its declared state."""
    return [
        value
        for name, value in vars(wrapper).items()
        if type(value) in (int, float, torch.Tensor)
        if name not in wrapper._defaults and name not in _EMPTY
    ]


def _is_whole() -> bool:
    """In place of a metric's question whether there are other ranks to add."""
    return False


class Meters:
    """A call is `begin`, each lane's `end_lane`, `keep`, `commit` and `end`."""

    def __init__(self) -> None:
        self._known: weakref.WeakValueDictionary[int, Any] = weakref.WeakValueDictionary()
        self._count = 0
        self._outer: list[tuple[int, Any, State]] = []
        self._wrappers: list[tuple[Any, list[Any]]] = []
        self.shares: list[Share] = []
        # Each updated metric's state from before the call, and with the batch added.
        self._added: list[tuple[State, State]] = []

    def adopt(self, objects: Iterable[Any]) -> None:
        """Every process calls this, with the metrics in one order."""
        known = set(map(id, self._known.values()))
        for each in objects if is_in_use() else ():
            if is_collection(each):
                # It would share a state between the members that agree on one lane's first batch.
                each._compute_groups_create_state_ref(copy=True)
                each._enable_compute_groups = each._groups_checked = False
                each._init_compute_groups()
            elif is_meter(each) and id(each) not in known:
                each.distributed_available_fn = _is_whole
                self._known[self._count] = each
                self._count += 1
                known.add(id(each))

    def begin(self) -> None:
        if self._count:
            self._outer = [(number, each, _take(each)) for number, each in self._known.items()]
            self.shares = []
            self._wrappers = [(each, _own(each)) for _, each, _ in self._outer if _is_wrapper(each)]

    def with_earlier(self, meter: Any) -> State | None:
        """The running lane's state added to that from before the call, if the metric is known."""
        found = [state for _, each, state in self._outer if each is meter]
        states = [each for each in (*found, state_of(meter)) if each[_COUNT]]
        return (_joined(meter, states) if states else state_of(meter)) if found else None

    def _take_used(self) -> list[tuple[int, Any, State]]:
        return [(n, each, _take(each)) for n, each, _ in self._outer if getattr(each, _COUNT)]

    @contextmanager
    def set_aside(self) -> Iterator[None]:
        used = self._take_used()
        yield
        for _, meter, state in used:
            vars(meter).update(state)

    def end_lane(self, lane: int) -> None:
        for wrapper, before in self._wrappers:
            if not all(map(is_, _own(wrapper), before)):
                raise SamestepError(
                    f"{type(wrapper).__name__} keeps a window or an extreme of its calls, which "
                    "lanes can't add up. Use the metric inside it here, and give it the whole "
                    "batch's figure outside."
                )
        for number, meter, state in self._take_used():
            own = {name: state[name] for name in (*meter._defaults, _COUNT)}
            has_asked = state[_BATCH_VALUE] is not None
            self.shares.append((lane, number, type(meter).__name__, has_asked, own))

    def keep(self, shares: Sequence[Share]) -> None:
        """Every process calls this, with those of all lanes."""
        outer = {number: (meter, state) for number, meter, state in self._outer}
        lanes: dict[int, list[State]] = {}
        shares = sorted(shares, key=lambda share: share[0])
        for _, number, kind, _, state in shares:
            if number not in outer or type(outer[number][0]).__name__ != kind:
                raise SamestepError(
                    f"Only some processes have the {kind} that fn updates. Make every metric on "
                    "every process, and pass it to run.track."
                )
            lanes.setdefault(number, []).append(state)
        batch = {number: _joined(outer[number][0], states) for number, states in lanes.items()}
        for number, state in batch.items():
            load(outer[number][0], state)
        asked = dict.fromkeys(number for _, number, _, has_asked, _ in shares if has_asked)
        values = {number: outer[number][0].compute() for number in asked}
        for number, state in batch.items():
            meter, before = outer[number]
            after = _joined(meter, [before, state]) if before[_COUNT] else state
            self._added.append(
                (before, after | {_BATCH_VALUE: values.get(number), "_computed": None})
            )

    def commit(self) -> None:
        for before, after in self._added:
            before |= after

    def end(self) -> None:
        while self._outer:
            _, meter, state = self._outer.pop()
            vars(meter).update(state)
        self.shares, self._wrappers, self._added = [], [], []
