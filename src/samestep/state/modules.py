"""The script's state through one call: each lane starts from its own, and the script gets lane 0's.

A call is `begin`; for each hosted lane `start_lane` and `end_lane`; `report`; `keep`; and `end`.
Whoever gives up the turn undoes its writes first, so a lane always finds the step's state.
"""

import zlib
from collections import Counter, deque
from collections.abc import Container, Iterator, Sequence
from contextlib import contextmanager
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import nn

from samestep.base import codec, compat
from samestep.base.digests import Heads
from samestep.base.errors import SamestepError
from samestep.base.scalars import Scalar
from samestep.comm.membership import Membership
from samestep.lanes.lane import current
from samestep.state import edits, own
from samestep.state.attributes import (
    Attributes,
    Change,
    Path,
    Reached,
    Variable,
    fill,
    follow,
    source_of,
)
from samestep.state.edits import VALUES, Edit, NotData
from samestep.state.kinds import PLAIN
from samestep.state.meters import Meters
from samestep.state.reach import Reach
from samestep.state.tensors import Tensors, Watched, Writes, as_tensor, same_bits
from samestep.state.tracked import Tracked


class StateReport(NamedTuple):
    """What lane 0 has left. Its tensors travel beside it, and the flat buffers' bytes come last."""

    edits: Any
    tensor_keys: list[str]
    # The modules in which it has stored what can't be sent.
    set_up: list[int]
    flat_changed: bool


class ModuleState:
    def __init__(self, tracked: Tracked, membership: Membership) -> None:
        self.comm, self._lanes, self._membership = tracked.comm, membership.lanes, membership
        self._tracked, self.written = tracked, tracked.written
        self.attributes, self.tensors = Attributes(), Tensors(self.comm.device)
        self.meters = Meters()
        self._is_open = self._is_training = False
        self._heads, self._calls = Heads(), 0

    @property
    def reach(self) -> Reach:
        return self._tracked.reach

    def name(self, position: int, path: Path) -> str:
        return self._name((self.attributes.modules[position], path))

    def _name(self, place: own.Place) -> str:
        module, path = place
        if not isinstance(module, Reached):
            return edits.describe(self._tracked.name_of(module), path)
        keys = path[2 + isinstance(module.values.get(path[1]), Variable) :]
        keys = tuple(key for key in keys if key not in compat.MODULE_TABLES)
        return ".".join([path[1].rstrip("'"), *map(str, keys)])

    def look(
        self, modules: Sequence[nn.Module], code: Any = None
    ) -> tuple[list[Change], list[Watched]]:
        """What the script has done to the modules since the last look or call.

        With several lanes, all else that `code` reaches is watched too, as one more module.
        """
        reach, before = self.reach, self.attributes.modules
        if self._lanes > 1 and not (modules and modules[-1] is reach.root):
            modules = [*modules, reach.root]
        changes = self.attributes.record(modules)
        is_new = changes is not None and before != self.attributes.modules
        if self._lanes > 1:
            if is_new:
                self.meters.adopt(modules)
            if is_new or (changes and any(map(_brings_objects, changes))):
                reach.forget()
            if code is not None and reach.update(code, self.attributes):
                self.meters.adopt(reach.meters)
                if self.attributes.record(modules) is not None:
                    changes = changes or []
        if changes is not None:
            self._watch_tensors()
        return changes or [], self.tensors.edited() if self.comm.size > 1 else []

    def _watch_tensors(self) -> None:
        untracked = len(self.attributes.modules) - 1 if self._lanes > 1 else None
        self.tensors.watch(self.attributes.tensors(), untracked)

    def let_go(self) -> None:
        """Of what the last code has reached, which the script may drop."""
        self._tracked.own.stop_watching()
        self.note_script_edits()
        self.reach.close()
        self.look(self.attributes.modules)

    @contextmanager
    def reaching_briefly(self) -> Iterator[None]:
        """Afterwards it holds what it did before, so the next step needn't search again."""
        before = self.reach.state()
        try:
            yield
        finally:
            self.note_script_edits()
            self.look(self.attributes.modules)
            self.reach.go_back(before)
            if self.attributes.record(self.attributes.modules) is not None:
                self._watch_tensors()

    def note_script_edits(self) -> None:
        """For a checkpoint. They stay for the next `look`, which compares the processes' own."""
        self.written.note_from_script(self.attributes.changes(), self.attributes.modules)

    def begin(self, trained: Container[int]) -> None:
        """After `look`. `trained` has the ids of the parameters that no lane may write."""
        self.end()  # of a call that an error cut short
        self._tracked.own.review(self._name)
        self._untrained = self.tensors.untrained(trained) if self.comm.size > 1 else []
        self._first_bytes = self._heads.read([each.tensor for each in self._untrained])
        self.heads = zlib.crc32(b"".join(self._first_bytes))
        self.tensors.begin(trained)
        self.meters.begin()
        self._trained, self._is_open, self._flat_is_dirty = trained, True, False
        self._report: StateReport | None = None
        self._sent: list[torch.Tensor] = []
        # What the first lane here has left: that which can be sent, and that which can't.
        self._data: list[Edit] = []
        self._local: list[Edit] = []
        self._flat_after: torch.Tensor | None = None
        self._has_edits = False

    def heads_by_place(self) -> set[tuple[int, Path, bytes]]:
        """What the checksum `heads` was made of."""
        pairs = zip(self._untrained, self._first_bytes, strict=True)
        return {(each.position, each.path, head) for each, head in pairs}

    def start_lane(self, index: int = 0) -> None:
        if self._flat_is_dirty:
            self.tensors.flat.write(self.tensors.flat_before)
        self._flat_is_dirty = True
        if index:
            self._tracked.own.put_in(index, self.attributes, self.tensors)

    @contextmanager
    def set_aside(self) -> Iterator[None]:
        """Other lanes run in this block."""
        tensors = self.tensors
        changes, writes = self.attributes.changes(), self._checked(tensors.writes())
        flat, versions = tensors.flat.read(), tensors.versions()
        self._undo(changes, writes)
        gradients = [(each, each.grad) for each in tensors.parameters if each.grad is not None]
        for parameter, _ in gradients:
            parameter.grad = None
        with self.meters.set_aside():
            yield
        for parameter, gradient in gradients:
            parameter.grad = gradient
        for change in changes:
            fill(change.container, change.after)
        tensors.redo(writes)
        tensors.flat.write(flat)
        # The others' edits in place must not invalidate what this lane's graph has saved.
        tensors.set_versions(versions)

    def end_lane(self, index: int, is_first_here: bool) -> None:
        self.meters.end_lane(index)
        changes = self.attributes.changes()
        if not changes and self.tensors.are_untouched():
            if index == 0:
                self._make_report([])
            return
        if index == 0 and self._lanes > 1:
            self.tensors.move_home()
            changes = self._put_buffers_back(changes)
        writes = self._checked(self.tensors.writes(copy=False))
        self._refuse_trained(changes, writes)
        lasting = [each for each in changes if not self._is_replaced(each)]
        if is_first_here and (index == 0 or changes):
            self._describe(lasting, writes, index == 0)
        if index:
            self._tracked.own.take_out(index, self.attributes.modules, lasting, writes)
        if self._lanes > 1:
            self._undo(changes, writes)

    def _is_replaced(self, change: Change) -> bool:
        """Whether the lane has since put something else in the place of what it has edited."""
        now = own.at((self.attributes.modules[change.position], change.path))
        if (source := source_of(change.container)) is not None:
            return now is not source
        is_there = now is change.container or getattr(now, "__dict__", None) is change.container
        return isinstance(change.container, dict | list | deque | set) and not is_there

    def _undo(self, changes: list[Change], writes: Writes) -> None:
        for change in changes:
            fill(change.container, change.before)
        self.tensors.undo(writes)

    def _checked(self, writes: Writes) -> Writes:
        for each in writes.lost:
            if each.is_left_alone and id(each.source) not in self._trained:
                raise SamestepError(
                    f"fn wrote {self.name(each.position, each.path)}, a large tensor that is in no "
                    "tracked module, so the lanes would see each other's writes. Keep it in a "
                    "module that you track. If it is scratch space, pass it to run.ignore."
                )
            if self._lanes > 1 and id(each.source) not in self._trained:
                raise SamestepError(
                    f"fn wrote {self.name(each.position, each.path)}, which had long been constant "
                    "and had no copy, so the other lanes can't have its old values. Write it "
                    "between steps, or assign a new tensor and don't write in place."
                )
        for each in writes.values:
            if each.is_seldom_copied and id(each.source) not in self._trained:
                raise SamestepError(
                    f"fn has begun to write {self.name(each.position, each.path)} through .data. "
                    "It had long been constant and had no copy, so the lanes may have seen each "
                    "other's writes. Write it between steps, or assign a new tensor."
                )
        return writes

    def _refuse_trained(self, changes: list[Change], writes: Writes) -> None:
        places = [
            (each.position, each.path)
            for each in (*writes.values, *writes.moved)
            if id(each.source) in self._trained
            and (each in writes.values or not same_bits(writes.moved[each], each.home))
        ]
        for position, path, _, before, after in changes:
            if path == (compat.PARAMETERS,):
                gone = [key for key, old in before.items() if after.get(key) is not old]
                places += [(position, (key,)) for key in gone if id(before[key]) in self._trained]
        if places:
            raise written_parameter(self.name(*places[0]))

    def _put_buffers_back(self, changes: list[Change]) -> list[Change]:
        """After `self.mean = new`, the old tensor takes the new values. That needs no new look."""
        found = []
        for change in changes:
            if change.path == (compat.BUFFERS,):
                for key, old in change.before.items():
                    each, new = self.tensors.by_id.get(id(old)), as_tensor(change.after.get(key))
                    if each and new is not None and new is not old and _is_like(new, old):
                        found.append((change.container, key, each, new.detach().clone()))
        if not found:
            return changes
        uses = Counter(compat.storage_id(each.home) for each in self.tensors.by_id.values())
        held = Counter(id(tensor) for _, _, tensor in self.attributes.tensors())
        held.update(id(e.value) for change in changes for e in edits.edits_of(change))
        for container, key, each, values in found:
            if uses[compat.storage_id(each.home)] == held[id(each.source)] == 1:
                container[key] = each.source
                self.tensors.write(each, values)
        return self.attributes.changes()

    def _describe(self, changes: list[Change], writes: Writes, is_lane_0: bool) -> None:
        data = []
        for each in {**writes.values, **writes.moved} if is_lane_0 else ():
            if id(each.source) not in self._trained:
                data.append(Edit(each.position, each.path, VALUES, each.tensor.data))
                if each in writes.moved or each.path[0] not in (compat.BUFFERS, compat.PARAMETERS):
                    self.written.note(self.attributes.modules[each.position], data[-1])
        for edit in (edit for change in changes for edit in edits.edits_of(change)):
            try:
                data.append(edits.as_data(edit))
            except NotData:
                self._local.append(edit)
        self._is_training = bool(current.running and current.running.training)
        if is_lane_0:
            self._make_report(data)

    def _make_report(self, data: list[Edit]) -> None:
        flat = self._flat_after = self.tensors.flat.read() if self._lanes > 1 else None
        changed = flat is not None
        if flat is not None and flat.is_cpu and self.tensors.flat_before is not None:
            changed = not torch.equal(flat, self.tensors.flat_before)
        if data or changed or self._local:
            encoder, set_up = codec.Encoder(), sorted({edit.position for edit in self._local})
            encoded = encoder.encode([tuple(each) for each in data if self._lanes > 1], "")
            self._report = StateReport(encoded, list(encoder.tensors), set_up, changed)
            self._sent = [each.clone() for each in encoder.tensors.values()]
            self._data = data

    def report(self) -> tuple[StateReport | None, list[torch.Tensor]]:
        if self.tensors.sums:
            self._checked(self.tensors.written_unseen())
        # From a GPU the flat bytes are broadcast, which costs less than an all-gather.
        flat = self._flat_after if self._report and self._report.flat_changed else None
        return self._report, [*self._sent, *([flat] if flat is not None and flat.is_cpu else [])]

    def keep(self, fields: Any, tensors: Sequence[torch.Tensor], alike: bool) -> None:
        """Every process calls this with process 0's report, and gets what lane 0 has left.

        They aren't `alike` if their flat buffers differ in form. Then only process 0 gets those.
        """
        report = StateReport(*fields) if fields else None
        self._calls += report is not None
        if self._lanes > 1:
            self._keep_flat(bool(report and report.flat_changed), tensors, alike)
        modules, decoded = self.attributes.modules, []
        if report:
            by_key = dict(zip(report.tensor_keys, tensors))  # noqa: B905
            decoded = codec.decode(report.edits, by_key.__getitem__, self.comm.device)
            decoded = [*map(Edit._make, decoded)]
        if self._lanes > 1:
            self._tracked.own.rebase(self._membership.held, modules, decoded, self.apply)
        if report is None:
            return
        for edit in self._local if self._lanes > 1 else ():
            if edit.position in report.set_up:
                edits.apply(modules[edit.position], edit)
        data = self._data if self.comm.rank == 0 else decoded
        self.written.note_call(modules, data, report.set_up, self._calls)
        if self.comm.rank == 0:
            self.written.note_unsaved(modules, data, self._local, self._is_training)
        self._has_edits = bool(decoded or report.set_up or self._lanes == 1)

    def _keep_flat(self, changed: bool, tensors: Sequence[torch.Tensor], alike: bool) -> None:
        values = self.tensors.flat_before
        if changed and self.comm.rank == 0:
            values = self._flat_after
        if changed and alike and values is not None:
            if values.is_cpu:
                values = tensors[-1]
            else:
                values = torch.empty_like(values) if self.comm.rank else values
                self.comm.broadcast([values])
        self.tensors.flat.write(values)

    def apply(self, edit: Edit) -> None:
        module = self.attributes.modules[edit.position]
        if edit.kind == VALUES:
            try:
                each = self.tensors.by_id.get(id(follow(module, edit.path)))
            except LookupError:
                return
            if each:
                self.tensors.write(each, edit.value)
                return
        edits.apply(module, edit)

    def end(self, undo: Scalar = False) -> None:
        """A GPU decides `undo` itself, unless an attribute or a tensor's form has changed."""
        if not self._is_open:
            return
        self._is_open, tensors = False, self.tensors
        self.meters.end()
        if isinstance(undo, torch.Tensor):
            undo = bool(undo) if self._tracked.own.is_pending else self._undo_on_device(undo)
        if undo:
            self._undo(self.attributes.changes(), tensors.writes(copy=False))
            tensors.flat.write(tensors.flat_before)
            tensors.set_versions(tensors.first_versions)  # or it would pass for the script's edit
        elif self._has_edits:
            tensors.writes(copy=False)  # to know which were written
        tensors.end(self._trained)
        self._tracked.own.commit(bool(undo))
        self.attributes.suspects.clear()
        self._sent, self._local, self._data, self._flat_after = [], [], [], None
        if self._has_edits:
            self.look(self.attributes.modules)  # so that they don't pass for the script's own

    def _undo_on_device(self, undo: torch.Tensor) -> bool:
        """It returns whether the host must do it."""
        tensors = self.tensors
        writes = tensors.writes(copy=False) if self._has_edits else Writes({}, {}, [])
        is_on_host = any(each.home.device != undo.device for each in writes.values)
        if self._has_edits and (writes.moved or is_on_host or self.attributes.changes()):
            return bool(undo)
        if (now := tensors.flat.read()) is not None and tensors.flat_before is not None:
            tensors.flat.write(torch.where(undo, tensors.flat_before, now))
        for each in writes.values:
            assert each.before is not None
            tensors.write(each, torch.where(undo, each.before, each.home))
        return False


def _brings_objects(change: Change) -> bool:
    """Whether there may be new code or objects to reach."""
    return not all(_is_data(edit.value) for edit in edits.edits_of(change))


def _is_data(value: Any) -> bool:
    if isinstance(value, dict | list | tuple):
        return all(map(_is_data, value.values() if isinstance(value, dict) else value))
    return type(value) in PLAIN or isinstance(value, torch.Tensor | np.ndarray | np.generic)


def _is_like(new: torch.Tensor, old: torch.Tensor) -> bool:
    return (new.shape, new.dtype, new.device) == (old.shape, old.dtype, old.device)


def written_parameter(name: str) -> SamestepError:
    return SamestepError(
        f"fn changed the parameter {name} in place, so each lane would see other weights. Edit "
        "parameters between steps: outside fn, or below the run.parts loop whose body stands for "
        "it. Apply a mask as `self.weight * self.mask`. If the parameter isn't trained, call "
        "requires_grad_(False) on it, or make it a buffer."
    )
