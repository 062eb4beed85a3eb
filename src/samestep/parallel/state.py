"""An optimizer's state in pieces, of which each process holds its own."""

import weakref
from abc import abstractmethod
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, MutableMapping
from typing import Any, NamedTuple, Protocol

import torch
from torch.optim import Optimizer

from samestep.base.errors import SamestepError
from samestep.comm.communicator import Communicator, NotJoinedError
from samestep.parallel import flat
from samestep.parallel.kernels import SCALAR_KEYS, State
from samestep.parallel.layout import Piece

WholeState = dict[torch.Tensor, State]
_ROUND_BYTES = 2 << 20


class Owners(Protocol):
    """Says which pieces of which parameters each process updates. A reducer does."""

    parameters: list[torch.Tensor]
    signature: list[Any]
    comm: Communicator

    def pieces_of(self, rank: int | None) -> list[Piece]: ...


class _Keys(NamedTuple):
    """What a parameter's state has: for each value, whether it is on the CPU, and its dtype."""

    parameter: int
    forms: dict[str, tuple[bool, str]]


class Later(NamedTuple):
    """A tensor in a checkpoint, with its parameter's shape."""

    strides: tuple[int, ...]
    run: Callable[[int, int], torch.Tensor]
    whole: Callable[[], torch.Tensor]


def _read_all(whole: WholeState) -> None:
    for parameter, state in whole.items():
        for key, value in state.items():
            if isinstance(value, Later):
                state[key] = value.whole().to(parameter.device)


class _StandIn(MutableMapping[torch.Tensor, State]):
    """It stands in `optimizer.state`, until someone looks at it."""

    @abstractmethod
    def _whole(self) -> WholeState: ...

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


class UnreadState(_StandIn):
    """After a resume, so that `run.step` reads no more than this process's pieces."""

    def __init__(self, optimizer: Optimizer, on_read: Callable[[], object]) -> None:
        self.held: WholeState = optimizer.state
        self._optimizer, self._on_read = weakref.ref(optimizer), on_read
        optimizer.state = self  # type: ignore[assignment]

    def __bool__(self) -> bool:
        return True

    def read(self) -> WholeState:
        _read_all(self.held)
        return self.held

    def _whole(self) -> Any:
        optimizer = self._optimizer()
        if optimizer is not None and unread_state(optimizer) is self:
            optimizer.state = self.read()  # type: ignore[assignment]
            self._on_read()
        return self.read() if optimizer is None else optimizer.state


def unread_state(optimizer: object) -> UnreadState | None:
    state = vars(optimizer).get("state") if isinstance(optimizer, Optimizer) else None
    return state if isinstance(state, UnreadState) else None


def can_cut(whole: WholeState) -> bool:
    """False if a script or a library keeps a value there that doesn't go element by element."""
    whole = whole.held if isinstance(whole, UnreadState) else whole
    return all(
        key in SCALAR_KEYS
        or isinstance(value, Later | None)
        or (isinstance(value, torch.Tensor) and value.shape == parameter.shape)
        for parameter, state in whole.items()
        for key, value in state.items()
    )


def sharded_state(optimizer: object) -> "ShardedState | None":
    state = vars(optimizer).get("state") if isinstance(optimizer, Optimizer) else None
    return state if isinstance(state, ShardedState) else None


def unshard(optimizer: Optimizer, *_: object) -> None:
    """Every process calls this. It is also the hook that lets the user call `optimizer.step()`."""
    if (state := sharded_state(optimizer)) is not None:
        state.restore()


class ShardedState(_StandIn):
    """It stands in `optimizer.state`. A look at it, by every process, puts the whole state back.

    Unless `is_sharded`, this process has all the pieces, and they are views of the whole state.
    """

    def __init__(self, optimizer: Optimizer, owners: Owners, is_sharded: bool) -> None:
        self.owners, self._optimizer, self.is_sharded = owners, weakref.ref(optimizer), is_sharded
        unread = unread_state(optimizer)
        self._comm = owners.comm if is_sharded else Communicator("alone", owners.comm.device)
        # What isn't cut: the state of parameters that are frozen for now, and what views refer to.
        self.kept: WholeState = defaultdict(dict, unread.held if unread else optimizer.state)
        if unread and not is_sharded:
            self.kept = unread.read()
        self.states: dict[Piece, State] = {}
        # By rank, the other processes' pieces that each keeps a copy of; and those that are here.
        self.mirrored: list[list[Piece]] = []
        self.mirrors: dict[Piece, State] = {}
        for piece in self._pieces(self._comm.rank):
            parameter, state = owners.parameters[piece.parameter], {}
            whole = self.kept.get(parameter, {})
            for key, value in whole.items():
                if isinstance(value, Later) and value.strides == parameter.stride():
                    state[key] = value.run(piece.start, piece.stop).to(parameter.device)
                    continue
                if isinstance(value, Later):
                    value = value.whole().to(parameter.device)
                is_scalar = key in SCALAR_KEYS
                if isinstance(value, torch.Tensor) and not is_scalar:
                    whole[key] = flat.laid_out_like(value, parameter)
                    value = flat.piece_of(whole[key], piece)
                is_copy = isinstance(value, torch.Tensor) and (is_scalar or is_sharded)
                state[key] = value.clone() if is_copy else value
            self.states[piece] = state
        for parameter in owners.parameters if is_sharded else ():
            self.kept.pop(parameter, None)
        _read_all(self.kept)
        optimizer.state = self  # type: ignore[assignment]

    def _pieces(self, rank: int) -> list[Piece]:
        return self.owners.pieces_of(rank if self.is_sharded else None)

    def outline(self, device: str | None = None) -> WholeState:
        """Every process calls this. It gives the whole state, with the large tensors unfilled."""
        mine, scalars = [], []
        for piece, state in self.states.items():
            if piece.start == 0:
                held = {k: torch.as_tensor(v) for k, v in state.items() if v is not None}
                forms = {
                    k: (v.is_cpu, str(v.dtype).removeprefix("torch.")) for k, v in held.items()
                }
                mine.append(_Keys(piece.parameter, forms))
                scalars += [value for key, value in held.items() if key in SCALAR_KEYS]
        whole: WholeState = defaultdict(dict, {p: dict(s) for p, s in self.kept.items()})
        for message in self._comm.all_gather("the optimizer's state", mine, scalars):
            values = iter(message.tensors)
            for index, keys in (_Keys(*each) for each in message.payload):
                parameter = self.owners.parameters[index]
                # model.to may have changed the parameter since its state was cut.
                _, shape, stride, _, _ = self.owners.signature[index]
                home = device or parameter.device
                for key, (on_cpu, kind) in keys.items():
                    state, dtype = whole[parameter], getattr(torch, kind)
                    if key in SCALAR_KEYS:
                        state[key] = next(values).to("cpu" if on_cpu or device else home, copy=True)
                    elif device or state.get(key) is None:
                        state[key] = torch.empty_strided(shape, stride, dtype=dtype, device=home)
        return whole

    def fill(self, whole: WholeState, wanted: bool = True) -> None:
        """Every process calls this with an outline, which is filled where it is `wanted`."""

        def moves() -> Iterator[Move]:
            for rank in range(self._comm.size):
                for piece in self._pieces(rank):
                    state = whole.get(self.owners.parameters[piece.parameter], {})
                    for key, tensor in state.items():
                        if key not in SCALAR_KEYS and tensor is not None:
                            read = self.states[piece][key] if rank == self._comm.rank else None
                            write = flat.piece_of(tensor, piece) if wanted else None
                            size = (piece.stop - piece.start) * tensor.itemsize
                            yield Move(rank, size, read, write)

        relay(self._comm, "the optimizer's state", moves())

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
        state: WholeState | ShardedState = self if optimizer is None else optimizer.state
        if state is not self:
            # The script kept this object, and the optimizer has moved on.
            return state._whole() if isinstance(state, ShardedState) else state
        try:
            self._comm.together("read the optimizer's state")
        except NotJoinedError:
            raise SamestepError(
                "This optimizer's state is spread over the processes, and only some of them read "
                "it. Put `state = optimizer.state_dict()` above the `if`, so that every process "
                "calls it; or track the optimizer and use run.save()."
            ) from None
        return self.restore()

    def clear(self) -> None:
        self._hand_back(defaultdict(dict))


class Move(NamedTuple):
    """`size` bytes from process `source`, which has `read`, to each process that has `write`."""

    source: int
    size: int
    read: torch.Tensor | None
    write: torch.Tensor | None


def relay(comm: Communicator, operation: str, moves: Iterable[Move]) -> None:
    """Copies a few megabytes at a time. Every process calls it with equal sources and sizes."""
    rounds: list[list[Move]] = []
    size = _ROUND_BYTES
    for move in moves:
        if size >= _ROUND_BYTES:
            rounds.append([])
            size = 0
        rounds[-1].append(move)
        size += move.size
    for some in rounds:
        mine = [move.read for move in some if move.read is not None]
        arrived = [iter(message.tensors) for message in comm.all_gather(operation, None, mine)]
        for move in some:
            tensor = next(arrived[move.source])
            if move.write is not None:
                move.write.copy_(tensor)
