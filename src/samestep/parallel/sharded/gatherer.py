"""Brings a unit's weights here while it runs, and the next unit's meanwhile.

Lanes may take different ways through a model, so no order is assumed. A process says what it wants
in one of the call's rounds, and all serve every process's wants. Backward gathers on demand too:
where autograd would save a weight, it saves the way to get it.
"""

import threading
import weakref
from collections import Counter
from collections.abc import Callable, Iterable, Sequence
from contextlib import AbstractContextManager, ExitStack
from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import nn
from torch.autograd.graph import saved_tensors_hooks
from torch.nn.modules.module import register_module_forward_hook, register_module_forward_pre_hook

from samestep.base import compat
from samestep.base.errors import SamestepError
from samestep.base.nests import map_leaves
from samestep.comm.communicator import Communicator, NotJoinedError
from samestep.comm.devices import spare_bytes
from samestep.lanes.lane import current
from samestep.lanes.rounds import Rounds
from samestep.parallel.sharded import moves, narrow
from samestep.parallel.sharded.shards import Absent, Shard, ended, shard_of

_FORWARD, _BACKWARD, _NO_GRAD = range(3)
# After so many steps a GPU's allocator holds all that a step needs, and the rest is free.
_MEASURED_AFTER = 2


class Key(NamedTuple):
    """A unit, and the 16-bit dtype in which its matrices come, if any."""

    unit: int
    narrow: str


@dataclass(eq=False)
class Unit:
    number: int
    # The number of its model's first unit.
    model: int
    shards: list[Shard]
    # Those that autocast would only ever cast to 16 bits.
    matrices: set[Shard]
    # torch's attention has a fused kernel for evaluations, which takes only plain weights.
    attends: bool


class _Stay(NamedTuple):
    """A unit that is running. `module` is the outermost of its modules that was called."""

    module: nn.Module | None
    key: Key
    undo: ExitStack


class _Thread(threading.local):
    def __init__(self) -> None:
        self.stays: list[_Stay] = []
        self.casts = narrow.Casts()


class Gatherer:
    def __init__(self, comm: Communicator) -> None:
        self.comm, self._thread, self.has_ended = comm, _Thread(), False
        # Weak, so that a model that the script drops is freed.
        self._units = weakref.WeakValueDictionary[int, Unit]()
        self._unit_of = weakref.WeakKeyDictionary[nn.Module, Unit]()
        self._count, self.is_in_use, self._hooks = 0, False, ExitStack()
        self.refuse_writes: Callable[[], object] = list
        self._rounds: Rounds | None = None
        # While a step runs: what gives up the gradients that are ready, and what sums everyone's.
        self.offers: Callable[[], list[Any]] = list
        self.add_up: Callable[[Sequence[Any]], None] = lambda _: None
        # While a model is initialised, what is told of each use.
        self.on_use: Callable[[Shard], None] | None = None
        self._held: dict[Key, list[torch.Tensor]] = {}
        self._running: Counter[Key] = Counter()
        self._places: dict[int, tuple[Key, int]] = {}  # by storage
        self._in_flight: list[Any] = []
        # Whether units stay here from one lane to the next, and the steps since a model came.
        self._keeps, self._steps = False, 0
        # The unit that was needed last; and for each, the one that came after it last time.
        self._last: tuple[Key, int] | None = None
        self._following: dict[tuple[Key, int] | None, tuple[Key, int]] = {}

    def add(self, divided: list[list[nn.Module]], matrices: set[Shard]) -> None:
        """One model, given as each unit's modules."""
        if not self.is_in_use:
            # torch's attention layers take another kernel if they have hooks of their own.
            self._hooks.enter_context(register_module_forward_pre_hook(self._before))
            self._hooks.enter_context(register_module_forward_hook(self._after, always_call=True))
        self.is_in_use, first = True, self._count
        self._keeps, self._steps = False, 0
        for modules in divided:
            own = (p for module in modules for p in module.parameters(recurse=False))
            if shards := list(dict.fromkeys(filter(None, map(shard_of, own)))):
                attends = any(isinstance(each, nn.MultiheadAttention) for each in modules)
                unit = Unit(self._count, first, shards, matrices & {*shards}, attends)
                self._units[self._count], self._count = unit, self._count + 1
                self._unit_of.update(dict.fromkeys(modules, unit))
                for shard in shards:
                    shard.unit = shard.unit or unit

    def shards(self) -> list[Shard]:
        """Each once, in the same order on every process."""
        return [*dict.fromkeys(each for unit in self._units.values() for each in unit.shards)]

    def close(self) -> None:
        self.has_ended = True
        self._hooks.close()

    def _before(self, module: nn.Module, _: Any) -> None:
        if torch.compiler.is_compiling():
            return
        # In an evaluation this one drops the padding, if its first layer's weights are plain.
        drops = isinstance(module, nn.TransformerEncoder) and not module.training
        for each in (module, *module.layers[:1]) if drops else (module,):  # type: ignore[index]
            if unit := self._unit_of.get(each):
                self._enter(unit, module)

    def _after(self, module: nn.Module, *_: Any) -> None:
        while not torch.compiler.is_compiling() and (stays := self._thread.stays):
            if stays[-1].module is not module:
                return
            self._leave()

    # A call of the run.

    def begin(self, rounds: Rounds) -> None:
        if not self.is_in_use:
            return
        shards = self.shards()
        if pinned := next((each for each in shards if each.users), None):
            raise SamestepError(
                f"{pinned.name} is gathered, and step and evaluate gather each unit themselves. "
                "Call them outside `with run.gathered(...)`."
            )
        self._rounds, self.refuse_writes = rounds, _watch(shards)

    def begin_step(self, hosted: int) -> None:
        """With several lanes here, each unit is gathered once if the GPU has room to spare."""
        device, self._steps = self.comm.device, self._steps + 1
        if self._steps == _MEASURED_AFTER + 1 and hosted > 1 and device.type != "cpu":
            size = sum(each.like.nbytes for each in self.shards())
            self._keeps = size <= spare_bytes(device)

    def end(self) -> None:
        """After the call's last round."""
        if self.is_in_use:
            self.join()
            self.refuse_writes = list
            self.release()

    def release(self) -> None:
        """After a call, also one that has failed. The weights may change now."""
        self._drop(None)

    def end_lane(self) -> None:
        """Hooks aren't called for a BaseException, so some units may still be running."""
        if not self.is_in_use:
            return
        while self._thread.stays:
            self._thread.stays.pop().undo.close()
        self._last = None
        self._thread.casts = narrow.Casts()
        self._drop(None)

    def ask(self, keys: Sequence[Key] = ()) -> None:
        """One round, if this process wants a unit or has gradients to give."""
        wants = [list(keys), self.offers()]
        if any(wants) and self._rounds and current.running:
            self._rounds.ask(wants)
        elif any(wants):
            self.serve(self.together("run the model", wants))

    def serve(self, wants: Sequence[Any]) -> None:
        """Every process calls this with every process's wants, or None. It doesn't block."""
        takers: dict[Key, list[int]] = {}
        for rank, each in enumerate(wants):
            for key in each[0] if each else ():
                takers.setdefault(Key(*key), []).append(rank)
        for key, ranks in takers.items():
            unit = self._units[key.unit]
            dtypes = [
                getattr(torch, key.narrow)
                if key.narrow and each in unit.matrices
                else each.like.dtype
                for each in unit.shards
            ]
            wholes: list[Any] = [None] * len(dtypes)
            if self.comm.rank in ranks:
                wholes = self._held[key] = list(map(Shard.empty, unit.shards, dtypes))
                self._places |= {compat.storage_id(e): (key, i) for i, e in enumerate(wholes)}
                self.keep_until_joined(wholes)
            moves.submit(self.comm, partial(self._send, unit, wholes, ranks, dtypes))
        self.add_up([each[1] if each else [] for each in wants])

    def _send(self, unit: Unit, wholes: list[Any], takers: list[int], dtypes: list[Any]) -> None:
        moves.gather(self.comm, list(map(Shard.for_a_gather, unit.shards, wholes, dtypes)), takers)

    def keep_until_joined(self, tensors: list[Any]) -> None:
        """A GPU's allocator doesn't know that the jobs' stream still uses them."""
        if self.comm.device.type != "cpu":
            self._in_flight.append(tensors)

    def join(self) -> None:
        moves.join(self.comm)
        self._in_flight.clear()

    def together(self, what: str, payload: Any = None) -> list[Any]:
        """Outside the run's calls, where nothing ensures that the other processes do the same."""
        if self.has_ended:
            raise ended(what)
        if current.running:
            raise SamestepError(f"fn can't {what} this way. Do that in the loop.")
        try:
            return self.comm.together(what, payload)
        except NotJoinedError:
            raise SamestepError(
                f"The model is sharded, and only some processes came to {what}. Move that above "
                "the `if`, as `weights = model.state_dict()`; or put the `if` inside "
                "`with run.gathered(model):`."
            ) from None

    def _need(self, key: Key, phase: int) -> list[torch.Tensor]:
        step = key, phase
        if step != self._last or key not in self._held:
            self._drop(key)
            if key not in self._held:
                self.ask([key])
            self.join()
            if current.running:  # elsewhere all processes must make as many rounds
                self._following[self._last], self._last = step, step
                following, _ = self._following.get(step, step)
                # Another model may be gone on some processes, whose collector has come sooner.
                units = [self._units.get(each.unit) for each in (key, following)]
                is_near = len({each and each.model for each in units}) == 1
                self.ask([following] if is_near and following not in self._held else [])
        return self._held[key]

    def _drop(self, kept: Key | None) -> None:
        if self._keeps and current.running:
            return
        for key in [each for each in self._held if each != kept and not self._running[each]]:
            for each in self._held.pop(key):
                del self._places[compat.storage_id(each)]

    # Forward.

    def _enter(self, unit: Unit, module: nn.Module | None, is_cast: bool = False) -> None:
        """With a `module`, for its forward; and without, for one operation, which may cast."""
        stays = self._thread.stays
        if module is not None and any(each.key.unit == unit.number for each in stays):
            return
        if module is not None and not current.running and all(each.users for each in unit.shards):
            return  # under run.gathered
        if compat.is_in_a_gradient_transform():
            raise SamestepError(
                "torch.func's grad, vjp and jacrev can't run a sharded model. Use "
                "torch.autograd.grad, with create_graph=True if the loss depends on the result."
            )
        is_narrow = is_cast if module is None else module.training or not unit.attends
        dtype = narrow.dtype_now(self.comm.device) if is_narrow and unit.matrices else ""
        key = Key(unit.number, dtype)
        wholes = self._need(key, _FORWARD if torch.is_grad_enabled() else _NO_GRAD)
        stays.append(_Stay(module, key, undo := ExitStack()))
        self._running[key] += 1
        undo.callback(self._running.subtract, [key])
        pairs = zip(unit.shards, wholes, strict=True)
        here = {shard: whole for shard, whole in pairs if whole.dtype == shard.like.dtype}
        for shard, whole in here.items():
            shard.materialize(whole, read_only=True)
            undo.callback(shard.release)
        undo.callback(_watch(here))
        if torch.is_grad_enabled():
            undo.enter_context(without_weights(self._recall))

    def _leave(self) -> None:
        self._thread.stays.pop().undo.close()
        if not self._thread.stays and not current.running:
            self._drop(None)

    @property
    def gathers_on_use(self) -> bool:
        return bool(current.running or self._thread.stays or self.on_use)

    def use(self, func: Any, args: Any, kwargs: Any, shards: list[Shard]) -> Any:
        """An operation on weights whose unit isn't running, or whose values are here in 16 bits."""
        values: dict[Shard, torch.Tensor] = {}
        casts, dtype = self._thread.casts, narrow.dtype_now(self.comm.device)
        matrices = (
            {e for e in shards if e in e.unit.matrices} if dtype and not self.on_use else set()
        )
        with ExitStack() as stack:
            for shard in shards:
                is_cast = shard in matrices and narrow.is_cast_by(func)
                if self.on_use:
                    self.on_use(shard)
                elif not shard.users and not (is_cast and self._narrow(shard, dtype) is not None):
                    self._enter(shard.unit, None, is_cast)
                    stack.callback(self._leave)
                if is_cast and (whole := self._narrow(shard, dtype)) is not None:
                    values[shard] = casts.of(shard, whole)

            def value_of(tensor: torch.Tensor) -> torch.Tensor:
                shard = shard_of(tensor)
                assert shard
                if shard not in values:
                    return shard.parameter.detach()  # the others are ordinary now
                return values[shard] if tensor is shard.parameter else values[shard].detach()

            args, kwargs = map_leaves(value_of, [args, kwargs], lambda e: isinstance(e, Absent))
            result = func(*args, **kwargs)
        for shard in matrices - values.keys():
            casts.note_result(shard, func, result)
        return result

    def _narrow(self, shard: Shard, dtype: str) -> torch.Tensor | None:
        """Its values in 16 bits, if a running unit has them."""
        for _, key, _ in reversed(self._thread.stays):
            if key.narrow == dtype and shard in (unit := self._units[key.unit]).matrices:
                return self._held[key][unit.shards.index(shard)]
        return None

    # Backward.

    def _recall(self, tensor: torch.Tensor) -> Callable[[], torch.Tensor] | None:
        """For a view of a weight that is here: what gives it again, without holding it."""
        found = compat.is_plain(tensor) and self._places.get(compat.storage_id(tensor))
        if not found or self._held[found[0]][found[1]].dtype != tensor.dtype:
            return None
        return partial(self._view, *found, (tensor.shape, tensor.stride(), tensor.storage_offset()))

    def _view(self, key: Key, position: int, form: tuple[Any, ...]) -> torch.Tensor:
        if not current.running:
            raise SamestepError(
                "backward ran through a sharded model outside run.step. Return the loss from fn, "
                "or put the forward and the backward pass under `with run.gathered(model):`."
            )
        return self._need(key, _BACKWARD)[position].as_strided(*form)


def _watch(shards: Iterable[Shard]) -> Callable[[], None]:
    """What raises if any of these has been written since."""
    versions = [(each, compat.version(each.parameter)) for each in shards]

    def refuse_writes() -> None:
        for shard, version in versions:
            if compat.version(shard.parameter) != version:
                raise shard.written()

    return refuse_writes


# Keeps gathered weights out of what autograd saves for the backward pass.


Again = Callable[[], torch.Tensor]


def without_weights(recall: Callable[[torch.Tensor], Again | None]) -> AbstractContextManager[Any]:
    """In this block, what `recall` gives for a tensor is saved in its place."""

    def pack(tensor: torch.Tensor) -> Any:
        tensor = tensor.detach()
        return recall(tensor) or (tensor, compat.version(tensor))

    outer = compat.saved_tensors_hooks()
    if outer is None or outer[1] is _unpack:
        return saved_tensors_hooks(pack, _unpack)
    # Activation checkpointing decides what to keep. That must not be the parameter itself.
    return saved_tensors_hooks(lambda e: outer[0](e.detach() if shard_of(e) else e), outer[1])


def _unpack(saved: Again | tuple[torch.Tensor, int]) -> torch.Tensor:
    if callable(saved):
        return saved()
    tensor, version = saved
    if compat.version(tensor) != version:  # under hooks, autograd doesn't check this itself
        raise RuntimeError(
            "one of the variables needed for gradient computation has been modified by an inplace "
            f"operation: a tensor of shape {list(tensor.shape)}."
        )
    return tensor


setattr(_unpack, compat.KEEPS_ACTIVATIONS, True)
