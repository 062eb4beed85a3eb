"""Updates sharded weights: in pieces if the optimizer allows, or else each on its owner."""

from collections.abc import Iterable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any

from torch.optim import Optimizer

from samestep.base import compat
from samestep.base.errors import SamestepError
from samestep.base.scalars import Scalar
from samestep.comm.communicator import Communicator
from samestep.parallel import flat, kernels
from samestep.parallel.kernels import SCALAR_KEYS, Skip
from samestep.parallel.layout import Piece
from samestep.parallel.optimizer import Updater, is_observed, update_pieces
from samestep.parallel.reducer import signature
from samestep.parallel.sharded import mirrors, moves
from samestep.parallel.sharded.reducer import ShardedReducer
from samestep.parallel.sharded.shards import Shard, shard_of
from samestep.parallel.state import ShardedState, can_cut, sharded_state, unshard


def shards_in(optimizer: Optimizer) -> list[Shard]:
    listed = (p for group in optimizer.param_groups for p in group["params"] if p.requires_grad)
    return list(filter(None, map(shard_of, listed)))


def require_supported(optimizer: Optimizer) -> None:
    """Before any lane runs."""
    if not (shards := shards_in(optimizer)):
        return
    name = type(optimizer).__name__
    if not (kernels.is_elementwise(optimizer) or kernels.is_muon(optimizer)):
        raise SamestepError(
            f"{name} can't update sharded weights, since its step may read any of them. With "
            "run.shard use torch's own SGD, Adam, AdamW or another that works element by element "
            "(not capturable), or torch.optim.Muon."
        )
    if is_observed(optimizer):
        raise SamestepError(
            f"{name}.step has a hook or a wrapper, which would find no whole weights or gradients "
            "under run.shard. Remove it. run.step takes clip=, and returns the gradient's norm."
        )
    if len(set(shards)) < len(shards) or not (
        sharded_state(optimizer) is not None or can_cut(optimizer.state)
    ):
        raise SamestepError(
            f"{name} lists a sharded parameter twice, or its state has entries that aren't its "
            "own. Build it anew from model.parameters()."
        )


class ShardedUpdater(Updater[ShardedReducer]):
    _updated: Sequence[int] = ()

    def _step_whole(self, optimizer: Optimizer, observed: bool, in_pieces: bool) -> None:
        """Its own `step` runs everywhere, and skips the weights that have no gradient here."""
        if shards := shards_in(optimizer):
            for shard in shards:
                shard.drop_mirrors()
            with _whole_state(optimizer, shards, self.reducer.comm), on_their_owners(shards):
                optimizer.step()
        else:
            super()._step_whole(optimizer, observed, in_pieces)

    def _update_slices(self, optimizer: Optimizer, factor: Scalar, skip: Skip) -> None:
        reducer, comm = self.reducer, self.reducer.comm
        for shard, cut in zip(reducer.shards, reducer.cuts, strict=True):
            if shard:
                shard.recut(cut)
        state = self.own_state(optimizer, is_sharded=True)
        states = state.states | state.mirrors
        for some in (*(reducer.pieces(each, comm.rank) for each in reducer.buckets), state.mirrors):
            pieces = []
            for piece in some:
                if piece.parameter not in reducer.unused:
                    parameter = reducer.parameters[piece.parameter]
                    gradient = flat.scaled(reducer.result_of(piece), factor, parameter.dtype)
                    shard = reducer.shards[piece.parameter]
                    weight = shard.span(*piece[1:3]) if shard else flat.piece_of(parameter, piece)
                    pieces.append((piece, weight, gradient, states[piece]))
            update_pieces(optimizer, self._work_on(pieces), skip)
        self._updated = [] if state.mirrored else sorted(reducer.sums)

    def all_gather_parameters(self) -> None:
        """Those that aren't sharded."""
        reducer, comm, updated, self._updated = self.reducer, self.reducer.comm, self._updated, []
        reducer.release()
        tensors = []
        for index in (each for each in updated if not reducer.shards[each]):
            whole, cut = flat.in_memory_order(reducer.parameters[index]), reducer.cuts[index]
            tensors.append(moves.Runs(cut, moves.views(whole, cut[comm.rank]), whole))
        if tensors:
            moves.submit(comm, partial(moves.gather, comm, tensors, range(comm.size)))
            moves.join(comm)


def build_mirrors(
    shards: list[Shard], updater: Updater[Any] | None, optimizers: Sequence[Optimizer]
) -> None:
    """Every process calls this before a step. It does nothing where they are in place.

    There are none of weights that are updated whole, by their owner's own `step`.
    """
    cuts = {each: each.cut for each in shards}
    in_pieces = isinstance(updater, ShardedUpdater) and updater.can_cut(optimizers[0])
    if in_pieces and updater and not is_observed(optimizers[0]):
        reducer, state = updater.reducer, sharded_state(optimizers[0])
        cuts |= {k: cut for k, cut in zip(reducer.shards, reducer.cuts, strict=True) if k}
        if state is None or not state.mirrored:
            state = updater.own_state(optimizers[0], is_sharded=True)
        if state.owners is not reducer or not state.mirrored:
            mirrors.deal_state(state, reducer, reducer.mirrored)
    else:
        for shard in (each for optimizer in optimizers for each in shards_in(optimizer)):
            cuts.pop(shard, None)
    if shards:
        mirrors.deal_weights(cuts, shards[0].host.comm)


class _Owners:
    """For `ShardedState`: each parameter is one piece."""

    def __init__(self, shards: list[Shard], comm: Communicator) -> None:
        self.parameters, self.comm = [each.parameter for each in shards], comm
        self.signature, self._shards = signature(self.parameters), shards

    def pieces_of(self, rank: int | None) -> list[Piece]:
        owned = ((i, each) for i, each in enumerate(self._shards) if rank in (None, each.owner))
        return [Piece(index, 0, each.like.numel(), 0) for index, each in owned]


@contextmanager
def on_their_owners(shards: Iterable[Shard]) -> Iterator[None]:
    """In this block, each weight that is all here is an ordinary parameter."""
    with ExitStack() as stack:
        for shard in shards:
            if [len(each) for each in shard.runs] == [shard.like.numel()]:
                shard.materialize(shard.shaped(shard.runs[0]))
                stack.callback(shard.release)
        yield


@contextmanager
def _whole_state(optimizer: Optimizer, shards: list[Shard], comm: Communicator) -> Iterator[None]:
    """`optimizer.state` is an ordinary one in this block, with the owned parameters' entries."""
    state, owners = sharded_state(optimizer), _Owners(shards, comm)
    if (
        state is None
        or not isinstance(state.owners, _Owners)
        or state.owners.signature != owners.signature
    ):
        unshard(optimizer)
        state = ShardedState(optimizer, owners, True)
        if unshard not in compat.step_hooks(optimizer):
            optimizer.register_step_pre_hook(unshard)
    optimizer.state = whole = state.kept  # type: ignore[assignment]
    for piece, own in state.states.items():
        shard = shards[piece.parameter]
        whole[shard.parameter] = {
            key: value if key in SCALAR_KEYS or value is None else shard.shaped(value)
            for key, value in own.items()
        }
    try:
        yield
    finally:
        for piece, own in state.states.items():
            for key, value in whole.pop(shards[piece.parameter].parameter).items():
                is_kept = key in SCALAR_KEYS or value is None
                own[key] = value if is_kept else flat.in_memory_order(value)
        optimizer.state = state  # type: ignore[assignment]
