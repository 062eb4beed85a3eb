"""What a run records, and where it stops, when `samestep check` has started it."""

import hashlib
import json
import os
import sys
from pathlib import Path
from typing import Any

import numpy as np
import torch
from safetensors.torch import save_file
from torch import nn
from torch.nn.modules.batchnorm import _BatchNorm
from torch.nn.modules.dropout import _DropoutNd
from torch.optim import Optimizer

from samestep.checkpoint.tracked import Tracked
from samestep.digests import digest
from samestep.lanes.lane import Running
from samestep.nests import map_leaves
from samestep.parallel.accumulator import Gradients

VARIABLE = "SAMESTEP_CHECK"


def orders() -> dict[str, Any] | None:
    """`folder` for the run, `trace` for the records, and `calls`, `stop_at` and `lanes`."""
    text = os.environ.get(VARIABLE)
    return json.loads(text) if text else None


class Trace:
    def __init__(self, given: dict[str, Any], rank: int, tracked: Tracked) -> None:
        self._given, self._rank, self._tracked = given, rank, tracked
        self._sum: dict[str, torch.Tensor] = {}

    def write(self, **row: Any) -> None:
        with Path(self._given["trace"], f"{self._rank}-{os.getpid()}.jsonl").open("a") as file:
            file.write(json.dumps(row) + "\n")

    def before_call(self, call: int, step: int, optimizer: Optimizer | None) -> None:
        self._call = call
        weights = {
            f"{name}.{key}": digest({"": tensor})
            for name, model in self._tracked.objects.items()
            if isinstance(model, nn.Module)
            for key, tensor in model.state_dict().items()
        }
        groups = optimizer.param_groups if optimizer else []
        settings = {
            f"{key} of group {index}": repr(value)
            for index, group in enumerate(groups)
            for key, value in group.items()
            if key != "params"
        }
        self.write(
            kind="call", call=call, step=step, rank=self._rank, weights=weights, settings=settings
        )
        if call == 0:
            self.write(kind="layers", layers=self._lane_dependent_layers())

    def is_over(self, call: int) -> bool:
        return bool(call >= self._given["calls"])

    def should_stop(self, call: int) -> bool:
        return bool(call + 1 == self._given["stop_at"])

    def part(self, running: Running, part: Any) -> None:
        self.write(kind="part", call=self._call, lane=running.lane.index, digest=_digest(part))

    def lane(
        self,
        running: Running,
        loss: float,
        count: float,
        parameters: list[torch.Tensor],
        gradients: Gradients | None,
    ) -> None:
        names = self._tracked.names()
        pairs = zip(parameters, gradients or [], strict=False)
        named = {names[id(p)]: each for p, each in pairs if each is not None}
        self.write(
            kind="lane",
            call=self._call,
            lane=running.lane.index,
            loss=repr(loss),
            count=count,
            gradients={name: digest({"": each}) for name, each in named.items()},
            collectives=running.site is not None,
        )
        if self._call == 0 and self._given["keep_gradient"]:
            for name, each in named.items():
                wide = each.to_dense().cpu()
                wide = (
                    (torch.view_as_real(wide) if wide.is_complex() else wide).double().contiguous()
                )
                self._sum[name] = self._sum[name] + wide if name in self._sum else wide.clone()
            save_file(self._sum, Path(self._given["trace"], "gradient.safetensors"))

    def _lane_dependent_layers(self) -> dict[str, list[str]]:
        found: dict[str, list[str]] = {"draw random numbers": [], "use per-lane statistics": []}
        for name, model in self._tracked.objects.items():
            for key, module in (
                model.named_modules(prefix=name) if isinstance(model, nn.Module) else ()
            ):
                rate = module.p if isinstance(module, _DropoutNd) else vars(module).get("dropout")
                if module.training and (isinstance(module, nn.RReLU) or rate):
                    found["draw random numbers"].append(key)
                if (
                    module.training
                    and isinstance(module, _BatchNorm)
                    and not hasattr(module, "group")
                ):
                    found["use per-lane statistics"].append(key)
        return found


def leave() -> None:
    """Ends the script here, where none of its own code can write a file."""
    sys.stdout.flush()
    os._exit(0)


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
