"""Deals a checkpoint's large tensors out to the processes, which write their shares side by side.

A *source* is a parameter, or one entry of an optimizer's state for it. It is stored as runs of its
elements in memory order, in *parts*: files of a bounded size, which any process count can read.
"""

import zlib
from collections.abc import Iterator
from typing import Any, NamedTuple

import torch

from samestep.base import compat
from samestep.base.codec import DTYPES
from samestep.base.digests import is_dense
from samestep.base.errors import SamestepError
from samestep.parallel.flat import in_memory_order
from samestep.parallel.kernels import SCALAR_KEYS
from samestep.parallel.sharded.shards import Shard, shard_of
from samestep.parallel.state import ShardedState, WholeState, sharded_state
from samestep.state.tracked import Tracked

# Below these sizes, all that changes and all that is frozen go into the main process's one file.
LEAST_BYTES, LEAST_FROZEN_BYTES = 4 << 20, 1 << 20
# A part is what a direct write holds in memory, and what goes to an object store in one request.
PART_BYTES = 64 << 20
_LEAST_TENSOR_BYTES = 4096

# By "SOURCE@FIRST ELEMENT", flat views of the live tensors.
Runs = dict[str, torch.Tensor]
NamedRun = tuple[str, torch.Tensor]


class PartFile(NamedTuple):
    runs: Runs
    # It is named by its content, so that checkpoints share it for as long as that stays.
    is_frozen: bool


class Shares(NamedTuple):
    mine: list[PartFile]
    # The sources, by `identity` of the tensors in a state dict; and the optimizers that are in it.
    sources: dict[Any, str]
    spread: set[str]


def identity(tensor: torch.Tensor) -> Any:
    if tensor.layout is not torch.strided:
        return None
    form = tensor.storage_offset(), tensor.shape, tensor.stride(), tensor.dtype
    return compat.storage_id(tensor), *form


def _can_spread(value: Any) -> bool:
    is_plain = isinstance(value, torch.Tensor) and compat.is_plain(value)
    return (
        is_plain
        and value.dtype in DTYPES
        and value.nbytes >= _LEAST_TENSOR_BYTES
        and is_dense(value)
    )


def _whole_runs(tensors: dict[str, torch.Tensor], most: int) -> Iterator[NamedRun]:
    for source, tensor in tensors.items():
        yield from _bounded(source, 0, in_memory_order(tensor), most)


def _bounded(source: str, first: int, flat: torch.Tensor, most: int) -> Iterator[NamedRun]:
    for start in range(0, len(flat), length := most // flat.itemsize):
        yield f"{source}@{first + start}", flat[start : start + length]


def _shard_runs(
    shards: dict[str, Shard], rank: int, is_frozen: bool, most: int
) -> Iterator[NamedRun]:
    for source, shard in shards.items():
        if shard.parameter.requires_grad != is_frozen:
            for run, values in zip(shard.cut[rank], shard.runs, strict=True):
                yield from _bounded(source, run.start, values, most)


def _packed(runs: Iterator[NamedRun], most: int) -> list[Runs]:
    parts: list[Runs] = []
    size = most
    for name, values in runs:
        if size + values.nbytes > most:
            parts.append({})
            size = 0
        parts[-1][name], size = values, size + values.nbytes
    return parts


def _source(optimizer: str, parameter: int, key: str) -> str:
    return f"{optimizer}:{parameter}:{key}"


def _piece_runs(name: str, shards: ShardedState, most: int) -> Iterator[NamedRun]:
    for piece, state in shards.states.items():
        for key, values in state.items():
            if key not in SCALAR_KEYS and values is not None:
                yield from _bounded(_source(name, piece.parameter, key), piece.start, values, most)


def plan(tracked: Tracked, outlines: dict[str, WholeState], lanes: int) -> Shares | None:
    """Every process calls this. `outlines` has the states that are in pieces, without values."""
    comm, replicated, frozen = tracked.comm, dict[str, torch.Tensor](), dict[str, torch.Tensor]()
    unique = {identity(p): (name, p) for name, p in tracked.parameters().items() if _can_spread(p)}
    for name, parameter in unique.values():
        (replicated if parameter.requires_grad else frozen)[name] = parameter
    by_shard = {shard: k for k, p in tracked.parameters().items() if (shard := shard_of(p))}
    sharded = {name: shard for shard, name in by_shard.items()}
    in_pieces: dict[str, ShardedState] = {}
    outlined: dict[str, torch.Tensor] = {}
    for name, optimizer in tracked.optimizers().items():
        if (shards := sharded_state(optimizer)) is None:
            # The order of `optimizer.state` is that in which this process has looked at it.
            parameters = (each for group in optimizer.param_groups for each in group["params"])
            for index, state in enumerate(map(optimizer.state.get, parameters)):
                entries = state.items() if isinstance(state, dict) else ()
                replicated |= {_source(name, index, k): v for k, v in entries if _can_spread(v)}
        elif not any(each.is_complex() for each in shards.owners.parameters):
            in_pieces[name] = shards
            for index, parameter in enumerate(shards.owners.parameters):
                entries = outlines[name].get(parameter, {}).items()
                metas = ((k, v) for k, v in entries if torch.is_tensor(v) and v.is_meta)
                outlined |= {_source(name, index, key): value for key, value in metas}
    if sum(each.nbytes for each in (*replicated.values(), *outlined.values())) < LEAST_BYTES:
        replicated, in_pieces, outlined = {}, {}, {}
    if sum(each.nbytes for each in frozen.values()) < LEAST_FROZEN_BYTES:
        frozen = {}
    sources = {**replicated, **outlined, **frozen, **{k: v.like for k, v in sharded.items()}}
    listing = [*((name, each.shape, each.dtype) for name, each in sources.items()), *frozen]
    # A script may have frozen a layer, or stepped an optimizer, on one process alone.
    differs = len(set(comm.payloads("save", zlib.crc32(repr(listing).encode())))) > 1
    if differs and sharded:
        raise SamestepError(
            "The processes differ in which parameters are frozen, or in which have an optimizer's "
            "state, so a sharded model can't be saved. Do either on every process."
        )
    if differs or not sources:
        return None

    # What every process holds is cut by the lanes, so its parts are the same on any count.
    total = sum(each.nbytes for each in sources.values())
    most = min(PART_BYTES, max(1 << 20, total // (2 * lanes) // 64 * 64))
    common = [PartFile(runs, False) for runs in _packed(_whole_runs(replicated, most), most)]
    own: list[PartFile] = []
    for is_frozen in (False, True):
        packed = _packed(_shard_runs(sharded, comm.rank, is_frozen, most), most)
        own += [PartFile(runs, is_frozen) for runs in packed]
    for name, shards in in_pieces.items():
        parts = [PartFile(runs, False) for runs in _packed(_piece_runs(name, shards, most), most)]
        (own if shards.is_sharded else common).extend(parts)
    common += [
        PartFile(runs, True) for runs in _packed(_whole_runs(frozen, PART_BYTES), PART_BYTES)
    ]
    by_identity = {identity(tensor): name for name, tensor in sources.items()}
    return Shares(own + common[comm.rank :: comm.size], by_identity, set(in_pieces))
