"""The `Run` of the trials that compare the lanes' objective with one lane's on the whole batch.

Each call starts from the first weights. What is known to depend on the lanes is switched off, so
that it can't hide anything else: dropout, other random numbers, and batch norm's own statistics.
"""

import os
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import save_file
from torch import nn
from torch.overrides import TorchFunctionMode

from samestep.base import compat, seeds
from samestep.base.digests import bytes_of
from samestep.base.nests import leaves
from samestep.check.confined import ConfinedRun, read_orders
from samestep.checkpoint import pretrained
from samestep.data.batch import parts_of
from samestep.engine.passes import Request
from samestep.engine.step import Step
from samestep.lanes.lane import current
from samestep.parallel.flat import as_real
from samestep.parallel.sharded import model as sharded
from samestep.run import Model

_DRAWS = {"rand", "randn", "randint", "normal", "uniform", "bernoulli"}
# Low enough that the first steps don't overflow.
_LOSS_SCALE = 256.0


@dataclass
class _Evidence:
    draws: bool = False
    has_collectives: bool = False
    has_16_bits: bool = False
    # For each tensor of a part, the checksums of its rows in all lanes.
    rows: list[list[int]] = field(default_factory=list)


class _WithoutDraws(TorchFunctionMode):
    """All that is drawn has one value, whatever its shape."""

    def __init__(self, evidence: _Evidence, device: torch.device) -> None:
        super().__init__()
        self._evidence, self._device = evidence, device

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name = getattr(func, "__name__", "").removesuffix("_like").removesuffix("_")
        if name not in _DRAWS:
            result = func(*args, **kwargs or {})
            is_narrow = torch.is_tensor(result) and result.dtype in (torch.half, torch.bfloat16)
            self._evidence.has_16_bits |= is_narrow
            return result
        with seeds.preserved(self._device):
            seeds.seed_all(0, self._device)
            result = func(*args, **kwargs or {})
        if result.numel():
            first = result.flatten()[0].item()
            result.data.fill_({"randint": first, "bernoulli": 1}.get(name, 0.5))
        return result


class GradientRun(ConfinedRun):
    def __init__(self, dir: str | os.PathLike[str] | None = None, **options: Any) -> None:
        if read_orders().lanes == 1 and options.get("precision") == "fp16":
            options["precision"] = "fp32"  # or a fault with the loss scale would be on both sides
        super().__init__(dir, **options)
        torch.compiler.set_stance("force_eager")
        self._first_values: dict[str, torch.Tensor] = {}

    def shard(self, model: Model, units: Any = None, weights: Any = None) -> Model:
        """These trials need whole gradients. The others shard."""
        self.require_open("shard")
        stored = None if weights is None else pretrained.open_weights(weights)
        self.engine.shard(model, units, stored, sharded.fill)
        return model

    @contextmanager
    def _begin(self, request: Request) -> Iterator[Step]:
        trained = {id(p) for e in request.optimizers for g in e.param_groups for p in g["params"]}
        call, evidence, tracked = self._call, _Evidence(), self.engine.tracked
        if call >= (self._orders.calls or 0):
            self._end_script()
        self._start_afresh()
        weights, layers = self._weights(), _switch_off_layers(self._models())
        evidence.rows = _row_checksums(parts_of(request.batch))

        @contextmanager
        def observe(part: Any) -> Iterator[None]:
            before = seeds.checksums(self.device)
            yield
            evidence.draws |= seeds.checksums(self.device) != before
            evidence.has_collectives |= bool(current.running and current.running.has_collectives)

        request = request._replace(optimizers=(), clip=None, take=None, observe=observe)
        with _WithoutDraws(evidence, self.device), super()._begin(request) as step:
            yield step
        gradients = {
            name: as_real(each.grad.to_dense().cpu()).float().contiguous()
            for name, each in tracked.parameters().items()
            if each.grad is not None and (id(each) in trained or not trained)
        }
        if gradients:
            save_file(gradients, Path(self._orders.folder, f"{call}.safetensors"))
            self._write(
                kind="gradient",
                call=call,
                step=self.steps,
                loss=step.result.loss,
                weights=weights,
                layers=layers,
                written=self._written(),
                lanes=self.lanes,
                loss_scale=_LOSS_SCALE if "loss scale" in tracked.objects else 1,
                is_on_gpu=self.device.type != "cpu",
                **vars(evidence),
            )

    def _written(self) -> dict[str, float]:
        """How far the call has moved each buffer and frozen parameter that it has written."""
        found = {}
        for name, tensor in self._tensors().items():
            first = self._first_values.get(name)
            if first is not None and first.shape == tensor.shape and tensor.is_floating_point():
                found[name] = (tensor.detach().cpu() - first).to_dense().double().norm().item()
        return {name: distance for name, distance in found.items() if distance > 0}

    def _tensors(self) -> dict[str, torch.Tensor]:
        return {
            name: tensor
            for prefix, model in self._models().items()
            for name, tensor in (*model.named_parameters(prefix), *model.named_buffers(prefix))
        }

    def _start_afresh(self) -> None:
        if scale := self.engine.tracked.objects.get("loss scale"):
            scale.load_state_dict({"scale": _LOSS_SCALE, "good_steps": 0})
        for model in self._models().values():
            model.zero_grad()
        for name, tensor in self._tensors().items():
            if name not in self._first_values:
                self._first_values[name] = tensor.detach().to("cpu", copy=True)
            elif (first := self._first_values[name]).shape == tensor.shape:
                tensor.data = first.to(tensor.device, tensor.dtype, copy=True)


def _switch_off_layers(models: dict[str, nn.Module]) -> dict[str, list[str]]:
    """It returns their names, by what they did."""
    found: dict[str, list[str]] = {"draw random numbers": [], "use per-lane statistics": []}
    for name, model in models.items():
        for key, module in model.named_modules(prefix=name):
            rates = [rate for key, rate in vars(module).items() if "drop" in key]
            rates += [module.p] if isinstance(module, compat.Dropout) else []
            draws = isinstance(module, nn.RReLU) or any(type(r) is float and r for r in rates)
            is_per_lane = isinstance(module, compat.BatchNorm) and not (
                hasattr(module, "group") or isinstance(module, nn.SyncBatchNorm)
            )
            if module.training and (draws or is_per_lane):
                found["draw random numbers" if draws else "use per-lane statistics"].append(key)
                if isinstance(module, nn.RNNBase):
                    module.dropout = 0.0  # cuDNN has no backward pass in eval mode
                else:
                    module.training = False
    return found


def _row_checksums(parts: list[Any]) -> list[list[int]]:
    by_leaf: dict[int, list[int]] = {}
    for part in parts:
        for position, leaf in enumerate(leaves(part)):
            rows = torch.atleast_1d(leaf.to_dense())
            by_leaf.setdefault(position, []).extend(zlib.crc32(bytes_of(row)) for row in rows)
    return list(by_leaf.values())
