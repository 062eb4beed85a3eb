"""Under autocast a matrix is gathered in 16 bits, which are those that autocast would make."""

from typing import Any, NoReturn

import torch
import torch.nn.functional as F
from torch import nn
from torch.autograd.graph import saved_tensors_hooks

from samestep.base.errors import SamestepError
from samestep.parallel.sharded.shards import Shard, shard_of

_CONVOLUTIONS = nn.Conv1d, nn.Conv2d, nn.Conv3d
# Autocast casts all their operands on any device.
_OPERATIONS = frozenset(
    {F.linear, torch.addmm, torch.mm, torch.Tensor.mm}
    | {torch.matmul, torch.Tensor.matmul, torch.Tensor.__matmul__}
    | {getattr(F, f"{kind}{n}d") for kind in ("conv", "conv_transpose") for n in "123"}
)
_NODES_OF_AN_OPERATION = 10
_EXPLICIT_CASTS = frozenset({"to", "type", "type_as", "half", "bfloat16"})


def matrices_of(model: nn.Module) -> set[Shard]:
    """A guess that affects speed alone: any other use of these gathers all 32 bits."""
    found: dict[bool, set[Shard]] = {True: set(), False: set()}
    for module in model.modules():
        # Conv1D is GPT-2's linear layer.
        is_product = (
            type(module) in (nn.Linear, *_CONVOLUTIONS) or type(module).__name__ == "Conv1D"
        )
        for name, parameter in module.named_parameters(recurse=False):
            if shard := shard_of(parameter):
                found[is_product and name == "weight" and parameter.dtype is torch.float].add(shard)
    return found[True] - found[False]


def dtype_now(device: torch.device) -> str:
    """Autocast's, or "" where that is off."""
    if not torch.is_autocast_enabled(device.type):
        return ""
    return str(torch.get_autocast_dtype(device.type)).removeprefix("torch.")


def is_cast_by(func: Any) -> bool:
    return func in _OPERATIONS


class Casts:
    """A lane's record of what autocast's cache would hold.

    Autocast casts a weight once, and all uses add up their gradients at that cast, in 16 bits. Here
    the values come and go, so the uses meet at a tensor that has the cast's place but no memory.
    """

    def __init__(self) -> None:
        self._probe: torch.Tensor | None = None
        self._age: object = None
        # None for a matrix that autocast has cast by itself.
        self._by_shard: dict[Shard, torch.Tensor | None] = {}

    def _cached(self) -> dict[Shard, torch.Tensor | None]:
        """The cast of a weight of our own shows whether autocast has emptied its cache since."""
        if self._probe is None:
            self._probe = torch.zeros(1, 1, dtype=torch.float, device="cpu", requires_grad=True)
        with torch.autocast("cpu", torch.bfloat16), saved_tensors_hooks(id, _never_needed):
            product = torch.mm(self._probe, self._probe).grad_fn
        assert product
        if (age := product.next_functions[0][0]) is not self._age:
            self._age, self._by_shard = age, {}
        return self._by_shard

    def of(self, shard: Shard, values: torch.Tensor) -> torch.Tensor:
        """`values`, as autocast's cast of the weight."""
        if not _has_gradient(shard):
            return values
        if shard not in (cached := self._cached()):
            cached[shard] = _Cast.apply(shard.parameter, values.dtype)  # type: ignore[no-untyped-call]
        if cached[shard] is None:
            raise _cast_twice(shard)
        used: torch.Tensor = _Use.apply(cached[shard], [values])  # type: ignore[no-untyped-call]
        return used

    def note_result(self, shard: Shard, func: Any, result: Any) -> None:
        """Of an operation that got the matrix itself in 32 bits, under autocast."""
        if not _has_gradient(shard) or getattr(func, "__name__", "") in _EXPLICIT_CASTS:
            return
        if _has_cast(result, shard.parameter) and self._cached().setdefault(shard) is not None:
            raise _cast_twice(shard)


def _has_cast(result: Any, parameter: torch.Tensor) -> bool:
    """Whether the last few nodes of its graph have a cast of `parameter` itself."""
    nodes = {getattr(result, "grad_fn", None)}
    for _ in range(_NODES_OF_AN_OPERATION):
        edges = [(node, below) for node in nodes if node for below, _ in node.next_functions]
        for node, below in edges:
            if getattr(below, "variable", None) is parameter and "ToCopy" in node.name():
                return True
        nodes = {below for _, below in edges}
    return False


def _has_gradient(shard: Shard) -> bool:
    return torch.is_grad_enabled() and shard.parameter.requires_grad


def _never_needed(_: object) -> NoReturn:
    raise AssertionError("The probe has no backward pass.")


def _cast_twice(shard: Shard) -> SamestepError:
    return SamestepError(
        f"Under autocast, {shard.name} is used both by its layer and directly by another "
        "operation, and run.shard would round its gradient otherwise than an unsharded run does. "
        "Write that operation with F.linear or `@`, or give it weight.clone()."
    )


class _Cast(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, parameter: torch.Tensor, dtype: torch.dtype) -> torch.Tensor:
        return torch.empty((), dtype=dtype, device=parameter.device).expand(parameter.shape)

    @staticmethod
    def backward(ctx: Any, gradient: torch.Tensor) -> tuple[torch.Tensor, None]:
        return gradient.float(), None


class _Use(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, cast: torch.Tensor, values: list[torch.Tensor]) -> torch.Tensor:
        return values[0].detach()

    @staticmethod
    def backward(ctx: Any, gradient: torch.Tensor) -> tuple[torch.Tensor, None]:
        return gradient, None
