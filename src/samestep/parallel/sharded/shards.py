"""One parameter, of which each process holds some runs.

The parameter stays the same object, so optimizers, ties and hooks hold. While its values aren't
here, its class is `Absent`, which hears of every use. What gets past that, such as TorchScript,
finds a stand-in that can't be read.
"""

import weakref
from collections.abc import Callable, Iterable
from functools import cache, partial
from typing import Any, Protocol

import torch
from torch import nn

from samestep.base import compat
from samestep.base.digests import SHARD, word_sums
from samestep.base.errors import SamestepError
from samestep.base.nests import leaves
from samestep.comm.communicator import Communicator
from samestep.parallel import flat
from samestep.parallel.sharded import moves
from samestep.parallel.sharded.moves import Cut

# A tensor without values may carry, under this name, a function that reads elements start to stop.
READER = "samestep_reader"
Read = Callable[[int, int], torch.Tensor]


class Host(Protocol):
    """What a shard needs of the `Gatherer`."""

    comm: Communicator
    has_ended: bool
    on_use: Callable[["Shard"], None] | None

    @property
    def gathers_on_use(self) -> bool: ...
    def use(self, func: Any, args: Any, kwargs: Any, shards: list["Shard"]) -> Any: ...
    def together(self, what: str) -> object: ...


class Shard:
    def __init__(
        self, name: str, parameter: torch.Tensor, host: Host, owner: int, like: torch.Tensor
    ) -> None:
        """`owner` is the process that updates it whole, and `like` has its order in memory."""
        self.name, self.parameter, self.host, self.owner = name, parameter, host, owner
        self._comm = comm = host.comm
        self.like = torch.empty_like(like, device="meta")
        self.nothing = torch.empty(0, dtype=parameter.dtype, device=comm.device)
        self.cut = moves.even(parameter.numel(), comm.size)
        self.runs = [self.nothing.new_empty(len(run)) for run in self.cut[comm.rank]]
        # By rank, the other processes' runs that each keeps a copy of; and those that are here.
        self.mirror_cut: Cut = []
        self.mirror_runs: list[torch.Tensor] = []
        # How often the script has given it other values, and how many users it is whole for.
        self.edits = self.users = 0
        self.unit: Any = None  # the gatherer's
        fill = torch.nan if parameter.is_floating_point() else 0
        self.stand_in = self.nothing.new_full((), fill).expand(parameter.shape)
        _forbid_reading(self)
        setattr(parameter, SHARD, self)
        self._leave()

    def __reduce__(self) -> tuple[Any, ...]:
        """A copy of the gathered parameter is an ordinary one."""
        return type(None), ()

    def materialize(self, whole: torch.Tensor, read_only: bool = False) -> None:
        """Until `go`, the parameter is an ordinary one with these values."""
        self.users += 1
        if self.users == 1:
            self.parameter.__class__ = nn.Parameter
            self.parameter.data = whole
            self.parameter.__class__ = _ReadOnly if read_only else nn.Parameter

    def release(self) -> None:
        self.users -= 1
        if not self.users:
            self._leave()

    def _leave(self) -> None:
        self.parameter.__class__ = nn.Parameter
        self.parameter.data = self.stand_in
        self.parameter.__class__ = Absent

    def handle(self) -> torch.Tensor:
        """What `detach` and `.data` give. What gets past `Absent` finds no numbers in it."""
        made = nn.Parameter(self.like, requires_grad=False)
        setattr(made, SHARD, self)
        made.__class__ = Absent
        return made

    def shaped(self, values: torch.Tensor) -> torch.Tensor:
        return values.as_strided(self.like.shape, self.like.stride())

    def empty(self, dtype: torch.dtype | None = None) -> torch.Tensor:
        with torch.inference_mode(False):  # or it couldn't be a parameter's data
            return torch.empty_like(self.like, dtype=dtype, device=self._comm.device)

    def for_a_gather(self, whole: torch.Tensor | None, dtype: torch.dtype) -> moves.Runs:
        """With its values in `dtype`, and `whole` for their target."""
        target = None if whole is None else flat.in_memory_order(whole)
        return moves.Runs(self.cut, [each.to(dtype) for each in self.runs], target)

    def gather(self, takers: Iterable[int] | None = None) -> torch.Tensor:
        """Every process calls this. All get the values; or the `takers` do, and the rest `like`."""
        takers = range(self._comm.size) if takers is None else list(takers)
        whole = self.empty() if self._comm.rank in takers else None
        runs = self.for_a_gather(whole, self.like.dtype)
        moves.submit(self._comm, partial(moves.gather, self._comm, [runs], takers))
        moves.join(self._comm)
        return self.like if whole is None else whole

    def whole(self) -> torch.Tensor:
        """For the script, whose other processes may fail to ask for it too."""
        if self.users:
            return self.parameter.detach()
        self.host.together(f"read {self.name}")
        return self.gather()

    def recut(self, cut: Cut) -> None:
        """Every process calls this."""
        if cut != self.cut:
            whole = self.gather(rank for rank, runs in enumerate(cut) if runs)
            self.cut, self.runs = cut, []
            self.drop_mirrors()
            mine = moves.views(flat.in_memory_order(whole), cut[self._comm.rank])
            self.runs = [each.clone() for each in mine]

    def drop_mirrors(self) -> None:
        self.mirror_cut, self.mirror_runs = [], []

    def _held(self) -> tuple[list[range], list[torch.Tensor]]:
        rank = self._comm.rank
        runs = self.cut[rank] + (self.mirror_cut[rank] if self.mirror_cut else [])
        return runs, self.runs + self.mirror_runs

    def span(self, start: int, stop: int) -> torch.Tensor:
        return moves.span(*self._held(), start, stop)

    def fill(self, read: Read) -> None:
        for run, values in zip(*self._held(), strict=True):
            values.copy_(read(run.start, run.stop))

    def take(self, whole: torch.Tensor) -> None:
        """Keeps this process's runs."""
        values = flat.in_memory_order(flat.laid_out_like(whole.detach(), self.like))
        self.fill(lambda start, stop: values[start:stop])

    def note_edit(self) -> None:
        self.edits += 1
        torch.autograd.graph.increment_version(self.parameter)

    def load(self, source: torch.Tensor) -> None:
        """`parameter.copy_(source)`, as in `load_state_dict`."""
        if (read := getattr(source, READER, None)) is None:
            self.take(source.expand(self.like.shape))
        elif source.stride() == self.like.stride():
            self.fill(read)
        else:
            self.take(read(0, source.numel()).as_strided(source.shape, source.stride()))
        self.note_edit()

    def absent(self, use: str) -> SamestepError:
        if self.host.has_ended:
            return ended(f"use {self.name}")
        return SamestepError(
            f"{self.name} is spread over the processes by run.shard, so `{use}` has no values to "
            "work on here. On every process, put the code under `with run.gathered(module):` to "
            "read or edit a module's weights, or call model.state_dict() for a copy of all."
        )

    def written(self) -> SamestepError:
        return SamestepError(
            f"{self.name} was changed in place while the model ran. It is sharded, so that would "
            "be lost. Edit it between steps, under `with run.gathered(module):`, or make it a "
            "buffer."
        )


_by_stand_in = weakref.WeakValueDictionary[int, Shard]()


def _forbid_reading(shard: Shard) -> None:
    _guard()
    _by_stand_in[compat.storage_id(shard.stand_in)] = shard
    compat.make_unreadable(shard.stand_in)


@cache
def _guard() -> object:
    def check(storage: int) -> None:
        if shard := _by_stand_in.get(storage):
            raise SamestepError(
                f"{shard.name} is spread over the processes by run.shard, and was passed to "
                "something that can't gather it, such as torch.tensor, `other.data =` or "
                "TorchScript. In fn, pass weight.clone(). Elsewhere use "
                "`with run.gathered(module):`."
            )

    return compat.guard_unreadable(check)


def ended(what: str) -> SamestepError:
    return SamestepError(
        f"The script can't {what}: the weights were spread over a run that has ended. Do that "
        "while the run is open, or use samestep.load or `samestep export`."
    )


def shard_of(tensor: object) -> Shard | None:
    return getattr(tensor, SHARD, None)


def shards_of(module: nn.Module) -> list[Shard]:
    return [shard for each in module.parameters() if (shard := shard_of(each))]


def signs_of(parameters: Iterable[torch.Tensor], device: torch.device) -> torch.Tensor:
    """What is equal on all processes if they have made the same edits. Shards count theirs."""
    pairs = ((each, shard_of(each)) for each in parameters)
    return word_sums([torch.tensor(s.edits, device="cpu") if s else p for p, s in pairs], device)


# What needs no values, and can be asked of the stand-in; and what its strides would get wrong.
_NAMES = """shape size dim ndim ndimension numel nelement __len__ nbytes itemsize element_size dtype
is_floating_point is_complex is_signed device get_device layout names is_cpu is_cuda is_meta is_mps
is_xla is_xpu is_mtia is_sparse is_sparse_csr is_nested is_quantized is_mkldnn is_conj
is_inference is_leaf requires_grad requires_grad_ retains_grad grad grad_fn grad_dtype register_hook
register_post_accumulate_grad_hook __hash__ __dir__"""
_OF_FORM = frozenset(_NAMES.split()).union(compat.TENSOR_BOOKKEEPING)
_FACTORIES = frozenset(f"{e}_like" for e in ("zeros", "ones", "empty", "full", "rand", "randn"))
_OF_LAYOUT = frozenset({"stride", "is_contiguous", "dim_order", "is_neg"})
_NEW = frozenset({"new_zeros", "new_ones", "new_empty", "new_full"})
_CASTS = frozenset({"to", "cpu", "cuda", "float", "double", "half", "bfloat16"})


class _ReadOnly(nn.Parameter):
    """A sharded parameter while its unit runs. A write through `.data` counts in its version."""

    @property
    def data(self) -> torch.Tensor:
        return self.detach()

    @data.setter
    def data(self, values: torch.Tensor) -> None:
        if not values.is_set_to(self):
            raise getattr(self, SHARD).written()


class Absent(nn.Parameter):
    """A sharded parameter whose values aren't here."""

    is_absent = True

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs, name = kwargs or {}, getattr(func, "__name__", "")
        if is_property := name in ("__get__", "__set__"):
            name = getattr(func.__self__, "__name__", name)
        first = shard_of(args[0]) if args else None
        if first and name in _OF_FORM:
            subject = args[0] if args[0] is first.parameter else first.stand_in
            with compat.without_subclasses():
                return func(subject, *args[1:], **kwargs)
        if name in compat.TENSOR_BOOKKEEPING:
            with compat.without_subclasses():
                return func(*args, **kwargs)
        if first and name in _OF_LAYOUT:
            return func(first.like, *args[1:], **kwargs)
        if first and name in _NEW:
            return func(first.nothing, *args[1:], **kwargs)
        if first and name in _FACTORIES:
            return func(first.like, *args[1:], **{"device": first.nothing.device, **kwargs})
        found = leaves([args, kwargs], lambda each: isinstance(each, Absent))
        shards: list[Shard] = [getattr(each, SHARD) for each in found]
        is_set = is_property and len(args) > 1
        if first and is_set and shard_of(args[1]) is first:
            return None  # `module.to` has found nothing to change
        if (host := shards[0].host).gathers_on_use:
            if name == "data" and host.on_use is None:  # as `_ReadOnly` has it
                func = _ReadOnly.data.__set__ if is_set else torch.Tensor.detach  # type: ignore[attr-defined]
            return host.use(func, args, kwargs, shards)
        if first and name in ("detach", "data") and not is_set:
            return first.handle()
        if first and name == "copy_" and shard_of(args[1]) in (None, first):
            if not shard_of(args[1]):
                first.load(args[1])
            return args[0]
        if first and name in _CASTS:
            probe = first.nothing.view(0, *[1] * (first.like.dim() - 1))
            if func(probe, *args[1:], **kwargs) is probe:
                return args[0]
            raise SamestepError(
                f"{first.name} is sharded, so it can't be moved or cast. Call model.{name}(...) "
                "above run.shard, which itself puts the model on run.device."
            )
        raise shards[0].absent(name)

    def __repr__(self, *, tensor_contents: Any = None) -> str:  # type: ignore[override]
        return f"Sharded parameter of shape {list(self.shape)}, {self.dtype}"

    def __deepcopy__(self, memo: Any) -> Any:
        raise getattr(self, SHARD).absent("copy.deepcopy")

    def __reduce_ex__(self, protocol: Any) -> Any:
        raise getattr(self, SHARD).absent("torch.save")
