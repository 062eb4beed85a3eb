"""A `ProcessGroup` whose ranks are lanes. `world.py` makes torch.distributed use it.

Its calls act as gloo's and NCCL's do: they write their results in place, behind autograd's back.
"""

import functools
import os
import threading
from collections.abc import Callable, Sequence
from types import SimpleNamespace
from typing import Any, NamedTuple, NoReturn, Protocol

import torch
import torch.distributed as dist

from samestep.base import compat, sites
from samestep.base.errors import SamestepError, notice_once
from samestep.base.reductions import FOLDS, kind_of
from samestep.lanes import readers
from samestep.lanes.collectives import Collective, call_site, perform
from samestep.lanes.lane import Running, current
from samestep.lanes.operations import GATHER, SUM, Operation
from samestep.lanes.rounds import RECEIVE, SEND

Tensors = Sequence[torch.Tensor]

# samestep's differentiable form of each call.
_DIFFERENTIABLE = {"reduce": "all_reduce", "gather": "all_gather", "scatter": "all_to_all"}


class View(NamedTuple):
    """The world as the caller sees it. Its ranks are the first `size` of `lanes` lanes."""

    rank: int
    size: int
    lanes: int
    device: torch.device


class Outside(Protocol):
    """What answers for the world in a framework's hook, where no lane runs."""

    def rank(self) -> int: ...

    def size(self) -> int: ...

    def call(self, name: str, tensor: torch.Tensor) -> torch.Tensor:
        """The result of the collective `name`, as in a world of one."""


class _Building(threading.local):
    view: View | None = None
    outside: Outside | None = None


# Set inside `run.lanes_as_ranks()`, and in a framework's hook.
building = _Building()


def view() -> View | None:
    if running := current.running:
        return View(running.lane.index, running.filled, running.lane.count, running.device)
    return building.view


def _outside() -> Outside | None:
    return None if current.running else building.outside


class LaneGroup(dist.ProcessGroup):
    """It holds no rank of its own, so one object serves every lane, also one that is no member."""

    def __init__(self, lanes: tuple[int, ...] | None) -> None:
        super().__init__(0, 1)  # type: ignore[call-arg]
        self._lanes = lanes

    @property
    def group_name(self) -> Any:
        return f"samestep lanes {self._lanes or 'all'}"

    def members(self) -> list[int]:
        """Those that have samples. Outside `fn` the caller is a group of one."""
        if (seen := view()) is None:
            return [0]
        return [each for each in self._lanes or range(seen.size) if each < seen.size]

    def __eq__(self, other: object) -> bool:
        # This is how torch asks whether the caller is outside a group.
        if isinstance(other, int) and (running := current.running):
            is_outside = running.lane.index not in self.members()
            return is_outside and other == dist.GroupMember.NON_GROUP_MEMBER
        return self is other

    __hash__ = object.__hash__

    def __deepcopy__(self, memo: object) -> "LaneGroup":
        return self

    def __repr__(self) -> str:
        return f"<{self.group_name}>"

    def rank(self) -> int:
        if outside := _outside():
            return outside.rank()
        if building.view and not (current.reading or current.running):
            if not readers.is_in_a_collective() and (site := readers.use(may_keep_a_test=False)):
                raise SamestepError(
                    f"The rank is used while the model is built, at {sites.describe(site)}. One "
                    "module serves all lanes of a process, so each would have rank 0. Read it in "
                    "forward. Or run the stock script with `samestep run --ranks`."
                )
        elif current.running and compat.is_folding_a_constant():
            raise SamestepError(
                "torch.compile would take this lane's rank for a constant, and use it for every "
                "lane of the process. Call get_rank in a function marked @torch.compiler.disable."
            )
        seen, members = view(), self.members()
        rank = seen.rank if seen else 0
        return members.index(rank) if rank in members else -1

    def size(self) -> int:
        count, seen = len(self.members()), view()
        return outside.size() if (outside := _outside()) and seen and count == seen.size else count

    def name(self) -> str:
        seen = view()
        return dist.Backend.default_device_backend_map[seen.device.type if seen else "cpu"]

    getBackendName = _get_backend_name = name

    @property
    def _device_types(self) -> list[torch.device]:
        """Where torch puts pickled objects, and what `monitored_barrier` asks for."""
        return [torch.device("cpu")]

    def _get_backend(self, device: torch.device) -> Any:
        """`batch_isend_irecv` asks it whether it can join the calls into one."""
        return SimpleNamespace(supports_coalescing=False)

    def shutdown(self) -> None:
        """A group costs nothing, and other lanes may still use it."""

    def _call(self, name: str, operation: Operation, tensor: torch.Tensor) -> torch.Tensor:
        running, members = current.running, self.members()
        if running is None:
            if outside := _outside():
                return outside.call(name, tensor.detach())
            if view() and not name.startswith(("broadcast", "barrier")):
                raise SamestepError(
                    f"torch.distributed's {name} was called inside run.lanes_as_ranks(), where no "
                    "lane runs. Keep that block to building modules, and run them in run.step."
                )
            return tensor.detach()
        if tensor.layout is not torch.strided:
            raise SamestepError(f"Between lanes, {name} needs a dense tensor. Use .to_dense().")
        _note_use(running, name, tensor, members)
        if len(members) == 1:
            return tensor.detach()
        with torch.no_grad():
            return perform(
                running, Collective(f"dist.{name}", operation, members, call_site()), tensor
            )

    def _reduced(self, name: str, tensor: torch.Tensor, options: Any) -> torch.Tensor:
        kind = kind_of(options)
        name = f"{name}({kind})"
        if kind in FOLDS:
            return functools.reduce(FOLDS[kind], self._call(name, _STACK, tensor[None]).unbind())
        if kind not in ("sum", "avg"):
            _unsupported(name)
        total = self._call(name, SUM, tensor)
        return total if kind == "sum" else total / self.size()

    # The calls, under the names and with the arguments that torch gives them.

    def allreduce(self, tensors: Any, opts: Any = None) -> Any:  # type: ignore[override]
        tensors = [tensors] if isinstance(tensors, torch.Tensor) else tensors
        for tensor in tensors:
            _write("all_reduce", [tensor], self._reduced("all_reduce", tensor, opts))
        return compat.finished_work(tensors)

    allreduce_coalesced = allreduce

    def reduce(self, tensors: Tensors, opts: Any) -> Any:  # type: ignore[override]
        total = self._reduced(f"reduce to {opts.rootRank}", tensors[0], opts)
        return _write("reduce", tensors, total, self._is(opts.rootRank))

    def broadcast(self, tensors: Tensors, opts: Any) -> Any:  # type: ignore[override]
        root = self._checked(opts.rootRank)
        sent = self._call(f"broadcast from {root}", Operation("broadcast", root), tensors[0])
        return _write("broadcast", tensors, sent, not self._is(root))

    def allgather(self, outputs: Any, inputs: Tensors, opts: Any = None) -> Any:  # type: ignore[override]
        return _write("all_gather", outputs[0], self._call("all_gather", GATHER, _joined(inputs)))

    def all_gather_single(self, output: Any, input: Any, opts: Any = None) -> Any:
        return self.allgather([[output]], [input])

    def all_gather_single_coalesced(self, outputs: Any, inputs: Any, opts: Any = None) -> Any:
        for output, input in zip(outputs, inputs, strict=True):
            self.all_gather_single(output, input)
        return compat.finished_work(outputs)

    def gather(self, outputs: Any, inputs: Tensors, opts: Any) -> Any:  # type: ignore[override]
        root = self._checked(opts.rootRank)
        joined = self._call(f"gather to {root}", GATHER, _joined(inputs))
        return _write("gather", outputs[0] if outputs else [], joined, wanted=self._is(root))

    def reduce_scatter(self, outputs: Tensors, inputs: Any, opts: Any = None) -> Any:  # type: ignore[override]
        total = self._reduced("reduce_scatter", _joined(inputs[0]), opts)
        own = total.split([each.numel() for each in inputs[0]])[self.rank()]
        return _write("reduce_scatter", outputs, own)

    def reduce_scatter_single(self, output: Any, input: Any, opts: Any = None) -> Any:
        return self.reduce_scatter([output], [input.reshape(self.size(), -1).unbind()], opts)

    def reduce_scatter_single_coalesced(self, outputs: Any, inputs: Any, opts: Any = None) -> Any:
        for output, input in zip(outputs, inputs, strict=True):
            self.reduce_scatter_single(output, input, opts)
        return compat.finished_work(outputs)

    def _dealt(self, name: str, outputs: Tensors, parts: Tensors) -> Any:
        if len(parts) != self.size():
            raise SamestepError(f"{name} got {len(parts)} parts for {self.size()} lanes.{_SHORT}")
        operation = Operation("all to all", detail=tuple(each.numel() for each in parts))
        return _write(name, outputs, self._call(name, operation, _joined(parts)))

    def scatter(self, outputs: Tensors, inputs: Any, opts: Any) -> Any:  # type: ignore[override]
        parts = inputs[0] if inputs else [outputs[0].new_empty(0)] * self.size()
        return self._dealt(f"scatter from {self._checked(opts.rootRank)}", outputs, parts)

    def alltoall(self, outputs: Tensors, inputs: Tensors, opts: Any = None) -> Any:
        return self._dealt("all_to_all", outputs, inputs)

    def all_to_all_single(
        self, output: Any, input: Any, output_sizes: Any, input_sizes: Any, opts: Any = None
    ) -> Any:
        parts = input.split(list(input_sizes)) if input_sizes else input.tensor_split(self.size())
        return self._dealt("all_to_all", [output], parts)

    def barrier(self, *_: Any, **__: Any) -> Any:
        self._call("barrier", SUM, torch.empty(0, device="cpu"))
        return compat.finished_work([])

    monitored_barrier = barrier

    def send(self, tensors: Tensors, peer: int, tag: int) -> Any:
        self._letter(SEND, tensors[0], peer, tag)()
        return compat.finished_work(tensors)

    def recv(self, tensors: Tensors, peer: int, tag: int) -> Any:
        fetch = self._letter(RECEIVE, tensors[0], peer, tag)
        return _Deferred(lambda: _write("recv", tensors, fetch()))

    def recv_anysource(self, *_: Any) -> NoReturn:
        _unsupported("recv without src")

    def _letter(self, kind: str, tensor: torch.Tensor, peer: int, tag: int) -> Callable[[], Any]:
        """The nth send to a peer goes to its nth receive, in whatever order it waits for them."""
        if (running := current.running) is None:
            _unsupported(f"{kind} outside fn")
        lane, other = running.lane.index, self.members()[self._checked(peer)]
        _note_use(running, kind, tensor, sorted([lane, other]))
        route = (self.group_name, tag, *((lane, other) if kind == SEND else (other, lane)))
        running.letters[route] += 1
        operation = Operation("broadcast", detail=(*route, running.letters[route]))
        call = Collective(kind, operation, [lane], call_site())
        return lambda: perform(running, call, (tensor if kind == SEND else tensor[None][:0]).data)

    def _is(self, rank: int) -> bool:
        return not (current.running or _outside()) or self.rank() == rank

    def _checked(self, rank: int) -> int:
        if view() and not _outside() and not 0 <= rank < self.size():
            raise SamestepError(f"There is no rank {rank} among {self.size()} lanes.{_SHORT}")
        return rank


for _old, _new in compat.OLDER_COLLECTIVES.items():
    setattr(LaneGroup, _old, getattr(LaneGroup, _new))

_STACK = Operation("gather")
_SHORT = (
    " Inside fn, the world is the lanes that have samples. If the size was read while the model "
    "was built, build it under `with run.lanes_as_ranks():`, and use drop_last=True."
)


@functools.cache
def group_of(lanes: tuple[int, ...] | None) -> LaneGroup:
    """So a group that is made in every forward pass costs nothing. None is the world."""
    return LaneGroup(lanes)


class _Deferred(dist.Work):
    """A receive. If it blocked when it was posted, a ring of lanes could never get to its sends."""

    def __init__(self, finish: Callable[[], object]) -> None:
        super().__init__()
        self._finish = functools.cache(finish)

    def wait(self, timeout: object = None) -> bool:
        self._finish()
        return True

    is_completed = wait


def _note_use(running: Running, name: str, tensor: torch.Tensor, members: list[int]) -> None:
    running.uses_distributed = True
    if not (tensor.requires_grad and torch.is_grad_enabled()) or name == RECEIVE:
        return
    # DDP drops it too, so it is only an explanation for what `samestep check` finds.
    if len(members) > 1 and running.lane.index == members[0] and "SAMESTEP_CHECK" in os.environ:
        call = name.replace("(", " ").split()[0]
        ours = "all_to_all" if name == SEND else _DIFFERENTIABLE.get(call, call)
        notice_once(
            "a dropped gradient",
            f"torch.distributed's {call}, at {sites.describe(call_site())}, got a tensor that "
            "needs a gradient. As under DDP, no gradient flows back to the other lanes. For the "
            f"whole batch's gradient, use `y = samestep.{ours}(x)`.",
        )


def _joined(tensors: Tensors) -> torch.Tensor:
    return torch.cat([each.reshape(-1) for each in tensors])


def _write(name: str, outputs: Tensors, values: torch.Tensor, wanted: bool = True) -> Any:
    """Cuts `values` into `outputs`. As in the real backends, no version counter moves."""
    sizes = [each.numel() for each in outputs]
    if wanted and sum(sizes) != values.numel():
        raise SamestepError(
            f"{name} has {values.numel()} elements for an output of {sum(sizes)}.{_SHORT}"
        )
    if wanted:
        for output, part in zip(outputs, values.reshape(-1).split(sizes), strict=True):
            output.data.copy_(part.view(output.shape))
    return compat.finished_work(outputs)


def _unsupported(name: str) -> NoReturn:
    raise SamestepError(
        f"torch.distributed's {name} doesn't work between lanes. Use all_reduce, all_gather, "
        "broadcast, reduce_scatter, all_to_all, or send and recv with a fixed peer."
    )
