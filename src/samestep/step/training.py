"""`run.step` and `run.backward`."""

import math
import signal
import weakref
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NoReturn

import torch
from torch.optim import Optimizer

from samestep import seeds
from samestep.checkpoint.tracked import Tracked, parameters_of
from samestep.data.batch import Batch, mark_trained, samples_of
from samestep.errors import SamestepError, numbered
from samestep.loop import TrainState
from samestep.parallel.optimizer import Updater, unshard
from samestep.parallel.reducer import Total, signature
from samestep.partition import share
from samestep.step import allocator
from samestep.step.calls import Caller
from samestep.step.precision import Precision
from samestep.step.profiling import named
from samestep.step.summing import Summed, Summer, Task
from samestep.stopwatch import OTHER

# The first calls allocate what stays, such as the optimizer's state, and free what won't recur.
_SETTLED_AFTER = 3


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

    def item(self) -> float:
        return self.loss

    def backward(self) -> NoReturn:
        raise SamestepError(
            "run.step and run.backward have differentiated the loss already. Remove .backward(): "
            "run.step(fn, batch, optimizer) is the whole step."
        )

    def __format__(self, spec: str) -> str:
        return format(self.loss, spec) if spec else repr(self)


class Trainer:
    def __init__(
        self,
        caller: Caller,
        tracked: Tracked,
        train_state: TrainState,
        precision: Precision,
        skip_nonfinite: bool,
    ) -> None:
        self._caller = caller
        self._tracked = tracked
        self._train_state = train_state
        self._precision = precision
        self._skip_nonfinite = skip_nonfinite
        self._calls_here = 0
        # Where the last call failed, and the seed that followed it.
        self._failure = "", 0
        self.summer = Summer(caller, tracked, train_state, precision)
        self.state: dict[str, Any] = {}
        self._updaters: weakref.WeakKeyDictionary[Optimizer, Updater] = weakref.WeakKeyDictionary()
        # Two, for a loop that freezes one model while it trains another.
        self._backward_totals: list[Total] = []
        self._versions: weakref.WeakKeyDictionary[Total, int] = weakref.WeakKeyDictionary()
        # Each hears of a call that has succeeded: its result, and the samples that are new.
        self.after_call: list[Callable[[Result, int], None]] = []
        self.on_trace_over: Callable[[], None] = lambda: None
        self.on_new_optimizer: Callable[[Optimizer], None] = lambda optimizer: None

    @named("samestep.step")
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
        self._begin(optimizer)
        updater = self._updaters.get(optimizer)
        if updater is None:
            updater = self._updaters[optimizer] = Updater(optimizer, self._new_total)
            self.on_new_optimizer(optimizer)
        total = updater.prepare(optimizer)
        task = Task("step", fn, batch, total, self._tracked.modules())
        try:
            summed = self.summer.sum(task, edited=self._versions.get(total) != _versions(total))
            norm = updater.apply(optimizer, summed.scale, clip) if summed.scale else 0.0
            self._versions[total] = _versions(total)
            return self._conclude(task, summed, norm)
        except Exception:
            self._seed_after_error()
            raise

    @named("samestep.backward")
    def backward(self, fn: Callable[[Any], Any], batch: Batch) -> Result:
        self._begin(None)
        modules = self._tracked.modules()
        parameters = [each for each in parameters_of(modules) if each.requires_grad]
        wanted = signature(parameters)
        total = next((each for each in self._backward_totals if each.signature == wanted), None)
        if total is None:
            total = self._new_total(parameters)
            self._backward_totals = [total, *self._backward_totals[:1]]
        task = Task("backward", fn, batch, total, modules)
        try:
            # The user's own update is an edit, and one that hides no difference between processes.
            summed = self.summer.sum(task, edited=False)
            scale = summed.scale
            gradients = total.assemble() if scale else []
            norm = scale * total.norm(gradients if total.has_sparse else None) if scale else 0.0
            for parameter, gradient in zip(parameters, gradients, strict=False):
                if gradient is not None and math.isfinite(norm):
                    _accumulate(parameter, gradient if scale == 1 else gradient * scale)
            return self._conclude(task, summed, norm)
        except Exception:
            self._seed_after_error()
            raise

    def _seed_after_error(self) -> None:
        """Or a script that goes on would draw from the generators of whichever lane ran last.

        Each error in a row gets a new seed, so that a retry doesn't draw the same batch again.
        """
        place = f"after an error in {self._train_state.context} call {self._train_state.calls}"
        last_place, key = self._failure
        key = seeds.named(key if place == last_place else self._train_state.seed, place)
        self._failure = place, key
        seeds.seed_all(key, self._caller.assignment.device)

    def unshard_all(self) -> None:
        for optimizer in list(self._updaters):
            if any(optimizer is each for each in self._tracked.objects.values()):
                unshard(optimizer)

    def _new_total(self, parameters: list[torch.Tensor]) -> Total:
        names, (lanes, _, device) = self._tracked.names(), self._caller.assignment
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
            if parameter.device.type != device.type:
                raise SamestepError(
                    f"{names[id(parameter)]} is on {parameter.device}, but this process trains on "
                    f"{device}. Call model.to(run.device) before you make the optimizer."
                )
        return Total(parameters, lanes, self._caller.transport, device, self._train_state.stopwatch)

    def _begin(self, optimizer: Optimizer | None) -> None:
        self._train_state.before_training()
        self._calls_here += 1
        if self._calls_here == _SETTLED_AFTER and self._caller.assignment.device.type == "cpu":
            allocator.keep_freed_memory()
        if recorder := self.summer.trace:
            recorder.before_call(self._train_state.calls, self._train_state.steps, optimizer)
            if recorder.is_over(self._train_state.calls):
                self.on_trace_over()
            if recorder.should_stop(self._train_state.calls):
                self._caller.signal_here = int(signal.SIGUSR1)

    def _conclude(self, task: Task, summed: Summed, norm: float) -> Result:
        self._train_state.stopwatch.switch(OTHER)
        nonfinite = bool(summed.bad_lanes) or not math.isfinite(norm)
        overflowed = bool(summed.scale) and self._precision.absorbs(nonfinite)
        if nonfinite:
            self._caller.buffers_before.restore()  # or running statistics would keep the NaN
            if not overflowed and not self._skip_nonfinite:
                self._refuse_nonfinite(task, summed.bad_lanes)
            self.state["skipped_steps"] = self.state.get("skipped_steps", 0) + 1
        self._caller.settle(succeeded=not summed.bad_lanes)
        new = mark_trained(task.batch, self._train_state.iterations)
        self._train_state.trained(new)
        result = Result(summed.loss, summed.metrics, norm, nonfinite or not summed.scale)
        for listener in self.after_call:
            listener(result, task.batch.size * new)
        return result

    def _refuse_nonfinite(self, task: Task, lanes: list[int]) -> NoReturn:
        what = "The loss"
        if not lanes:
            found = self.summer.lanes_with_bad_gradients(task)
            self._caller.buffers_before.restore()
            lanes = list(found)
            what = f"The gradient of {found[lanes[0]]}" if found else "The summed gradient"
        where = ""
        if lanes:
            rows = share(task.batch.size, self._caller.assignment.lanes, lanes[0])
            samples = ", ".join(map(str, samples_of(task.batch, rows)[:64])) + " ..." * (
                len(rows) > 64
            )
            where = f", in {numbered('lane', lanes)}. Lane {lanes[0]} has the samples [{samples}]"
        raise SamestepError(
            f"{what} is NaN or infinite in step {self._train_state.steps + 1}{where}.\nNo weight was "
            "changed. Check the samples and the learning rate, or leave such steps out with "
            "samestep.Run(..., skip_nonfinite=True)."
        )


def _versions(total: Total) -> int:
    return sum([parameter._version for parameter in total.parameters])


def _accumulate(parameter: torch.Tensor, gradient: torch.Tensor) -> None:
    held = parameter.grad
    if held is None:
        parameter.grad = gradient
    elif held.is_sparse:
        parameter.grad = (held + gradient).coalesce() if gradient.is_sparse else gradient + held
    else:
        held.add_(gradient)
