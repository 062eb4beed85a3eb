"""The sharded update: each process keeps the optimizer's state for its own segments alone."""

import weakref
from collections import defaultdict
from collections.abc import Iterator, MutableMapping
from typing import Any, NamedTuple, NoReturn

import torch
from torch.optim import Optimizer

from samestep.comm.relay import Move, relay
from samestep.errors import SamestepError
from samestep.parallel import flat, kernels, layout
from samestep.parallel.kernels import SCALAR_KEYS, State, Work
from samestep.parallel.reducer import Total
from samestep.stopwatch import EXCHANGE

WholeState = dict[torch.Tensor, State]

# The update goes in stages of this many bytes, and each is sent while the next is computed.
_STAGE_BYTES = 2 << 20


class _Stage(NamedTuple):
    work: dict[tuple[int, torch.dtype], Work]  # by parameter group and dtype
    end: int  # how many of the process's segments are done after it


def can_cut(whole: WholeState) -> bool:
    """False if a script or a library keeps a value there that doesn't go element by element."""
    return all(
        key in SCALAR_KEYS
        or value is None
        or (isinstance(value, torch.Tensor) and value.shape == parameter.shape)
        for parameter, state in whole.items()
        for key, value in state.items()
    )


class Shards(MutableMapping[torch.Tensor, State]):
    """Holds the state in pieces, and stands in `optimizer.state` meanwhile.

    A look at it puts the whole state back if this process has it all, and raises if not.
    """

    def __init__(self, optimizer: Optimizer, total: Total) -> None:
        self.total = total
        self._optimizer = weakref.ref(optimizer)
        self._rank = total.transport.rank
        self._addresses: list[int] = []
        self._stages: list[_Stage] = []
        self._unused: set[int] | None = None
        # The state of parameters that are frozen for now.
        self._rest: WholeState = defaultdict(dict, optimizer.state)
        whole = [self._rest.pop(parameter, {}) for parameter in total.parameters]
        self._states: list[State] = [{} for _ in total.pieces[self._rank]]
        for piece, state in zip(total.pieces[self._rank], self._states, strict=True):
            parameter = total.parameters[piece.parameter]
            for key, value in whole[piece.parameter].items():
                if isinstance(value, torch.Tensor) and key not in SCALAR_KEYS:
                    if value.stride() != parameter.stride():
                        value = torch.empty_like(parameter, dtype=value.dtype).copy_(value)
                    value = flat.memory_of(value)[piece.start : piece.stop]
                state[key] = value.clone() if isinstance(value, torch.Tensor) else value
        optimizer.state = self  # type: ignore[assignment]

    def step(self, optimizer: Optimizer) -> None:
        """Every process calls this once `total` holds the gradient, and ends with all weights."""
        total = self.total
        addresses = [parameter.data_ptr() for parameter in total.parameters]
        if addresses != self._addresses or total.unused != self._unused:
            self._addresses, self._unused = addresses, total.unused
            self._plan(optimizer)
        shares = total.transport.size > 1
        for stage in self._stages:
            for (group, _), work in stage.work.items():
                kernels.update(optimizer, optimizer.param_groups[group], work)
                if shares:
                    # The new weights take the gradient's place, while both are still in cache.
                    flat.copy_all(work.gradients, work.weights)
            if shares:
                total.channel.offer(stage.end)
        if shares:
            total.stopwatch.switch(EXCHANGE)
            total.channel.publish()
            flat.copy_all(*self._incoming)
            total.channel.release()

    def _plan(self, optimizer: Optimizer) -> None:
        total = self.total
        group_of = {id(p): i for i, g in enumerate(optimizer.param_groups) for p in g["params"]}
        memories = [flat.memory_of(parameter) for parameter in total.parameters]
        self._incoming: tuple[list[torch.Tensor], list[torch.Tensor]] = ([], [])
        for rank, pieces in enumerate(total.pieces):
            for piece, result in zip(pieces, total.results[rank], strict=True):
                if rank != self._rank and piece.parameter not in total.unused:
                    self._incoming[0].append(memories[piece.parameter][piece.start : piece.stop])
                    self._incoming[1].append(result)
        self._stages = []
        mine = zip(total.results[self._rank], self._states, strict=True)
        for run in layout.stages(total.segments, _STAGE_BYTES):
            stage = _Stage(defaultdict(lambda: Work([], [], [])), run.stop)
            for piece in (each for number in run for each in total.segments[number].pieces):
                result, state = next(mine)
                if piece.parameter not in total.unused:
                    parameter = total.parameters[piece.parameter]
                    work = stage.work[group_of[id(parameter)], parameter.dtype]
                    work.weights.append(memories[piece.parameter][piece.start : piece.stop])
                    work.gradients.append(result)
                    work.states.append(state)
            self._stages.append(stage)

    def outline(self, device: str | None = None) -> WholeState:
        """Every process calls this. It gives the whole state, with the large tensors unfilled."""
        total = self.total
        keys: list[list[Any]] = []
        scalars = []
        for piece, state in zip(total.pieces[self._rank], self._states, strict=True):
            if piece.start == 0:
                held = {k: torch.as_tensor(v) for k, v in state.items() if v is not None}
                keys.append([piece.parameter, [(k, v.is_cpu) for k, v in held.items()]])
                scalars += [value for key, value in held.items() if key in SCALAR_KEYS]
        whole: WholeState = defaultdict(dict, self._rest)
        for message in total.transport.all_gather("the optimizer's state", keys, scalars):
            values = iter(message.tensors)
            for index, names in message.payload:
                parameter = total.parameters[index]
                # model.to may have changed the parameter's order in memory since it was cut.
                _, shape, stride, dtype = total.signature[index]
                home = device or parameter.device
                for key, on_cpu in names:
                    whole[parameter][key] = (
                        next(values).to("cpu" if on_cpu or device else home, copy=True)
                        if key in SCALAR_KEYS
                        else torch.empty_strided(shape, stride, dtype=dtype, device=home)
                    )
        return whole

    def fill(self, whole: WholeState, wanted: bool = True) -> None:
        """Every process calls this with an outline, which is filled where it is `wanted`."""

        def moves() -> Iterator[Move]:
            for rank, pieces in enumerate(self.total.pieces):
                for position, piece in enumerate(pieces):
                    parameter = self.total.parameters[piece.parameter]
                    for key, tensor in whole.get(parameter, {}).items():
                        if key not in SCALAR_KEYS:
                            read = self._states[position][key] if rank == self._rank else None
                            part = slice(piece.start, piece.stop)
                            write = flat.memory_of(tensor)[part] if wanted else None
                            size = (piece.stop - piece.start) * tensor.itemsize
                            yield Move(rank, size, read, write)

        relay(self.total.transport, "the optimizer's state", moves())

    def restore(self) -> WholeState:
        """Every process calls this, and the optimizer holds its whole state again."""
        whole = self.outline()
        self.fill(whole)
        return self._hand_back(whole)

    def _hand_back(self, whole: WholeState) -> WholeState:
        optimizer = self._optimizer()
        if optimizer is not None and optimizer.state is self:
            optimizer.state = whole  # type: ignore[assignment]
        return whole

    def _whole(self) -> WholeState:
        optimizer = self._optimizer()
        state: WholeState | Shards = self if optimizer is None else optimizer.state
        if state is not self:
            # The script kept this object, and the optimizer has moved on.
            return state._whole() if isinstance(state, Shards) else state
        return self.restore() if self.total.transport.size == 1 else _refuse()

    def __getitem__(self, parameter: torch.Tensor) -> State:
        return self._whole()[parameter]

    def __setitem__(self, parameter: torch.Tensor, state: State) -> None:
        self._whole()[parameter] = state

    def __delitem__(self, parameter: torch.Tensor) -> None:
        del self._whole()[parameter]

    def __contains__(self, parameter: object) -> bool:
        return parameter in self._whole()

    def __iter__(self) -> Iterator[torch.Tensor]:
        return iter(self._whole())

    def __len__(self) -> int:
        return len(self._whole())

    def __reduce__(self) -> tuple[Any, ...]:
        return defaultdict, (dict, dict(self._whole()))

    def clear(self) -> None:
        self._hand_back(defaultdict(dict))


def _refuse() -> NoReturn:
    raise SamestepError(
        "This optimizer's state is spread over the processes, so one of them can't read it alone. "
        "Track the optimizer and call run.save() on every process. The state is whole again after "
        "a `with samestep.Run(...)` block, and always with run.backward and optimizer.step()."
    )
