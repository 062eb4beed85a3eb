"""The `Run` that a script gets under `samestep check`. It records each step from outside it."""

import hashlib
import json
import os
import signal
import sys
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import torch
from safetensors.torch import save_file
from torch import nn
from torch.optim import Optimizer

from samestep import _torch
from samestep.comm.communicator import END
from samestep.data.batch import Batch
from samestep.digests import digest
from samestep.lanes.lane import current
from samestep.nests import map_leaves
from samestep.parallel.flat import as_real
from samestep.run import Run
from samestep.step.forward_backward import unit_of
from samestep.step.losses import read_loss
from samestep.step.result import Result

Fn = Callable[[Any], Any]


@dataclass
class _LaneRow:
    lane: int
    loss: str
    count: float
    collectives: bool
    gradients: dict[str, str] = field(default_factory=dict)


class ObservedRun(Run):
    def __init__(self, dir: str | os.PathLike[str] | None = None, **options: Any) -> None:
        # `trials.Script.run` gives these.
        self._orders = orders = json.loads(os.environ["SAMESTEP_CHECK"])
        options["lanes"] = orders["lanes"] or options.get("lanes")
        options["default_lanes"] = options.get("default_lanes") or orders["default_lanes"]
        options["resume"] = None
        super().__init__(None if dir is None else orders["folder"], **options)
        self._first_gradient: dict[str, torch.Tensor] = {}
        self._write(kind="start", lanes=self.lanes, has_folder=dir is not None)

    def step(
        self, fn: Fn, batch: Batch, optimizer: Optimizer, *, clip: float | None = None
    ) -> Result:
        with self._observing(fn, batch, optimizer) as observed:
            return super().step(observed, batch, optimizer, clip=clip)

    def backward(self, fn: Fn, batch: Batch) -> Result:
        with self._observing(fn, batch, None) as observed:
            return super().backward(observed, batch)

    def _write(self, **row: Any) -> None:
        with Path(self._orders["trace"], f"{self.rank}-{os.getpid()}.jsonl").open("a") as file:
            file.write(json.dumps(row) + "\n")

    @contextmanager
    def _observing(self, fn: Fn, batch: Batch, optimizer: Optimizer | None) -> Iterator[Fn]:
        groups = getattr(optimizer, "param_groups", [])
        call = self._begin_call(groups)
        keeps_gradient = call == 0 and self._orders["keep_gradient"]
        rows: dict[int, _LaneRow] = {}

        def observed(part: Any) -> Any:
            running = current.running
            assert running
            index, _, _, size = running.lane
            rows.pop(index, None)
            self._write(kind="part", call=call, lane=index, digest=_digest(part))
            returned = fn(part)
            value, count, *_ = read_loss(returned, size)
            shown = repr(0.0 if value is None else value.item())
            rows[index] = _LaneRow(index, shown, float(count), running.site is not None)
            return returned

        def on_gradient(name: str, gradient: torch.Tensor | None) -> None:
            running = current.running
            if running and gradient is not None and (row := rows.get(running.lane.index)):
                row.gradients[name] = row.gradients.get(name, "") + digest({"": gradient})
                if keeps_gradient and row.count:
                    wide = as_real(gradient.to_dense().cpu()).double().contiguous()
                    wide = (
                        wide
                        * float(running.weight)
                        * unit_of(batch.size, self.lanes, row.count, False)
                    )
                    self._first_gradient[name] = self._first_gradient.get(name, 0) + wide

        trained = {id(each) for group in groups for each in group["params"]}
        with ExitStack() as hooks:
            for name, parameter in self._session.tracked.parameters().items():
                if parameter.requires_grad and (id(parameter) in trained or not optimizer):
                    hooks.callback(parameter.register_hook(partial(on_gradient, name)).remove)
            try:
                yield observed
            finally:
                for row in rows.values():
                    self._write(kind="lane", call=call, **vars(row))
        if keeps_gradient:
            save_file(self._first_gradient, Path(self._orders["trace"], "gradient.safetensors"))

    def _begin_call(self, groups: list[dict[str, Any]]) -> int:
        session = self._session
        session.train_state.before_training()
        call = session.train_state.calls
        models = {k: v for k, v in session.tracked.objects.items() if isinstance(v, nn.Module)}
        weights = {
            f"{name}.{key}": digest({"": tensor})
            for name, model in models.items()
            for key, tensor in model.state_dict().items()
        }
        settings = {
            f"{key} of group {index}": repr(value)
            for index, group in enumerate(groups)
            for key, value in group.items()
            if key != "params"
        }
        self._write(kind="call", call=call, step=self.steps, weights=weights, settings=settings)
        if call == 0:
            self._write(kind="layers", layers=_lane_dependent_layers(models))
        if call >= self._orders["calls"]:
            # The script ends here, where none of its own code can write a file.
            session.comm.all_gather(END)
            session.cleanup.close()
            sys.stdout.flush()
            os._exit(0)
        if call + 1 == self._orders["stop_at"]:
            session.signals.received = signal.SIGUSR1.value
        return call


def _lane_dependent_layers(models: dict[str, nn.Module]) -> dict[str, list[str]]:
    found: dict[str, list[str]] = {"draw random numbers": [], "use per-lane statistics": []}
    for name, model in models.items():
        for key, module in model.named_modules(prefix=name):
            rate = module.p if isinstance(module, _torch.Dropout) else vars(module).get("dropout")
            if module.training and (isinstance(module, nn.RReLU) or rate):
                found["draw random numbers"].append(key)
            if (
                module.training
                and isinstance(module, _torch.BatchNorm)
                and not hasattr(module, "group")
            ):
                found["use per-lane statistics"].append(key)
    return found


def _digest(part: Any) -> str:
    total = hashlib.sha256()

    def add(leaf: Any) -> None:
        if isinstance(leaf, np.ndarray):
            leaf = leaf.tolist()
        total.update(
            (digest({"": leaf}) if isinstance(leaf, torch.Tensor) else ascii(leaf)).encode()
        )

    map_leaves(
        add, part, lambda each: isinstance(each, torch.Tensor | np.ndarray | str | int | float)
    )
    return total.hexdigest()[:16]
