"""Makes torch.distributed's world the lanes, on the threads that run one.

torch keeps its default group and its tables of groups in one object, which gets a subclass that
answers for the running lane. Any other thread, and the loop's own code, see what they saw.
"""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import torch.distributed as dist

from samestep.base import compat, patches
from samestep.base.errors import SamestepError, numbered
from samestep.comm.group import is_ours
from samestep.lanes import readers
from samestep.lanes.lane import current
from samestep.lanes.optimizers import refuse_collective_in_a_step
from samestep.lanes.process_group import LaneGroup, Outside, View, building, group_of, view

_REAL = patches.WORLD.owner
_RealWorld: Any = type(_REAL)
_real_new_group = patches.NEW_GROUP.original()


def _as_lanes(group: Any) -> LaneGroup | None:
    """What `group` stands for here; None if it keeps its own meaning."""
    if isinstance(group, LaneGroup):
        return group
    if (seen := view()) is None or not isinstance(group, dist.ProcessGroup) or is_ours(group):
        return None
    # torch.distributed.nn's default argument is the default group at the time of its import.
    if group is (default := _RealWorld.default_pg.fget(_REAL)):
        return _named(None)
    tables = _RealWorld.pg_group_ranks.fget(_REAL)
    if len(tables[default]) != seen.lanes:
        raise SamestepError(
            f"fn uses a process group of {numbered('process', tables[group])}, which was made "
            "outside it. Inside fn the ranks are lanes, so call new_group there, or under "
            "`with run.lanes_as_ranks():`."
        )
    return _named(tuple(tables[group]))


class _Table:
    """One of torch's tables by group, with an entry for each group of lanes."""

    def __init__(self, real: dict[Any, Any], entry: Callable[[LaneGroup], Any]) -> None:
        self._real, self._entry = real, entry

    def __getitem__(self, group: Any) -> Any:
        return self._real[group] if (lanes := _as_lanes(group)) is None else self._entry(lanes)

    def __contains__(self, group: Any) -> bool:
        return group in self._real or _as_lanes(group) is not None

    def get(self, group: Any, default: Any = None) -> Any:
        return self[group] if group in self else default  # noqa: SIM401

    def __iter__(self) -> Iterator[Any]:
        """The real groups, as from `keys` and `items`. Inductor's cache goes through them."""
        return iter(self._real)

    def __len__(self) -> int:
        return len(self._real)

    def __setitem__(self, group: Any, value: Any) -> None:
        if _as_lanes(group) is None:
            self._real[group] = value

    def __delitem__(self, group: Any) -> None:
        """To destroy a group of lanes is to do nothing."""

    def __getattr__(self, name: str) -> Any:
        return getattr(self._real, name)


def _table(name: str, entry: Callable[[LaneGroup], Any]) -> property:
    real = getattr(_RealWorld, name).fget
    return property(lambda self: _Table(real(self), entry) if view() else real(self))


class _World(_RealWorld):  # type: ignore[misc]
    pg_group_ranks = _table("pg_group_ranks", lambda g: {r: i for i, r in enumerate(g.members())})
    pg_map = _table("pg_map", lambda group: (group.name(), None))
    pg_names = _table("pg_names", lambda group: group.group_name)
    pg_backend_config = _table("pg_backend_config", LaneGroup.name)
    pg_to_tag = _table("pg_to_tag", lambda group: f"ptd:{group.group_name}")

    @_RealWorld.default_pg.getter  # type: ignore[untyped-decorator]
    def default_pg(self) -> Any:
        return _named(None) if current.running or building.view else super().default_pg


def _new_group(ranks: Sequence[int] | None = None, *arguments: Any, **options: Any) -> Any:
    if (seen := view()) is None:
        return _real_new_group(ranks, *arguments, **options)
    lanes = sorted(map(int, range(seen.lanes) if ranks is None else ranks))
    if not lanes or len(set(lanes)) < len(lanes) or lanes[0] < 0 or lanes[-1] >= seen.lanes:
        raise SamestepError(
            f"new_group got the ranks {lanes}. Here ranks are lanes, so give any of 0 to "
            f"{seen.lanes - 1}, each once, or raise `lanes`."
        )
    if ranks is not None and not options.get("sort_ranks", True) and lanes != list(ranks):
        raise SamestepError("A group's lanes are always in order. Leave sort_ranks out.")
    return _named(tuple(lanes))


def _named(lanes: tuple[int, ...] | None) -> LaneGroup:
    """torch's functional collectives find a group by its name."""
    compat.register_group(group := group_of(lanes))
    return group


@contextmanager
def lanes_as_world() -> Iterator[None]:
    """In this block, a thread that has a `view` sees the lanes."""
    with patches.WORLD.apply(_World), patches.NEW_GROUP.apply(_new_group):
        yield


@contextmanager
def lanes_as_ranks(seen: View) -> Iterator[None]:
    before = show(seen, None)
    try:
        with lanes_as_world():
            yield
    finally:
        show(*before)


def show(seen: View | None, outside: Outside | None) -> tuple[View | None, Outside | None]:
    """Sets what this thread sees outside a lane, under `lanes_as_world`. It returns what it saw."""
    before, building.view, building.outside = (building.view, building.outside), seen, outside
    return before


@contextmanager
def as_processes() -> Iterator[None]:
    """For what joins the processes, where a hook may have been shown the lanes."""
    before = show(None, None)
    try:
        yield
    finally:
        show(*before)


def refusing_to_combine(message: str) -> patches.Applied:
    """Until it is undone, the processes' default group neither reduces nor gathers."""

    def refuse(group: Any) -> None:
        if not view() and group is dist.group.WORLD and not readers.is_asked_by_lightning():
            raise SamestepError(message)

    methods = vars(dist.ProcessGroup)
    names = [n for n in methods if ("reduce" in n or "gather" in n) and not n.startswith("__")]
    return patches.GROUP_METHODS.apply(**{n: _Redirected(n, methods[n], refuse) for n in names})


class _Redirected:
    """A method of a group, which is that of another group where `other` gives one."""

    def __init__(self, name: str, original: Any, other: Callable[[Any], Any]) -> None:
        self.name, self.original, self._other = name, original, other

    def __get__(self, group: Any, kind: type) -> Any:
        if group is not None and not current.running and not is_ours(group):
            refuse_collective_in_a_step(self.name)
        if group is None or (target := self._other(group)) is None or target is group:
            return self.original.__get__(group, kind)
        return getattr(target, self.name)


def _as_real(group: LaneGroup) -> Any:
    return dist.group.WORLD if group is group_of(None) and not view() else None


@contextmanager
def redirecting() -> Iterator[None]:
    """For a run's life, a default group that was captured on one side of `fn` works on both."""
    names = [n for n in vars(LaneGroup) if n in vars(dist.ProcessGroup) and n[:2] != "__"]
    names.remove("group_name")
    real = {name: _Redirected(name, vars(dist.ProcessGroup)[name], _as_lanes) for name in names}
    ours = {name: _Redirected(name, vars(LaneGroup)[name], _as_real) for name in names}
    with patches.GROUP_METHODS.apply(**real), patches.Applied(LaneGroup, ours, gives_way=False):
        yield
