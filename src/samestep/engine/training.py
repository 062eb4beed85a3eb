"""`run.step` and `run.backward`."""

import math
import weakref
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import nn
from torch.optim import Optimizer

from samestep import metrics, seeds
from samestep.clock import Clock
from samestep.data.batch import Batch, mark_trained, samples_of
from samestep.engine import losses, reentrant
from samestep.engine.calls import Caller
from samestep.engine.precision import Precision
from samestep.engine.tracked import Tracked, parameters_of
from samestep.errors import SamestepError, numbered
from samestep.gradients.total import Total, norm_of, signature
from samestep.gradients.updater import Updater, unshard
from samestep.lanes.lane import Running
from samestep.partition import share


@dataclass(frozen=True)
class Result:
    """The figures of a whole batch, the same on every process. `float()` of it is the loss.

    `grad_norm` is taken before clipping. `skipped` says that the batch changed no weight.
    """

    loss: float
    metrics: dict[str, Any]
    grad_norm: float
    skipped: bool

    def __float__(self) -> float:
        return self.loss

    def __format__(self, spec: str) -> str:
        return format(self.loss, spec) if spec else repr(self)


class _Summed(NamedTuple):
    loss: float
    metrics: dict[str, Any]
    # What the summed gradient must be multiplied by; 0 if no lane had anything to add.
    scale: float
    bad_lanes: list[int]


class Trainer:
    def __init__(
        self,
        caller: Caller,
        tracked: Tracked,
        clock: Clock,
        precision: Precision,
        skip_nonfinite: bool,
    ) -> None:
        self._caller = caller
        self._tracked = tracked
        self._clock = clock
        self._precision = precision
        self._skip_nonfinite = skip_nonfinite
        self._key = seeds.named(clock.seed, "train")
        self._updaters: weakref.WeakKeyDictionary[Optimizer, Updater] = weakref.WeakKeyDictionary()
        # Two, for a loop that freezes one model while it trains another.
        self._backward_totals: list[Total] = []
        # Loss functions whose graph was found to have no reentrant checkpoint.
        self._plain_graphs: set[object] = set()
        self.on_new_optimizer: Callable[[Optimizer], None] = lambda optimizer: None

    def step(
        self, fn: Callable[[Any], Any], batch: Batch, optimizer: Optimizer, clip: float | None
    ) -> Result:
        if not isinstance(optimizer, Optimizer):
            raise SamestepError(
                f"run.step(fn, batch, optimizer) needs a torch optimizer, not a "
                f"{type(optimizer).__name__}. For several, use run.backward and step each."
            )
        if clip is not None and not clip > 0:
            raise SamestepError(f"clip is the largest gradient norm, so above 0 or None: {clip}.")
        self._clock.before_training()
        updater = self._updaters.get(optimizer)
        if updater is None:
            updater = self._updaters[optimizer] = Updater(optimizer, self._new_total)
            self.on_new_optimizer(optimizer)
        total = updater.prepare(optimizer)
        summed = self._sum("step", fn, batch, total, self._tracked.modules())
        norm = updater.apply(optimizer, summed.scale, clip) if summed.scale else 0.0
        return self._conclude(batch, summed, norm)

    def backward(self, fn: Callable[[Any], Any], batch: Batch) -> Result:
        self._clock.before_training()
        modules = self._tracked.modules()
        parameters = [each for each in parameters_of(modules) if each.requires_grad]
        wanted = signature(parameters)
        total = next((each for each in self._backward_totals if each.signature == wanted), None)
        if total is None:
            total = self._new_total(parameters)
            self._backward_totals = [total, *self._backward_totals[:1]]
        summed = self._sum("backward", fn, batch, total, modules)
        gradients = total.assemble() if summed.scale else []
        norm = summed.scale * norm_of(gradients)
        for parameter, gradient in zip(parameters, gradients, strict=False):
            if gradient is not None and math.isfinite(norm):
                _accumulate(parameter, gradient if summed.scale == 1 else gradient * summed.scale)
        return self._conclude(batch, summed, norm)

    def unshard_all(self) -> None:
        for optimizer in list(self._updaters):
            if any(optimizer is each for each in self._tracked.objects.values()):
                unshard(optimizer)

    def _new_total(self, parameters: list[torch.Tensor]) -> Total:
        names, (lanes, _, device) = self._tracked.names(), self._caller.hosting
        if not parameters:
            raise SamestepError(
                "There is no parameter to train. Call run.track(model=model) first, and check "
                "that some of its parameters have requires_grad."
            )
        for parameter in parameters:
            if id(parameter) not in names:
                raise SamestepError(
                    f"The optimizer holds a parameter of shape {list(parameter.shape)} that is in "
                    "no tracked model, so it would be neither kept equal nor saved. Call "
                    "run.track(model=model, optimizer=optimizer) with every model that is trained."
                )
            if parameter.device != device:
                raise SamestepError(
                    f"{names[id(parameter)]} is on {parameter.device}, but this process trains on "
                    f"{device}. Call model.to(run.device) before you make the optimizer."
                )
        return Total(parameters, lanes, self._caller.transport, device)

    def _sum(
        self,
        what: str,
        fn: Callable[[Any], Any],
        batch: Batch,
        total: Total,
        modules: list[nn.Module],
    ) -> _Summed:
        """Runs the lanes, and leaves this process's slice of their summed gradient in `total`."""
        records: list[list[Any]] = []
        tensors: list[torch.Tensor] = []
        wrapped, loss_scale = self._precision.wrap(fn), self._precision.scale
        versions = [parameter._version for parameter in total.parameters]

        def work(running: Running, part: Any) -> None:
            index, _, _, size = running.lane
            loss = losses.read(wrapped(part), size)
            if versions != [parameter._version for parameter in total.parameters]:
                self._refuse_write(total.parameters, versions)
            packed = metrics.pack(loss.metrics, size, tensors) if loss.metrics else None
            # The true denominator is known only once all lanes have run. The batch's size stands
            # in for it, and is right unless a lane returns a Mean or None.
            weight = loss_scale * loss.count / batch.size
            gradients = losses.differentiate(
                loss, weight, total.parameters, running, watch.is_reentrant
            )
            total.local.add(index, gradients)
            value = 0.0 if loss.value is None else loss.value.item()
            records.append([index, value, loss.count, gradients is not None, packed])

        def outcome() -> tuple[Any, list[torch.Tensor]]:
            return [sorted(records), total.note()], tensors

        total.local.begin()
        key = seeds.derive(self._key, self._clock.calls)
        topic = f"{what} (call {self._clock.calls + 1}, parameters {total.name})"
        shape = getattr(fn, "__code__", None), total.name
        search = shape not in self._plain_graphs
        with reentrant.Watch(lambda: parameters_of(modules), search) as watch:
            messages = self._caller.call(topic, batch, key, modules, work, outcome)
        if search and not watch.found and any(record[3] for record in records):
            self._plain_graphs.add(shape)

        tally, weighted, count, has_graph, bad_lanes = metrics.Tally(), 0.0, 0.0, False, []
        for message in messages:
            for lane, value, lane_count, lane_has_graph, packed in message.note[0]:
                weighted += value * lane_count
                count += lane_count
                has_graph |= lane_has_graph
                if not math.isfinite(value):
                    bad_lanes.append(lane)
                if packed:
                    tally.add(packed, message.tensors)
        if count and not has_graph:
            raise SamestepError(
                "The loss doesn't depend on any parameter that requires a gradient. Check for "
                ".detach(), torch.no_grad() and frozen layers."
            )
        scale = batch.size / count / loss_scale if count and not bad_lanes else 0.0
        if scale:
            total.sum([message.note[1] for message in messages])
        return _Summed(weighted / count if count else math.nan, tally.result(), scale, bad_lanes)

    def _conclude(self, batch: Batch, summed: _Summed, norm: float) -> Result:
        nonfinite = bool(summed.bad_lanes) or not math.isfinite(norm)
        overflowed = bool(summed.scale) and self._precision.absorbs(nonfinite)
        if nonfinite and not overflowed and not self._skip_nonfinite:
            self._refuse_nonfinite(batch, summed.bad_lanes)
        self._caller.settle(succeeded=not summed.bad_lanes)
        self._clock.trained(mark_trained(batch, self._clock.iterations))
        return Result(summed.loss, summed.metrics, norm, nonfinite or not summed.scale)

    def _refuse_nonfinite(self, batch: Batch, lanes: list[int]) -> None:
        where = "The gradient"
        if lanes:
            samples = samples_of(batch, share(batch.size, self._caller.hosting.lanes, lanes[0]))
            where = f"The loss of {numbered('lane', lanes)} (samples {samples[:32]})"
        raise SamestepError(
            f"{where} is NaN or infinite in step {self._clock.steps + 1}. No weight was changed. "
            "Check those samples and the learning rate, or leave such steps out with "
            "samestep.Run(..., skip_nonfinite=True)."
        )

    def _refuse_write(self, parameters: list[torch.Tensor], versions: list[int]) -> None:
        changed = next(p for p, was in zip(parameters, versions, strict=True) if p._version != was)
        raise SamestepError(
            f"fn changed the parameter {self._tracked.names()[id(changed)]} in place, so each lane "
            "would see other weights. Edit parameters between steps, or make it a buffer."
        )


def _accumulate(parameter: torch.Tensor, gradient: torch.Tensor) -> None:
    held = parameter.grad
    if held is None:
        parameter.grad = gradient
    elif held.is_sparse:
        parameter.grad = (held + gradient).coalesce() if gradient.is_sparse else gradient + held
    else:
        held.add_(gradient)
