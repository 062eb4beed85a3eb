"""Shards a model, and brings it together again for the script."""

import weakref
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, contextmanager
from itertools import chain
from typing import Any

import torch
from torch import nn

from samestep.base import compat, partition
from samestep.base.codec import DTYPES
from samestep.base.digests import SHARD, entries_of, is_dense, word_sums
from samestep.base.errors import SamestepError
from samestep.parallel import flat
from samestep.parallel.sharded import filling, narrow
from samestep.parallel.sharded.filling import Stored, match
from samestep.parallel.sharded.gatherer import Gatherer
from samestep.parallel.sharded.shards import READER, Shard, shard_of, shards_of
from samestep.parallel.sharded.units import blocks_of, divide

# `shard` or `fill`.
Spread = Callable[[nn.Module, Gatherer, Any, Stored | None, int], None]


def require_shardable(model: Any) -> None:
    if torch.__version__ < "2.8":
        raise SamestepError(f"run.shard needs torch 2.8 or later, and this is {torch.__version__}.")
    if not isinstance(model, nn.Module) or not list(model.parameters()):
        raise SamestepError(
            f"run.shard needs a torch module that has parameters, not this {type(model).__name__}."
        )
    if shards_of(model):
        raise SamestepError(
            f"{shards_of(model)[0].name} is sharded already. Call run.shard once, on the whole "
            "model, and choose its parts with units=."
        )
    require_uncompiled(model)
    for name, each in model.named_parameters():
        is_plain = type(each) is nn.Parameter and (each.is_meta or compat.is_plain(each))
        if not (is_plain and each.is_floating_point() and each.dtype in DTYPES and is_dense(each)):
            raise SamestepError(
                f"{name} is a {type(each).__name__} of {each.dtype}, and run.shard takes only "
                "dense, real nn.Parameters. Give a lazy module its shapes first, and quantise none."
            )
    if flat.overlap([each for each in model.parameters() if not each.is_meta]):
        raise SamestepError(
            "Some of the model's parameters share memory, which run.shard would part. Tie them as "
            "`head.weight = embedding.weight`, and not through .data."
        )


def require_uncompiled(model: nn.Module) -> None:
    for name, module in model.named_modules(prefix="model"):
        if compat.is_compiled(module) or isinstance(module, nn.parallel.DistributedDataParallel):
            raise SamestepError(
                f"{name} is compiled, scripted or wrapped, which run.shard doesn't support. Use "
                "the plain model."
            )


def shard(
    model: nn.Module, gatherer: Gatherer, kinds: Any, stored: Stored | None, key: int
) -> None:
    """Every process calls this. What isn't `stored` is process 0's, or is drawn from `key`."""
    _spread(model, gatherer, blocks := blocks_of(model, kinds), stored, key)
    gatherer.add(divide(model, blocks), narrow.matrices_of(model))
    for module in model.modules():
        module.register_state_dict_post_hook(_gather_entries)


def fill(model: nn.Module, gatherer: Gatherer, kinds: Any, stored: Stored | None, key: int) -> None:
    """Gives the model the values that `shard` would, and leaves it whole."""
    _spread(model, gatherer, blocks_of(model, kinds), stored, key)
    for each in shards_of(model):
        each.materialize(each.gather())
        delattr(each.parameter, SHARD)


def _spread(
    model: nn.Module, gatherer: Gatherer, blocks: list[nn.Module], stored: Stored | None, key: int
) -> None:
    comm = gatherer.comm
    if stored is None:
        filling.require_no_lost_values(model)
    sources = {} if stored is None else match(model, stored, blocks, comm.rank == 0)
    tensors = dict(chain(model.named_parameters(), model.named_buffers()))
    blank = {name for name, each in tensors.items() if each.is_meta and name not in sources}
    _replace_immovable(model, comm.device)
    owners = partition.owners([each.numel() for each in model.parameters()], comm.size)
    for (name, parameter), owner in zip(model.named_parameters(), owners, strict=True):
        if not parameter.numel():
            parameter.data = parameter.data.to(comm.device)
            continue
        values, parameter.grad = tensors.pop(name).detach(), None
        made = Shard(name, parameter, gatherer, owner, values)
        if name in sources:
            made.load(sources[name])
        elif name not in blank:
            comm.broadcast([values])
            made.take(values)
    for name, buffer in model.named_buffers():
        buffer.data = buffer.data.to(comm.device)
        if (source := sources.get(name)) is not None:
            buffer.copy_(getattr(source, READER)(0, source.numel()).view(source.shape))
        elif name not in blank and buffer.layout is torch.strided:
            comm.broadcast([buffer])
    if blank:
        shards = {each for each in shards_of(model) if each.name in blank}
        buffers = [each for name, each in model.named_buffers() if name in blank]
        filling.initialise(model, gatherer, shards, buffers, key)


def _replace_immovable(model: nn.Module, device: torch.device) -> None:
    """A meta tensor can't be given memory on `device`, so another takes its place. Ties hold."""
    new: dict[torch.Tensor, torch.Tensor] = {}
    there = torch.empty(0, device=device)
    for module in model.modules():
        for name, old in [
            *compat.parameters_of(module).items(),
            *compat.buffers_of(module).items(),
        ]:
            if old is None or not (old.is_meta or not compat.can_take_data(old, there)):
                continue
            if old not in new:
                fill = torch.nan if old.is_floating_point() else 0
                one = torch.full((), fill, dtype=old.dtype, device=device).expand(old.shape)
                if isinstance(old, nn.Parameter):
                    new[old] = nn.Parameter(one, old.requires_grad)
                else:
                    new[old] = one.clone() if old.is_meta else old.to(device)
            setattr(module, name, new[old])


# For each state dict that is being made, the entries so far. Tied weights share one.
_GATHERED: dict[int, dict[Shard, torch.Tensor]] = {}


def _gather_entries(module: nn.Module, state: dict[str, Any], prefix: str, _: Any) -> None:
    for name, parameter in compat.parameters_of(module).items():
        entry = state.get(prefix + name)
        if entry is not parameter and (made := shard_of(entry)):
            if id(state) not in _GATHERED:
                _GATHERED[id(state)] = {}
                weakref.finalize(state, _GATHERED.pop, id(state))
            if made not in (known := _GATHERED[id(state)]):
                known[made] = made.whole().cpu()
            state[prefix + name] = known[made]


def outline(model: nn.Module) -> dict[str, Any]:
    """The state dict, with a tensor on the meta device for each sharded weight. It gathers none."""
    state = entries_of(model)
    state.update({key: made.like for key, each in state.items() if (made := shard_of(each))})
    return state


def sharded_names(model: nn.Module) -> set[str]:
    return {k for k, each in model.named_parameters(remove_duplicate=False) if shard_of(each)}


@contextmanager
def gathered(wanted: Iterable[Shard]) -> Iterator[None]:
    """Every process enters this block, and has these weights whole. Edits are kept."""
    if not (shards := [each for each in wanted if not each.users]):
        yield
        return
    host = shards[0].host
    host.together(f"gather {shards[0].name}")

    def sums() -> list[int]:
        found: list[int] = word_sums([each.parameter for each in shards], host.comm.device).tolist()
        return found

    with ExitStack() as stack:
        for each in shards:
            each.materialize(each.gather())
            stack.callback(each.release)
        before = sums()
        try:
            yield
        finally:
            for each, old, new in zip(shards, before, after := sums(), strict=True):
                _keep(each, is_edited=old != new)
        everyone = host.comm.payloads("the end of run.gathered", after)
        for each, *theirs in zip(shards, *everyone, strict=True):
            if len(set(theirs)) > 1:
                raise SamestepError(
                    f"Under run.gathered, {each.name} came to differ between the processes. Make "
                    "the same edit on every process."
                )


def _keep(shard: Shard, is_edited: bool) -> None:
    if (shard.parameter.shape, shard.parameter.dtype) != (shard.like.shape, shard.like.dtype):
        raise SamestepError(
            f"{shard.name} is sharded, so it can't get another shape or dtype. Resize or cast the "
            "model before run.shard."
        )
    shard.take(shard.parameter)
    if is_edited:
        shard.note_edit()
