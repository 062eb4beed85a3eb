"""Proves that a framework has loaded all that it saved.

A front keeps a checksum of each weight and of each tensor of optimizer state in its checkpoint,
and compares them after the load, whatever the framework did in between.
"""

import hashlib
from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
from torch.optim import Optimizer

from samestep.base import compat
from samestep.base.digests import SHARD, bytes_of, condensed, flat_bytes
from samestep.base.errors import SamestepError
from samestep.checkpoint.entries import undo_casts

# By name: "dtype shape:hash".
Checksums = dict[str, str]


def of(state: Any, name: str = "") -> Checksums:
    """Of the tensors in nested dicts and lists. If any is sharded, every process calls this."""
    if isinstance(state, torch.Tensor):
        tensor = shard.whole() if (shard := getattr(state, SHARD, None)) else state
        if torch.nn.parameter.is_lazy(tensor) or not compat.is_plain(tensor):
            return {}
        total = hashlib.sha256(bytes_of(condensed(flat_bytes(tensor)))).hexdigest()[:16]
        return {compat.plain_name(name): f"{tensor.dtype} {list(tensor.shape)}:{total}"}
    if not isinstance(state, Mapping | list | tuple):
        return {}
    found: Checksums = {}
    for key, value in state.items() if isinstance(state, Mapping) else enumerate(state):
        found |= of(value, f"{name}.{key}" if name else str(key))
    return found


def of_optimizers(optimizers: Sequence[Optimizer]) -> Checksums:
    return of([each.state_dict().get("state") for each in optimizers], "optimizer")


def _form(checksum: str) -> str:
    return checksum.partition(":")[0]


def recast(saved: Checksums, now: Checksums) -> list[str]:
    """Those to which the script has given another dtype or shape, and which so can't be equal."""
    return [name for name in saved if name in now and _form(saved[name]) != _form(now[name])]


def differing(saved: Checksums, now: Checksums) -> list[str]:
    others = set(recast(saved, now))
    return [name for name in saved if name not in others and saved[name] != now.get(name)]


def refuse(names: list[str], checkpoint: object, fix: str) -> None:
    if names:
        more = f" and {len(names) - 3} more" * (len(names) > 3)
        raise SamestepError(
            f"After loading {checkpoint}, {len(names)} tensor(s) aren't as they were saved: "
            f"{', '.join(names[:3])}{more}. The file is damaged or edited, or the script leaves "
            f"these out when it saves or loads. Mend that, or use an earlier checkpoint. {fix}"
        )


@contextmanager
def keeping_dtypes(optimizers: Sequence[Optimizer]) -> Iterator[None]:
    """A state dict that is loaded in this block isn't cast to the dtypes of the weights."""
    given: dict[Optimizer, dict[str, Any]] = {}
    with ExitStack() as hooks:
        for each in optimizers:
            # A wrapper that hasn't called Optimizer.__init__ takes no hooks.
            if compat.takes_load_hooks(each):
                hooks.enter_context(each.register_load_state_dict_pre_hook(given.__setitem__))
        yield
    for optimizer, saved in given.items():
        undo_casts(optimizer, saved)
