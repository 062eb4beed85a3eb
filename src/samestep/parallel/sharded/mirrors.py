"""Under `--min-processes`, a second copy of each process's share of weights and optimizer state.

The process that keeps a mirror gets the summed gradient for it, and makes the same update. So a
step sends one more share of the gradient, and no state.
"""

from collections.abc import Iterable, Sequence
from functools import partial
from itertools import chain
from typing import Any, TypeVar

import torch

from samestep.comm import values
from samestep.comm.communicator import Communicator
from samestep.parallel.kernels import SCALAR_KEYS, State
from samestep.parallel.layout import Piece
from samestep.parallel.sharded import moves
from samestep.parallel.sharded.moves import Cut, Tensors
from samestep.parallel.sharded.shards import Shard
from samestep.parallel.state import Owners, ShardedState

T = TypeVar("T")


def mirrored(own: Sequence[Sequence[T]], hosts: Sequence[range]) -> list[list[T]]:
    """By rank, what it mirrors: what a process of the host before it owns, or the one before it."""
    groups = hosts if len(hosts) > 1 else [range(rank, rank + 1) for rank in hosts[0]]
    found: list[list[T]] = [[] for _ in own]
    for group, keepers in zip(groups, [*groups[1:], groups[0]], strict=True):
        for rank in group if keepers != group else ():
            found[keepers[(rank - group.start) % len(keepers)]] += own[rank]
    return found


def swap(comm: Communicator, outputs: list[Tensors], sources: list[Tensors]) -> None:
    moves.submit(comm, partial(moves.swap, comm, outputs, sources))
    moves.join(comm)


# Building them. What a process holds is replaced only when all have what they are to hold.


def deal_weights(cuts: dict[Shard, Cut], comm: Communicator) -> None:
    """Every process calls this. Each shard gets that cut, and its mirrors."""
    me, ranks = comm.rank, range(comm.size)
    outputs: list[Tensors] = [[] for _ in ranks]
    sources: list[Tensors] = [[] for _ in ranks]
    dealt = []
    for shard, cut in cuts.items():
        copies = mirrored(cut, comm.hosts)
        if (shard.cut, shard.mirror_cut) == (cut, copies):
            continue
        wanted = [own + more for own, more in zip(cut, copies, strict=True)]
        new = [shard.nothing.new_empty(len(run)) for run in wanted[me]]
        for rank in ranks:
            outputs[rank] += [each for _, each in _overlaps(wanted[me], new, shard.cut[rank])]
            held = _overlaps(shard.cut[me], shard.runs, wanted[rank])
            sources[rank] += [each for _, each in sorted(held, key=lambda pair: pair[0][::-1])]
        dealt.append((shard, cut, copies, new))
    if dealt:
        comm.all_gather("the mirrors")  # a transfer may be queued only when all have come
        swap(comm, outputs, sources)
        comm.attempts.agree()
    for shard, cut, copies, new in dealt:
        shard.cut, shard.runs = cut, new[: len(cut[me])]
        shard.mirror_cut, shard.mirror_runs = copies, new[len(cut[me]) :]


def _overlaps(
    runs: Sequence[range], held: Tensors, others: Sequence[range]
) -> list[tuple[tuple[int, int], torch.Tensor]]:
    """The parts of `held` that lie in `others` too, each with the positions of its two runs."""
    found = []
    for at, (run, tensor) in enumerate(zip(runs, held, strict=True)):
        for other_at, other in enumerate(others):
            start, stop = max(run.start, other.start), min(run.stop, other.stop)
            if start < stop:
                found.append(((at, other_at), tensor[start - run.start : stop - run.start]))
    return found


def deal_state(state: ShardedState, owners: Owners, copies: list[list[Piece]]) -> None:
    """Every process calls this. The pieces go to their new `owners`, and are mirrored."""
    comm, me, ranks = owners.comm, owners.comm.rank, range(owners.comm.size)
    wanted = [owners.pieces_of(rank) + copies[rank] for rank in ranks]
    outlines = {tuple(piece): _outline(each) for piece, each in state.states.items()}
    known = {
        Piece(*piece): (rank, outline)
        for rank, theirs in enumerate(values.gather(comm, [*outlines.items()], "the mirrors"))
        for piece, outline in theirs
    }
    outputs: list[Tensors] = [[] for _ in ranks]
    new: dict[Piece, State] = {}
    for piece in wanted[me]:
        rank, outline = known[piece]
        new[piece] = dict(outline)
        for key in _large(outline):
            new[piece][key] = outline[key].new_empty(piece.stop - piece.start, device=comm.device)
            outputs[rank].append(new[piece][key])
    held = [[state.states[piece] for piece in some if piece in state.states] for some in wanted]
    swap(comm, outputs, [[each[key] for each in some for key in _large(each)] for some in held])
    comm.attempts.agree()
    state.mirrors = {piece: new.pop(piece) for piece in copies[me]}
    state.owners, state.states, state.mirrored = owners, new, copies


def _large(state: State) -> list[str]:
    return [key for key, value in state.items() if key not in SCALAR_KEYS and value is not None]


def _outline(state: State) -> State:
    """With its numbers, and an empty tensor for each large one."""
    return state | {key: state[key].new_empty(0, device="cpu") for key in _large(state)}


# Using them. `kept` has the old ranks of the processes that are left.


class _Heirs:
    """Owners after a loss, until the next step deals the pieces out evenly."""

    def __init__(self, before: Owners, pieces: list[list[Piece]]) -> None:
        self.parameters, self.signature, self.comm = (
            before.parameters,
            before.signature,
            before.comm,
        )
        self._pieces = pieces

    def pieces_of(self, rank: int | None) -> list[Piece]:
        return sorted(chain(*self._pieces)) if rank is None else self._pieces[rank]


def inherit(
    shards: Iterable[Shard], states: Iterable[ShardedState], kept: list[int], me: int, size: int
) -> bool:
    """Of `size` processes' shares, the lost ones go to their mirrors. False if one has none."""
    for shard in shards:
        if not (found := _inherited(shard.cut, shard.mirror_cut, kept)):
            return False
        held = dict(zip(shard.cut[kept[me]], shard.runs, strict=True))
        if shard.mirror_cut:
            held |= zip(shard.mirror_cut[kept[me]], shard.mirror_runs, strict=True)
        shard.cut, shard.mirror_cut = found
        shard.runs, shard.mirror_runs = ([held[run] for run in each[me]] for each in found)
        shard.owner %= len(kept)
    for state in states:
        own = [state.owners.pieces_of(rank) for rank in range(size)]
        if not (pieces := _inherited(own, state.mirrored, kept)):
            return False
        states_held = state.states | state.mirrors
        state.owners, state.mirrored = _Heirs(state.owners, pieces[0]), pieces[1]
        state.states, state.mirrors = ({k: states_held[k] for k in each[me]} for each in pieces)
    return True


def _inherited(
    own: list[list[Any]], copies: list[list[Any]], kept: list[int]
) -> tuple[list[list[Any]], list[list[Any]]] | None:
    """By new rank, what it then owns and mirrors."""
    orphans = {each for rank, items in enumerate(own) if rank not in kept for each in items}
    owned, still = [], []
    for rank in kept:
        theirs = copies[rank] if copies else []
        owned.append(own[rank] + [each for each in theirs if each in orphans])
        still.append([each for each in theirs if each not in orphans])
        orphans.difference_update(theirs)
    return None if orphans else (owned, still)
