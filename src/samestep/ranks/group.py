"""A `ProcessGroup` of real ranks. Each method checks its tensors, and submits one call."""

import functools
from collections.abc import Callable, Sequence
from datetime import timedelta
from itertools import accumulate, pairwise
from types import SimpleNamespace
from typing import Any

import torch
import torch.distributed as dist

from samestep.base import compat
from samestep.base.errors import SamestepError
from samestep.comm import devices
from samestep.comm.post import Bytes
from samestep.ranks import collectives, sparse
from samestep.ranks.arithmetic import Reduction
from samestep.ranks.backend import Backend, Program
from samestep.ranks.calls import NOTHING, Channel, RankCall, Steps
from samestep.ranks.operands import Operands, make_stream_early, plain
from samestep.ranks.work import Reception, Work

Tensors = Sequence[torch.Tensor]
# C++ looks for gloo's own class behind a group that gives gloo's name.
NAME = "samestep"


class RankGroup(dist.ProcessGroup):
    def __init__(
        self, backend: Backend, members: Sequence[int], name: str, asked: str, timeout: timedelta
    ) -> None:
        """`asked` is the backend that the script has named."""
        super().__init__(members.index(backend.rank), len(members))  # type: ignore[call-arg]
        self._backend, self._name, self._asked, self._description = backend, name, asked, ""
        self._channel = backend.channel(name, members)
        self._me, self._everyone = self._channel.position, range(len(members))
        self._batch: list[Work] | None = None
        self.set_timeout(timeout)
        make_stream_early()

    # What torch asks of any group.

    def getBackendName(self) -> str:
        return NAME

    def name(self) -> str:
        return self._asked

    _get_backend_name = name

    def getGroupName(self) -> Any:
        return self._name

    def getGroupDesc(self) -> str:
        return self._description

    def setGroupDesc(self, desc: str) -> None:
        self._description = desc

    group_name, group_desc = property(getGroupName), property(getGroupDesc)
    _set_group_desc = setGroupDesc

    def get_group_store(self) -> Any:
        return compat.store_of(self)

    def _set_group_name(self, name: str) -> None:
        self._name = name

    @property
    def _device_types(self) -> list[torch.device]:
        return [torch.device(each) for each in dict.fromkeys([devices.accelerator()[0], "cpu"])]

    def _get_backend(self, device: torch.device) -> Any:
        abilities = "coalescing", "splitting", "time_estimate", "shrinking"
        return SimpleNamespace(
            name=self.name,
            supports_tensor_alloc=lambda device: False,
            **{f"supports_{each}": False for each in abilities},
        )

    def _get_sequence_number_for_group(self) -> int:
        return self._backend.carrier.count_on(self._channel)

    def set_timeout(self, timeout: timedelta) -> None:
        self._timeout_s = timeout.total_seconds() * self._backend.slowdown

    def shutdown(self) -> None:
        """Its calls run to their end, and a group holds nothing else."""

    abort = shutdown

    def _start_coalescing(self, device: torch.device) -> None:
        self._batch = []

    def _end_coalescing(self, device: torch.device) -> Work:
        batch, self._batch = self._batch or [], None
        return Work(self._backend, [call for each in batch for call in each.calls], [])

    # Submitting.

    def _submit(self, signature: str, program: Program, used: Tensors, outputs: Tensors) -> Work:
        call = self._backend.make(self._channel, signature, used, program)
        call.timeout_s = self._timeout_s
        self._backend.submit(call)
        return self._noted(Work(self._backend, [call], list(outputs)))

    def _noted(self, work: Work) -> Work:
        if self._batch is not None:
            self._batch.append(work)
        return work

    def _joined(self, works: Sequence[Work], outputs: Tensors) -> Work:
        return Work(self._backend, [call for each in works for call in each.calls], list(outputs))

    def _reduction(self, options: Any, tensor: torch.Tensor) -> Reduction:
        return Reduction.of(options, tensor.dtype, self._backend.tally)

    def _root(self, options: Any) -> int:
        """The older forms of the methods take a number in place of options."""
        if (root := getattr(options, "rootRank", options)) not in self._everyone:
            raise SamestepError(f"There is no rank {root} in a group of {len(self._everyone)}.")
        return int(root)

    def _parts(self, name: str, tensors: Tensors, like: torch.Tensor) -> list[torch.Tensor]:
        """A list with a tensor for each member."""
        if len(tensors) != len(self._everyone) or any(t.dtype != like.dtype for t in tensors):
            raise SamestepError(
                f"{name} needs one tensor of {like.dtype} for each of the group's "
                f"{len(self._everyone)} ranks, and got {', '.join(map(_describe, tensors))}."
            )
        return list(map(plain, tensors))

    def _even(self, name: str, whole: torch.Tensor, part: torch.Tensor) -> list[int]:
        if whole.dtype != part.dtype or whole.numel() != part.numel() * len(self._everyone):
            raise SamestepError(
                f"{name} over {len(self._everyone)} ranks needs a tensor that is so many times "
                f"{_describe(part)}, and got {_describe(whole)}."
            )
        return [part.nbytes] * len(self._everyone)

    # The collectives, under the names and with the arguments that torch gives them.

    def allreduce(self, tensors: Any, opts: Any = None) -> Work:  # type: ignore[override]
        tensors = _listed(tensors)
        return self._joined([self._all_reduce(each, opts) for each in tensors], tensors)

    allreduce_coalesced = allreduce

    def _all_reduce(self, tensor: torch.Tensor, options: Any) -> Work:
        how = self._reduction(options, tensor)
        signature = f"all_reduce({how.kind}) of {_describe(tensor)}"
        if tensor.is_sparse:
            steps = functools.partial(sparse.all_reduce, sparse.checked(tensor, how), how)
            return self._submit(f"sparse {signature}", steps, [tensor], [tensor])
        tensor = plain(tensor)

        def program(call: RankCall, operands: Operands) -> Steps[None]:
            data = operands.update(tensor)
            if (term := how.term(data)) is not data:
                data[:] = term
            return collectives.all_reduce(call, data, how)

        return self._submit(signature, program, [tensor], [tensor])

    def reduce(self, tensors: Any, opts: Any, op: Any = None) -> Work:  # type: ignore[override]
        [tensor], root = map(plain, _listed(tensors)), self._root(opts)
        how = self._reduction(op if isinstance(opts, int) else opts, tensor)

        def program(call: RankCall, operands: Operands) -> Steps[None]:
            data = operands.update(tensor) if root == self._me else operands.read(tensor)
            totals = yield from collectives.reduce(call, [how.term(data)], [root], how, False)
            if totals:
                data[:] = totals[0]

        signature = f"reduce({how.kind}) of {_describe(tensor)} to {self._whom(root)}"
        return self._submit(signature, program, [tensor], _listed(tensors))

    def broadcast(self, tensors: Any, opts: Any = 0) -> Work:  # type: ignore[override]
        [tensor], root = map(plain, _listed(tensors)), self._root(opts)

        def program(call: RankCall, operands: Operands) -> Steps[None]:
            data = operands.read(tensor) if root == self._me else operands.write(tensor)
            return collectives.share_in_place(call, [data], [root])

        signature = f"broadcast of {_describe(tensor)} from {self._whom(root)}"
        return self._submit(signature, program, [tensor], _listed(tensors))

    def allgather(self, outputs: Any, inputs: Any, opts: Any = None) -> Work:
        [own] = _listed(inputs)
        parts = self._parts("all_gather", _first_list(outputs), own)
        what = _describe_parts("all_gather", parts, own, self._me)
        return self._all_gather(what, parts, None, own, _first_list(outputs))

    def all_gather_single(self, output: Any, input: Any, opts: Any = None) -> Work:
        sizes = self._even("all_gather_single", output, input)
        return self._all_gather(_describe(input), [plain(output)], sizes, input, [output])

    def _all_gather(
        self, what: str, targets: Tensors, sizes: list[int] | None, own: Any, outputs: Tensors
    ) -> Work:
        own = plain(own)

        def program(call: RankCall, operands: Operands) -> Steps[None]:
            data, parts = operands.read(own), _cut(operands.write, targets, sizes)
            parts[self._me][:] = data
            return collectives.share_in_place(call, parts, self._everyone)

        return self._submit(f"all_gather of {what}", program, [own, *targets], outputs)

    def all_gather_single_coalesced(self, outputs: Any, inputs: Any, opts: Any = None) -> Work:
        pairs = zip(outputs, inputs, strict=True)
        return self._joined([self.all_gather_single(*pair) for pair in pairs], outputs)

    def allgather_coalesced(self, outputs: Any, inputs: Any, opts: Any = None) -> Work:
        """`outputs` has a list for each member."""
        pairs = zip(zip(*outputs, strict=True), inputs, strict=True)
        works = [self.allgather(list(parts), own) for parts, own in pairs]
        return self._joined(works, [each for parts in outputs for each in parts])

    def reduce_scatter(self, outputs: Any, inputs: Any, opts: Any = None) -> Work:  # type: ignore[override]
        [own] = _listed(outputs)
        parts = self._parts("reduce_scatter", _first_list(inputs), own)
        what = _describe_parts("reduce_scatter", parts, own, self._me)
        return self._reduce_scatter(what, parts, None, own, opts)

    def reduce_scatter_single(self, output: Any, input: Any, opts: Any = None) -> Work:
        sizes = self._even("reduce_scatter_single", input, output)
        return self._reduce_scatter(_describe(output), [plain(input)], sizes, output, opts)

    def _reduce_scatter(
        self, what: str, sources: Tensors, sizes: list[int] | None, output: Any, options: Any
    ) -> Work:
        own, how = plain(output), self._reduction(options, output)

        def program(call: RankCall, operands: Operands) -> Steps[None]:
            parts = list(map(how.term, _cut(operands.read, sources, sizes)))
            totals = yield from collectives.reduce(call, parts, self._everyone, how, False)
            operands.write(own)[:] = totals[self._me]

        signature = f"reduce_scatter({how.kind}) into {what}"
        return self._submit(signature, program, [own, *sources], [output])

    def reduce_scatter_single_coalesced(self, outputs: Any, inputs: Any, opts: Any = None) -> Work:
        pairs = zip(outputs, inputs, strict=True)
        return self._joined([self.reduce_scatter_single(*pair, opts) for pair in pairs], outputs)

    def gather(self, outputs: Any, inputs: Any, opts: Any) -> Work:  # type: ignore[override]
        [own], root, targets = _listed(inputs), self._root(opts), _first_list(outputs)
        parts = self._parts("gather", targets, own) if root == self._me else []
        signature = f"gather of {_describe(own)} to {self._whom(root)}"
        return self._exchange(signature, {root: plain(own)}, dict(enumerate(parts)), targets)

    def scatter(self, outputs: Any, inputs: Any, opts: Any) -> Work:  # type: ignore[override]
        [own], root = _listed(outputs), self._root(opts)
        parts = self._parts("scatter", _first_list(inputs), own) if root == self._me else []
        signature = f"scatter into {_describe(own)} from {self._whom(root)}"
        return self._exchange(signature, dict(enumerate(parts)), {root: plain(own)}, [own])

    def alltoall(self, outputs: Tensors, inputs: Tensors, opts: Any = None) -> Work:
        sent, received = (self._parts("all_to_all", each, inputs[0]) for each in (inputs, outputs))
        signature = f"all_to_all of {_dtype(inputs[0])}"
        return self._exchange(signature, dict(enumerate(sent)), dict(enumerate(received)), outputs)

    def _exchange(
        self, signature: str, sent: dict[int, Any], received: dict[int, Any], outputs: Tensors
    ) -> Work:
        used = [*sent.values(), *received.values()]
        return self._submit(signature, _exchanging(sent, received), used, outputs)

    def all_to_all_single(
        self, output: Any, input: Any, output_rows: Any, input_rows: Any, opts: Any = None
    ) -> Work:
        if output.dtype != input.dtype:
            raise SamestepError(f"all_to_all got {input.dtype} for an output of {output.dtype}.")
        source, target = plain(input), plain(output)
        sent, received = self._split(input, input_rows), self._split(output, output_rows)

        def program(call: RankCall, operands: Operands) -> Steps[None]:
            sources = dict(enumerate(_cut(operands.read, [source], sent)))
            targets = dict(enumerate(_cut(operands.write, [target], received)))
            return collectives.exchange(call, sources, targets)

        return self._submit(f"all_to_all of {_dtype(input)}", program, [source, target], [output])

    def _split(self, tensor: torch.Tensor, rows: Sequence[int]) -> list[int]:
        """The bytes of each member's rows."""
        size = len(self._everyone)
        rows = list(rows or [len(tensor) // size] * size)
        if len(rows) != size or sum(rows) != len(tensor) or min(rows) < 0:
            raise SamestepError(
                f"all_to_all_single can't cut {len(tensor)} rows into {rows} for {size} ranks. "
                "Give split sizes that add up to the rows."
            )
        return [each * tensor.nbytes // max(1, len(tensor)) for each in rows]

    def barrier(self, opts: Any = None, *, name: str = "barrier") -> Work:
        how = Reduction("max", torch.uint8, self._backend.tally)
        return self._submit(
            name, lambda call, _: collectives.all_reduce(call, NOTHING, how), [], []
        )

    def monitored_barrier(self, timeout: Any = None, wait_all_ranks: bool = False) -> None:
        self.barrier().wait(timeout)

    def _whom(self, position: int) -> str:
        return f"rank {self._channel.members[position]}"

    # A route between two ranks is a channel whose first member sends.

    def send(self, tensors: Tensors, peer: int, tag: int = 0) -> Work:
        [tensor] = map(plain, tensors)
        route = self._route(self._me, self._root(peer), tag)
        call = self._between_two(route, tensor, _exchanging({1: tensor}, {}))
        call.name = f"send of {_describe(tensor)} to {self._whom(peer)}"
        self._backend.submit(call)
        return self._noted(Work(self._backend, [call], list(tensors)))

    def recv(self, tensors: Tensors, peer: int | None, tag: int = 0) -> Work:
        [tensor] = map(plain, tensors)
        peers = [self._root(peer)] if peer is not None else set(self._everyone) - {self._me}
        routes = {each: self._route(each, self._me, tag) for each in peers or [self._me]}
        call = self._between_two(routes[min(routes)], tensor, _exchanging({}, {0: tensor}))
        whom = "any rank" if peer is None else self._whom(peer)
        call.name, call.is_needed = f"recv of {_describe(tensor)} from {whom}", False
        self._backend.submit(call, list(routes.values()) if peer is None else ())
        work = Reception(self._backend, [call], list(tensors))
        work.sources = {route.key: each for each, route in routes.items()}
        return self._noted(work)

    def recv_anysource(self, tensors: Tensors, tag: int = 0) -> Work:
        return self.recv(tensors, None, tag)

    def _route(self, source: int, target: int, tag: int) -> Channel:
        if source == target:
            raise SamestepError("A rank can't send to itself, or receive from itself. Use copy_.")
        members = self._channel.members
        return self._backend.channel([self._channel.key, tag], [members[source], members[target]])

    def _between_two(self, route: Channel, tensor: torch.Tensor, program: Program) -> RankCall:
        signature = f"{tensor.numel()} of {tensor.dtype}"
        call = self._backend.make(route, signature, [tensor], program)
        call.timeout_s = self._timeout_s
        return call


for _old, _new in compat.OLDER_COLLECTIVES.items():
    setattr(RankGroup, _old, getattr(RankGroup, _new))


def _exchanging(sent: dict[int, torch.Tensor], received: dict[int, torch.Tensor]) -> Program:
    def program(call: RankCall, operands: Operands) -> Steps[None]:
        sources = {member: operands.read(each) for member, each in sent.items()}
        targets = {member: operands.write(each) for member, each in received.items()}
        return collectives.exchange(call, sources, targets)

    return program


def _cut(
    as_bytes: Callable[[torch.Tensor], Bytes], tensors: Tensors, sizes: list[int] | None
) -> list[Bytes]:
    """Each member's part: from a tensor for each, or from one tensor and the parts' `sizes`."""
    if sizes is None:
        return list(map(as_bytes, tensors))
    whole = as_bytes(tensors[0])
    return [whole[start:stop] for start, stop in pairwise(accumulate(sizes, initial=0))]


def _listed(tensors: Any) -> list[torch.Tensor]:
    return [tensors] if isinstance(tensors, torch.Tensor) else list(tensors)


def _first_list(tensors: Any) -> list[torch.Tensor]:
    """torch wraps a list in another, which once had an entry for each of a process's devices."""
    return list(tensors[0] if tensors and not isinstance(tensors[0], torch.Tensor) else tensors)


def _dtype(tensor: torch.Tensor) -> str:
    return str(tensor.dtype).removeprefix("torch.")


def _describe(tensor: torch.Tensor) -> str:
    """Without dimensions of size 1, since scripts rightly match a scalar with one element."""
    return f"{_dtype(tensor)}{[size for size in tensor.shape if size != 1] or [1]}"


def _describe_parts(name: str, parts: Tensors, own: torch.Tensor, position: int) -> str:
    if parts[position].numel() != own.numel():
        raise SamestepError(
            f"{name} got {_describe(own)}, but this rank's entry of the list is "
            f"{_describe(parts[position])}."
        )
    described = list(map(_describe, parts))
    return described[0] if len(set(described)) == 1 else ", ".join(described)
