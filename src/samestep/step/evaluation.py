"""`run.evaluate`."""

from collections.abc import Callable, Iterable, Mapping
from typing import Any

import torch
from torch import nn

from samestep import metrics, seeds
from samestep.data.batch import Batch
from samestep.errors import SamestepError
from samestep.lanes.lane import Running
from samestep.loop import TrainState
from samestep.loop.loader import Loader, evaluation_pass
from samestep.step.calls import Caller
from samestep.step.profiling import named

Score = Callable[[Any], Mapping[str, Any] | None]


@named("samestep.evaluate")
def evaluate(
    fn: Score,
    batches: Iterable[Batch],
    caller: Caller,
    train_state: TrainState,
    modules: list[nn.Module],
) -> dict[str, Any]:
    modes = {id(module): module.training for module in modules}
    children = {id(child) for module in modules for child in module._modules.values()}
    roots = [module for module in modules if id(module) not in children]
    key = seeds.derive(seeds.named(train_state.seed, "evaluate"), train_state.calls)
    tally = metrics.Tally()
    if isinstance(batches, Loader):
        batches = evaluation_pass(batches)
    try:
        for root in roots:
            root.eval()
        # How often a script evaluates must not change what it trains.
        with torch.no_grad(), seeds.preserved(caller.assignment.device), train_state.paused():
            for number, batch in enumerate([batches] if isinstance(batches, Batch) else batches):
                _score(fn, batch, seeds.derive(key, number), caller, modules, tally)
    finally:
        # A module may do more in train() than set its flag. That call reaches its children too,
        # so a child is visited after each of its parents.
        for root in roots:
            for _, module in root.named_modules(remove_duplicate=False):
                if module.training != modes.get(id(module), module.training):
                    module.train(not module.training)
    train_state.just_evaluated = True
    return tally.result()


def _score(
    fn: Score,
    batch: Batch,
    key: int,
    caller: Caller,
    modules: list[nn.Module],
    tally: metrics.Tally,
) -> None:
    packed: dict[int, metrics.Packed] = {}
    tensors: list[torch.Tensor] = []

    def work(running: Running, part: Any) -> None:
        values = fn(part)
        if values is not None and not isinstance(values, Mapping):
            raise SamestepError(
                f"The function given to run.evaluate returned a {type(values).__name__}. Return a "
                "dict of metrics, as in {'accuracy': predictions == labels}."
            )
        index, _, _, size = running.lane
        packed[index] = metrics.pack(values or {}, size, tensors, caller.defers)

    def outcome(_: object) -> tuple[Any, list[torch.Tensor]]:
        return [packed[lane] for lane in sorted(packed)], tensors

    for message in caller.call("evaluate", batch, key, modules, work, outcome):
        for entries in message.payload:
            tally.add(entries, message.tensors)
