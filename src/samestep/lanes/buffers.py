"""Each lane starts from the step's buffers, and lane 0's are kept."""

import zlib
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import nn

from samestep import _torch
from samestep.comm.communicator import Communicator
from samestep.scalars import Scalar

# On a CPU, copying a buffer up to this size is cheaper than finding out whether it changed.
_SMALL_BYTES = 1 << 14


class _Slot(NamedTuple):
    owner: dict[str, Any]
    name: str
    tensor: torch.Tensor | None

    def now(self) -> Any:
        # A TorchScript module's table has no `get`.
        return self.owner[self.name] if self.name in self.owner else None  # noqa: SIM401


class Changes(NamedTuple):
    """What a lane has done besides writing into the flat buffers. Slots go by their position."""

    removed: list[int]
    # These have a tensor each, and say whether that is on the CPU.
    replaced: list[tuple[int, bool]]


def _form(tensor: torch.Tensor) -> tuple[Any, ...]:
    return tensor.data_ptr(), tensor.shape, tensor.dtype, tensor.is_contiguous()


class _Flat:
    """The memory of the usual buffers, which one kernel copies to or from one tensor of bytes.

    It is written through `.data`, so that a waiting lane's graph doesn't take that for an edit.
    """

    def __init__(self, tensors: list[torch.Tensor | None], device: torch.device) -> None:
        with torch.inference_mode(False):
            self.homes = {
                i: t.data for i, t in enumerate(tensors) if _is_usual(t, device) and t is not None
            }
            flats = [each.as_strided((each.numel(),), (1,)) for each in self.homes.values()]
            self._bytes = [each.view(torch.uint8) for each in flats]
        self._sizes = list(map(len, self._bytes))

    def read(self) -> torch.Tensor:
        return torch.cat(self._bytes)

    def write(self, values: torch.Tensor) -> None:
        torch.split_with_sizes_copy(values, self._sizes, out=self._bytes)


def _is_usual(tensor: torch.Tensor | None, device: torch.device) -> bool:
    if type(tensor) is not torch.Tensor or tensor.device != device or tensor.is_inference():
        return False
    is_plain = tensor.is_contiguous() and not (tensor.is_quantized or tensor.is_conj())
    return is_plain and tensor.nbytes > 0 and (tensor.nbytes <= _SMALL_BYTES or not tensor.is_cpu)


class Buffers:
    """The values of the modules' buffers at one moment. An `earlier` one saves some work."""

    def __init__(
        self, modules: Sequence[nn.Module], device: torch.device, earlier: "Buffers | None" = None
    ) -> None:
        self.device, self._modules = device, modules
        self._slots = [
            _Slot(owner, name, tensor)
            for owner in map(_torch.buffers_of, modules)
            for name, tensor in owner.items()
            if tensor is None or tensor.layout is torch.strided
        ]
        tensors = [slot.tensor for slot in self._slots]
        self._forms: list[Any] = [each is not None and _form(each) for each in tensors]
        self._flat: _Flat
        self.layout: int
        if earlier is not None and earlier._forms == self._forms:
            self._flat, self.layout = earlier._flat, earlier.layout
        else:
            self._flat = _Flat(tensors, device)
            listing = [form and form[1:] for form in self._forms], list(self._flat.homes)
            self.layout = zlib.crc32(repr(listing).encode())
        homes = self._flat.homes
        self._flat_values = self._flat.read() if homes else None
        self._loose_values = {
            index: tensor.detach().clone()
            for index, tensor in enumerate(tensors)
            if index not in homes and tensor is not None
        }
        self._only_flat_changed = True

    def __bool__(self) -> bool:
        return bool(self._slots)

    def tensors(self) -> list[torch.Tensor]:
        return [slot.tensor for slot in self._slots if slot.tensor is not None]

    def restore(self) -> None:
        self._reset(self._flat_values)

    def _reset(self, flat_values: torch.Tensor | None) -> None:
        for index, (owner, name, tensor) in enumerate(self._slots):
            owner[name] = tensor
            if tensor is None:
                continue
            if (values := self._loose_values.get(index)) is None:
                if _form(tensor) != self._forms[index]:
                    tensor.data = self._flat.homes[index]
            elif _may_differ(tensor, values):
                _overwrite(tensor, values)
        if flat_values is not None:
            self._flat.write(flat_values)

    def restore_if(self, condition: Scalar) -> None:
        """For use after `share`. A GPU decides this itself, unless a buffer changed its form."""
        if isinstance(condition, torch.Tensor) and self._only_flat_changed:
            if self._flat_values is not None:
                self._flat.write(torch.where(condition, self._flat_values, self._flat.read()))
        elif condition:
            self.restore()

    def changes(self) -> tuple[Changes, list[torch.Tensor]]:
        """What has happened to the buffers since, for `share`."""
        changes, tensors = Changes([], []), []
        for index, slot in enumerate(self._slots):
            now, home = slot.now(), self._flat.homes.get(index)
            if now is None:
                changes.removed.extend([] if slot.tensor is None else [index])
            elif home is not None and (now.shape, now.dtype) == (home.shape, home.dtype):
                if _form(now) != self._forms[index]:
                    home.copy_(now.detach())
            elif index not in self._loose_values or _may_differ(now, self._loose_values[index]):
                changes.replaced.append((index, now.is_cpu))
                tensors.append(now.detach().clone())
        if self._flat.homes:
            self._changed_values = self._flat.read()
            # From a GPU they are broadcast, which costs less than an all-gather.
            tensors += [self._changed_values] * self._changed_values.is_cpu
        return changes, tensors

    def share(
        self, changes: Changes, tensors: Sequence[torch.Tensor], comm: Communicator, alike: bool
    ) -> None:
        """Every process calls this with process 0's `changes`, and gets its buffers.

        They aren't `alike` if the processes had different buffers to begin with.
        """
        if alike or comm.rank == 0:
            flat_values = None
            if self._flat_values is not None and self._flat_values.is_cpu:
                flat_values = tensors[-1]
            elif self._flat_values is not None:
                empty = torch.empty_like(self._flat_values)
                flat_values = empty if comm.rank else self._changed_values
                comm.broadcast([flat_values] * alike)
            self._apply(changes, flat_values, tensors)
        self._only_flat_changed = alike and not any(changes)
        if not alike:
            self._share_by_name(comm)

    def _apply(
        self, changes: Changes, flat_values: torch.Tensor | None, tensors: Sequence[torch.Tensor]
    ) -> None:
        self._reset(flat_values)
        for index in changes.removed:
            self._slots[index].owner[self._slots[index].name] = None
        for (index, on_cpu), values in zip(changes.replaced, tensors, strict=False):
            owner, name, tensor = self._slots[index]
            if tensor is None:
                owner[name] = values.to("cpu" if on_cpu else self.device, copy=True)
            else:
                _overwrite(tensor, values)

    def _share_by_name(self, comm: Communicator) -> None:
        """A buffer that is registered in `forward` may differ, or be missing on a process."""
        mine = {
            f"{position}.{name}": tensor
            for position, module in enumerate(self._modules)
            for name, tensor in _torch.buffers_of(module).items()
            if tensor is not None and tensor.layout is torch.strided
        }
        sent = {} if comm.rank else mine
        first = comm.all_gather("the buffers", list(sent), list(sent.values()))[0]
        for key, values in zip(first.payload, first.tensors, strict=True):
            if comm.rank and key in mine:
                _overwrite(mine[key], values)


def _may_differ(tensor: torch.Tensor, values: torch.Tensor) -> bool:
    # Version counters can't tell: batch norm and edits through .data leave them alone.
    if not (tensor.is_cpu and values.is_cpu) or tensor.dtype != values.dtype:
        return True
    return not torch.equal(tensor, values)


def _overwrite(tensor: torch.Tensor, values: torch.Tensor) -> None:
    if tensor.shape == values.shape and tensor.dtype == values.dtype and 0 not in tensor.stride():
        tensor.data.copy_(values)
    else:
        tensor.data = values.to(tensor.device, copy=True)
