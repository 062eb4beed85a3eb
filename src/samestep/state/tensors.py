"""Finds which of the modules' tensors a lane has written, and keeps their first values.

Version counters miss batch norm's kernels and all that goes through `.data`. So each tensor is
made copy-on-write, which costs nothing until it is written and then moves it to a new address.
Small buffers are mostly written, and one kernel copies them all.
"""

import zlib
from collections import deque
from collections.abc import Container, Iterable
from contextlib import suppress
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import nn

from samestep.base import compat
from samestep.comm.devices import spare_bytes
from samestep.state.attributes import Path
from samestep.state.signs import SMALL_BYTES, sum_of

# Some kernels take a writable address to read from, and some memory can't be copy-on-write. Such a
# tensor costs a copy in each call. After so many in vain, it gets one only in calls 16, 32, 64...
_PATIENCE, _SHORT_PATIENCE = 16, 2
# Outside the tracked modules, a larger tensor gets no copy. No version counter shows a write
# through NumPy or `.data`, so up to the second size it is summed in calls 1, 2, 4, 8...
_LARGEST_LOOSE_BYTES, _LARGEST_SUMMED_BYTES = 1 << 20, 1 << 30
_WORDS = {1: torch.uint8, 2: torch.int16, 4: torch.int32, 8: torch.int64}
# Stands in for an inference tensor, which has no version counter.
_NEVER_WRITTEN = torch.empty(0, device="cpu")


def as_tensor(value: Any) -> torch.Tensor | None:
    """A dense tensor on the memory of `value`, if it has such memory."""
    if isinstance(value, np.ndarray):
        with suppress(TypeError, ValueError):
            return torch.from_numpy(value) if value.flags.writeable else None
    return value if isinstance(value, torch.Tensor) and compat.is_plain(value) else None


def same_bits(first: torch.Tensor, second: torch.Tensor) -> bool:
    if (first.shape, first.dtype, first.device) != (second.shape, second.dtype, second.device):
        return False
    pair = [torch.view_as_real(t.resolve_conj()) if t.is_complex() else t for t in (first, second)]
    return torch.equal(*(each.view(_WORDS[each.itemsize]) for each in pair))


def overwrite(tensor: torch.Tensor, values: torch.Tensor) -> None:
    """Through `.data`, so that a waiting lane's graph doesn't take it for an edit."""
    if (tensor.shape, tensor.dtype) == (values.shape, values.dtype):
        # Of elements that overlap, as after expand, only one can be written.
        once = tuple(slice(None if stride else 1) for stride in tensor.stride())
        tensor.data[once].copy_(values[once])
    else:
        tensor.data = values.to(tensor.device, copy=True)


def _form(tensor: torch.Tensor) -> tuple[Any, ...]:
    address = compat.data_address(tensor), tensor.storage_offset()
    return tensor.shape, tensor.dtype, tensor.stride(), address


class Watched:
    """`home` is the tensor's memory at the start of the call, and `before` has its values then."""

    def __init__(self, source: Any, tensor: torch.Tensor) -> None:
        self.source, self.tensor = source, tensor
        self.position, self.path = 0, Path()
        self.is_parameter = isinstance(tensor, nn.Parameter)
        self.is_flat = self.is_lazy = self.was_written = self.is_seldom_copied = False
        self.home, self.version = tensor.data, -1
        self.before: torch.Tensor | None = None
        self.copies_in_vain = 0
        self.is_left_alone = False
        self.fits = True  # whether its device has room for a copy
        # A device's allocator can copy only memory of its own.
        self._can_be_lazy = tensor.is_cpu or tensor.untyped_storage().resizable()
        # torch can't `resize_` a tensor that is copy-on-write, so the first call watches for it.
        self.may_be_resized, self._calls = False, 0
        # A parameter that was copy-on-write in the last call, and that nothing touched.
        self.is_usual = False
        self._pinned: torch.Tensor | None = None

    def begin(self, is_trained: bool, is_audit: bool) -> None:
        self.home = home = self.tensor.data
        self._calls += 1
        patience = _PATIENCE if self._can_be_lazy and not is_trained else _SHORT_PATIENCE
        self.is_seldom_copied = self.copies_in_vain >= patience and not self._is_cheap()
        if self.is_left_alone or (self.is_seldom_copied and not is_audit):
            return
        if not self.fits or (is_trained and not (self._can_be_lazy or home.is_cpu)):
            return
        is_safe = self.is_parameter or not (
            self._is_cheap() or self.may_be_resized or self._calls == 1
        )
        if self._can_be_lazy and is_safe:
            self.before = compat.lazy_clone(home)
            self._can_be_lazy = self.before is not None
            # torch may copy at once, and then no later write changes an address.
            self.is_lazy = self._shares_memory()
            self.is_usual = self.is_lazy and self.is_parameter and not self.copies_in_vain
        if self.before is None:
            self.before = home.clone()

    def needs_a_sum(self) -> bool:
        is_due = self._calls.bit_count() == 1 and self.home.nbytes <= _LARGEST_SUMMED_BYTES
        return self.is_left_alone and is_due and self.home.is_cpu and 0 not in self.home.stride()

    def _is_cheap(self) -> bool:
        return self.home.is_cpu and self.home.nbytes <= SMALL_BYTES

    def _shares_memory(self) -> bool:
        address = compat.data_address
        return self.before is not None and address(self.home) == address(self.before)

    def has_moved(self) -> bool:
        return _form(self.tensor) != _form(self.home)

    def differs(self) -> bool:
        """Whether `home` has other values than `before`."""
        if self.before is None:
            return False
        if self.is_lazy:
            if self._shares_memory():
                return False
            self.is_lazy = False
            if self._pinned is None and not self.home.untyped_storage().resizable():
                self._pinned = self.before  # an array from `.numpy()` may still point there
        # To compare on a GPU the host would have to wait.
        return (self.was_written and not self.home.is_cpu) or not same_bits(self.home, self.before)


class _Flat:
    """The memory of the small buffers, which one kernel copies to or from one tensor of bytes."""

    def __init__(self, members: list[Watched]) -> None:
        self.members, self._forms = members, [_form(each.tensor) for each in members]
        with torch.inference_mode(False):
            for each in members:
                each.home = each.tensor.data
            flats = [each.home.as_strided((each.home.numel(),), (1,)) for each in members]
            self._bytes = [each.view(torch.uint8) for each in flats]
        self._sizes = list(map(len, self._bytes))
        listing = [(m.position, m.path, f[:2]) for m, f in zip(members, self._forms, strict=True)]
        self.layout = zlib.crc32(repr(listing).encode())

    def is_valid(self) -> bool:
        return [_form(each.tensor) for each in self.members] == self._forms

    def read(self) -> torch.Tensor | None:
        return torch.cat(self._bytes) if self._bytes else None

    def write(self, values: torch.Tensor | None) -> None:
        if values is not None:
            torch.split_with_sizes_copy(values, self._sizes, out=self._bytes)


class Writes(NamedTuple):
    """What was done to the tensors, besides the values of the flat ones."""

    # New values in the same memory; and the new data of those that `.data =` or `resize_` moved.
    values: dict[Watched, torch.Tensor]
    moved: dict[Watched, torch.Tensor]
    # These were written while they had no copy.
    lost: list[Watched]


class Tensors:
    def __init__(self, device: torch.device) -> None:
        self._device = device
        self.by_id: dict[int, Watched] = {}
        self.flat = _Flat([])
        self.flat_before: torch.Tensor | None = None
        self._all: list[Watched] = []
        self._loose: list[Watched] = []
        self._calls = 0
        self.sums: dict[Watched, int] = {}
        self.watch([])

    def watch(self, found: Iterable[tuple[int, Path, Any]], untracked: int | None = None) -> None:
        """`untracked` is the position of what is in no tracked module."""
        known, self.by_id = self.by_id, {}
        for position, path, source in found:
            if id(source) not in self.by_id and (tensor := as_tensor(source)) is not None:
                self.by_id[id(source)] = each = known.get(id(source)) or Watched(source, tensor)
                each.position, each.path = position, path
                each.is_left_alone = position == untracked and tensor.nbytes > _LARGEST_LOOSE_BYTES
                each.is_usual = False
        if self._all != (now := list(self.by_id.values())) or not now:
            self._all, self._tensors = now, [each.tensor for each in now]
            self._versioned = [_NEVER_WRITTEN if t.is_inference() else t for t in self._tensors]
            self.parameters = [each.tensor for each in now if each.is_parameter]
            tables = (compat.BUFFERS,), (compat.PARAMETERS,)
            own = (e for e in now if e.path[:-1] in tables and e.tensor.is_cpu)
            self._registered = [(id(each.source), each) for each in own]
            self._sort()
            new = (each for key, each in self.by_id.items() if key not in known)
            self._measure_room([each for each in new if not each.is_left_alone])

    def _sort(self) -> None:
        for each in self._all:
            tensor = each.tensor
            each.is_flat = (
                each.path[-2:-1] == (compat.BUFFERS,)
                and 0 < tensor.nbytes <= SMALL_BYTES
                and tensor.device == self._device
                and tensor.is_contiguous()
                and not (tensor.is_inference() or tensor.is_conj() or tensor.requires_grad)
            )
        members = [each for each in self._all if each.is_flat]
        if members != self.flat.members or not self.flat.is_valid():
            self.flat = _Flat(members)
        self._loose = [each for each in self._all if not each.is_flat]

    def _measure_room(self, new: list[Watched]) -> None:
        """If a GPU's kernels all take writable addresses, each watched tensor is there twice."""
        if sum(each.tensor.nbytes for each in new) > 1 << 28:
            room = spare_bytes(self._device)
            for each in new:
                room -= each.tensor.nbytes
                each.fits = room >= 0

    def versions(self) -> list[int]:
        return list(map(compat.version, self._versioned))

    def set_versions(self, versions: list[int]) -> None:
        for tensor, now, wanted in zip(self._versioned, self.versions(), versions, strict=True):
            if now != wanted:
                compat.set_version(tensor, wanted)
        self._versions = versions

    def edited(self) -> list[Watched]:
        """By the loop's own code, since `note_versions`."""
        pairs = zip(self._all, self.versions(), strict=True)
        return [each for each, now in pairs if each.version not in (now, -1)]

    def untrained(self, trained: Container[int]) -> list[Watched]:
        """The buffers and frozen parameters on the CPU."""
        return [each for key, each in self._registered if key not in trained]

    def note_versions(self) -> None:
        for each, version in zip(self._all, self.versions(), strict=True):
            each.version = version

    def begin(self, trained: Container[int]) -> None:
        self._calls += 1
        is_audit = self._calls >= _PATIENCE and self._calls.bit_count() == 1
        if not self.flat.is_valid():
            self._sort()
        self.flat_before = self.flat.read()
        others = []
        for each in self._loose:
            if each.is_usual:  # most are, in every step
                each.home = each.tensor.data
                each.before = compat.lazy_clone(each.home)
                each.is_lazy = each.is_usual = each.before is not None
            if not each.is_usual:
                each.begin(id(each.source) in trained, is_audit)
                others.append(each)
        self.sums = {each: sum_of(each.home) for each in others if each.needs_a_sum()}
        # These are looked at after every lane; and these have shown a write in this call.
        self._suspects = {e for e in others if e.before is not None and not e.is_lazy}
        self._written: set[Watched] = set()
        self._addresses, self._versions = self._address_list(), self.versions()
        self.first_versions = self._versions

    def _address_list(self) -> list[int]:
        return list(map(compat.data_address, self._tensors))

    def are_untouched(self) -> bool:
        """So far in this call, apart from the values of the flat ones."""
        return not self._suspects and (self._address_list(), self.versions()) == (
            self._addresses,
            self._versions,
        )

    def _flagged(self, peeks: bool = False) -> tuple[list[Watched], list[Watched]]:
        """All that may have been written, in order; and those whose version counter says so."""
        addresses, versions, bumped = self._address_list(), self.versions(), []
        if addresses != self._addresses:
            pairs = zip(self._all, addresses, self._addresses, strict=True)
            self._suspects.update(each for each, now, before in pairs if now != before)
        if versions != self._versions:
            pairs = zip(self._all, versions, self._versions, strict=True)
            bumped = [each for each, now, before in pairs if now != before]
            self._suspects.update(bumped)
        if not peeks:
            self._addresses, self._versions = addresses, versions
        return list(filter(self._suspects.__contains__, self._all)), bumped

    def writes(self, copy: bool = True, peeks: bool = False) -> Writes:
        """Unless it only `peeks`, the next call doesn't find the same `lost` ones again."""
        flagged, bumped = self._flagged(peeks)
        writes = Writes(
            {}, {}, [each for each in bumped if each.before is None and not each.is_flat]
        )
        for each in flagged:
            if each.has_moved():
                writes.moved[each] = each.tensor.data.clone() if copy else each.tensor.data
                each.may_be_resized |= each.tensor.shape != each.home.shape
            if each.differs():
                writes.values[each] = each.home.clone() if copy else each.home
        self._written.update(bumped, writes.moved, writes.values)
        return writes

    def written_unseen(self) -> Writes:
        """After all lanes, if there are `sums`."""
        return Writes({}, {}, [e for e, old in self.sums.items() if sum_of(e.home) != old])

    def move_home(self) -> None:
        """After `x.data = y`, gives `x` those values in its old memory, where views see them."""
        pairs = [
            (each, each.tensor.data.clone())
            for each in self._flagged()[0]
            if each.has_moved() and _form(each.tensor)[:2] == _form(each.home)[:2]
        ]
        for each, values in pairs:
            each.tensor.data = each.home
            self.write(each, values)

    def write(self, each: Watched, values: torch.Tensor) -> None:
        """So that `undo` can take it back."""
        if each.before is None and not each.is_flat:
            each.before = each.home.clone()
        self._suspects.add(each)
        overwrite(each.tensor, values)

    def undo(self, writes: Writes) -> None:
        for each in writes.moved:
            each.tensor.data = each.home
        for each in writes.values:
            assert each.before is not None
            overwrite(each.home, each.before)

    def redo(self, writes: Writes) -> None:
        for each, values in writes.values.items():
            overwrite(each.home, values)
        for each, data in writes.moved.items():
            each.tensor.data = data

    def end(self, trained: Container[int]) -> None:
        for each in self._suspects:
            if each in self._written:
                each.was_written, each.copies_in_vain = id(each.source) not in trained, 0
            else:
                each.copies_in_vain += not each.is_lazy
            each.is_usual = False
        lazy = [each.home for each in self._loose if each.is_lazy]
        for each in self._loose:
            each.is_lazy, each.before = False, None
        deque(map(torch.Tensor.data_ptr, lazy), 0)  # takes the memory back, without a copy
        self.flat_before = None
        self.note_versions()
