"""Turns the summed gradient into one update by the user's optimizer."""

import os
from abc import ABC, abstractmethod
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager, nullcontext
from typing import Any, Generic, NamedTuple, TypeVar

import torch
from torch.optim import Optimizer
from torch.optim.optimizer import register_optimizer_step_post_hook

from samestep.base import compat, partition, seeds
from samestep.base.digests import is_dense
from samestep.base.errors import SamestepError
from samestep.base.scalars import Scalar
from samestep.comm.communicator import Communicator
from samestep.parallel import flat, kernels
from samestep.parallel.kernels import KernelArguments, Skip, State
from samestep.parallel.layout import Bucket, Piece
from samestep.parallel.reducer import Reducer, ReducerBase
from samestep.parallel.sharded.shards import shard_of
from samestep.parallel.state import ShardedState, can_cut, sharded_state, unshard

_TORCH = os.path.dirname(torch.__file__) + os.sep
_Copies = tuple[list[torch.Tensor], list[torch.Tensor]]
# A piece with its weights, its gradient and its optimizer state.
PieceToUpdate = tuple[Piece, torch.Tensor, torch.Tensor, State]
# By parameter group, dtype and device.
_Works = dict[tuple[int, torch.dtype, torch.device], KernelArguments]
R = TypeVar("R", bound=ReducerBase)


class _Stage(NamedTuple):
    """The update of this process's share of one bucket."""

    bucket: Bucket
    sums: torch.Tensor
    # A kernel takes gradients of the parameters' dtype, so other sums are converted into this.
    gradients: torch.Tensor
    works: _Works
    # The new weights take the sums' place, from where they are all-gathered.
    outgoing: _Copies


class StepListener:
    """Hears of every optimizer's `step` in this process, and doesn't count as a script's hook."""

    def __init__(self, *on_step: Callable[[Optimizer], None]) -> None:
        self._on_step = on_step
        self.remove = register_optimizer_step_post_hook(self).remove

    def __call__(self, optimizer: Optimizer, *_: object) -> None:
        for each in self._on_step:
            each(optimizer)


def is_observed(optimizer: Optimizer) -> bool:
    """Whether the script has a hook on the optimizer's `step`, or has wrapped it."""
    step: Any = optimizer.step
    while step is not None:
        # torch wraps it too: for the profiler, for a scheduler, to keep the compiler out.
        if not getattr(getattr(step, "__code__", None), "co_filename", "").startswith(_TORCH):
            return True
        step = getattr(step, "__wrapped__", None)
    hooks = compat.step_hooks(optimizer)
    return any(hook is not unshard and not isinstance(hook, StepListener) for hook in hooks)


class Updater(ABC, Generic[R]):
    """Applies a reducer's sum, in one of two ways.

    *On slices*, each process runs our kernels on its own pieces, and the new weights are gathered.
    That takes one optimizer of torch's own that works element by element. *On whole parameters*,
    each optimizer's own `step` runs with the whole gradient in `.grad`.
    """

    def __init__(self, optimizers: Sequence[Optimizer], reducer: R) -> None:
        """It keeps no reference to the optimizers."""
        self.reducer, optimizer = reducer, optimizers[0]
        groups = [[p for p in g["params"] if p.requires_grad] for g in optimizer.param_groups]
        self._group_of = {id(p): index for index, group in enumerate(groups) for p in group}
        whole = [each for each in reducer.parameters if not shard_of(each)]
        is_plain = len(optimizers) == 1 and kernels.is_elementwise(optimizer)
        if is_plain and unshard not in compat.step_hooks(optimizer):
            optimizer.register_step_pre_hook(unshard)
        self._is_elementwise = (
            is_plain
            and len(reducer.parameters) == sum(map(len, groups))
            and all(map(is_dense, whole))
            and not flat.overlap(whole)
        )

    def update(
        self,
        optimizers: Sequence[Optimizer],
        factor: Scalar,
        skips: Scalar,
        observed: bool,
        key: int | None,
    ) -> None:
        """Every process calls this after `reducer.finish`, and then `all_gather_parameters`.

        The gradient is `factor` times the sum. `observed` must be the same on all processes.
        An optimizer or a hook that draws random numbers gets them from `key`.
        """
        reducer, skip, first = self.reducer, Skip(skips), optimizers[0]
        for optimizer in optimizers:
            compat.mark_stepped(optimizer)
        if not isinstance(skips, torch.Tensor) and skips:
            return
        in_pieces = self.can_cut(first) and not reducer.has_sparse
        if in_pieces and not observed and not reducer.spans_devices:
            self._update_slices(first, factor, skip)
        elif not skip:
            if key is not None:
                seeds.seed_all(key, reducer.comm.device)
            with gradients_set(reducer.parameters, reducer.gradients(factor)):
                for optimizer in optimizers:
                    self._step_whole(optimizer, observed, in_pieces)

    def can_cut(self, optimizer: Optimizer) -> bool:
        is_cut = sharded_state(optimizer) is not None
        return self._is_elementwise and (is_cut or can_cut(optimizer.state))

    def _step_whole(self, optimizer: Optimizer, observed: bool, in_pieces: bool) -> None:
        unshard(optimizer)
        shares = self.reducer.comm.size > 1 and not self.reducer.membership.is_mirrored
        if shares and not observed and kernels.is_muon(optimizer):
            _share_out_muon(optimizer, self.reducer.comm)
            return
        with self._with_our_kernels(optimizer) if in_pieces else nullcontext():
            optimizer.step()

    def _work_on(self, pieces: Iterable[PieceToUpdate]) -> _Works:
        """Sorts the pieces by what one call of a kernel can take."""
        works: _Works = defaultdict(KernelArguments.empty)
        for piece, weight, gradient, state in pieces:
            group = self._group_of[id(self.reducer.parameters[piece.parameter])]
            works[group, weight.dtype, weight.device].add(weight, gradient, state)
        return works

    @contextmanager
    def _with_our_kernels(self, optimizer: Optimizer) -> Iterator[None]:
        """`optimizer.step` runs with its hooks and wrappers, and has a sharded update's bits."""
        init_group, done = getattr(optimizer, compat.INIT_GROUP), set()

        def update_first(group: dict[str, Any], *lists: Any) -> Any:
            nonlocal done
            if group is optimizer.param_groups[0]:
                done = self._update_all(optimizer) if can_cut(optimizer.state) else set()
            others = [each for each in group["params"] if id(each) not in done]
            return init_group({**group, "params": others}, *lists)

        setattr(optimizer, compat.INIT_GROUP, update_first)
        try:
            yield
        finally:
            delattr(optimizer, compat.INIT_GROUP)

    def _update_all(self, optimizer: Optimizer) -> set[int]:
        """Updates every piece from `.grad`, and returns the ids of the parameters."""
        parameters, state = self.reducer.parameters, ShardedState(optimizer, self.reducer, False)
        gradients = {
            id(each): flat.laid_out_like(each.grad, each)
            for each in parameters
            if each.grad is not None and not each.grad.is_sparse
        }
        pieces = [
            (piece, flat.piece_of(parameter, piece), flat.piece_of(gradient, piece), own)
            for piece, own in state.states.items()
            if (gradient := gradients.get(id(parameter := parameters[piece.parameter]))) is not None
        ]
        update_pieces(optimizer, self._work_on(pieces), Skip(False))
        state.restore()
        return set(gradients)

    def own_state(self, optimizer: Optimizer, is_sharded: bool) -> ShardedState:
        """The optimizer's state, cut as this reducer cuts the gradient."""
        state = sharded_state(optimizer)
        if state is None or state.owners is not self.reducer:
            unshard(optimizer)
            state = ShardedState(optimizer, self.reducer, is_sharded)
        return state

    @abstractmethod
    def _update_slices(self, optimizer: Optimizer, factor: Scalar, skip: Skip) -> None: ...

    @abstractmethod
    def all_gather_parameters(self) -> None:
        """Every process ends up with the weights that the others have updated."""


class FlatUpdater(Updater[Reducer]):
    """For weights that every process holds whole. The new ones travel in the reducer's buffers."""

    _planned_for: object = None
    _gathers = False

    def _update_slices(self, optimizer: Optimizer, factor: Scalar, skip: Skip) -> None:
        reducer, exchange = self.reducer, self.reducer.exchange
        state = self.own_state(optimizer, exchange.shares_update)
        needs = id(state.states), reducer.unused, [each.data_ptr() for each in reducer.parameters]
        if needs != self._planned_for:
            self._planned_for, self._states = needs, state.states
            self._plan()
        if not exchange.shares_update:
            exchange.all_gather_sums()
        for number, (bucket, sums, gradients, works, outgoing) in enumerate(self._stages):
            flat.scale(sums, factor, gradients)
            update_pieces(optimizer, works, skip)
            if exchange.shares_update:
                compat.foreach_copy_(*outgoing)
                exchange.start_all_gather(number, bucket.dtype)
        self._gathers = exchange.shares_update
        if not self._gathers:
            exchange.release()

    def all_gather_parameters(self) -> None:
        if self._gathers:
            self._gathers = False
            self.reducer.exchange.gathered()
            compat.foreach_copy_(*self._incoming)
            self.reducer.exchange.release()

    def _plan(self) -> None:
        reducer, self._stages = self.reducer, []
        self._incoming: _Copies = ([], [])
        exchange = reducer.exchange
        updated = exchange.sums if exchange.shares_update else exchange.results
        pairs = list(zip(reducer.buckets, updated, strict=True))
        # Sums that other processes read too are never scaled in their place.
        is_read = reducer.compresses or exchange.is_sharded != exchange.shares_update
        apart = [is_read or b.dtype != b.sum_dtype for b in reducer.buckets]
        room = [len(s) * b.dtype.itemsize * e for (b, s), e in zip(pairs, apart, strict=True)]
        scratch = torch.empty(max(room, default=0), dtype=torch.uint8, device=reducer.comm.device)
        for (bucket, sums), size in zip(pairs, room, strict=True):
            gradients = scratch[:size].view(bucket.dtype) if size else sums
            outgoing: _Copies = ([], [])
            pieces = []
            for piece in reducer.pieces(bucket, None):
                if piece.parameter in reducer.unused:
                    continue
                parameter = reducer.parameters[piece.parameter]
                weight, summed = flat.piece_of(parameter, piece), reducer.result_of(piece)
                if piece not in self._states:
                    self._incoming[0].append(weight)
                    self._incoming[1].append(summed)
                    continue
                outgoing[0].append(summed)
                outgoing[1].append(weight)
                first = summed.storage_offset() - sums.storage_offset()
                gradient = gradients[first : first + len(summed)]
                pieces.append((piece, weight, gradient, self._states[piece]))
            self._stages.append(_Stage(bucket, sums, gradients, self._work_on(pieces), outgoing))


def require_no_gradients(parameters: list[torch.Tensor]) -> None:
    for parameter in parameters:
        if parameter.grad is not None:
            if parameter.grad.is_sparse or parameter.grad.any():
                raise SamestepError(
                    "The optimizer's parameters hold gradients from a backward call, which "
                    "run.step would ignore. After run.backward, call optimizer.step() and "
                    "optimizer.zero_grad(); or use run.step alone."
                )
            parameter.grad = None


def update_pieces(optimizer: Optimizer, works: _Works, skip: Skip) -> None:
    for (group, _, _), work in works.items():
        kernels.update(optimizer, optimizer.param_groups[group], work, skip)


def _share_out_muon(optimizer: Optimizer, comm: Communicator) -> None:
    """Every process calls this with all gradients. The costly matrices get one owner each."""
    matrices = [
        p for group in optimizer.param_groups for p in group["params"] if p.grad is not None
    ]
    owners = partition.owners([p.numel() * min(p.shape) for p in matrices], comm.size)
    for matrix, owner in zip(matrices, owners, strict=True):
        matrix.grad = matrix.grad if owner == comm.rank else None
    optimizer.step()
    # The momentum goes along, so that one process alone can still save the optimizer.
    for matrix, owner in zip(matrices, owners, strict=True):
        if "momentum_buffer" not in (state := optimizer.state[matrix]):
            state["momentum_buffer"] = torch.empty_like(matrix)
        comm.broadcast([matrix, state["momentum_buffer"]], owner)


@contextmanager
def gradients_set(
    parameters: list[torch.Tensor], gradients: list[torch.Tensor | None]
) -> Iterator[None]:
    try:
        for parameter, gradient in zip(parameters, gradients, strict=True):
            parameter.grad = gradient
        yield
    finally:
        for parameter in parameters:
            parameter.grad = None
