"""What is the same in each step: the parameters, their buckets, the updater and the check."""

import weakref
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch.optim import Optimizer

from samestep.base.errors import SamestepError
from samestep.engine.agreement import DesyncCheck
from samestep.engine.call import Runner
from samestep.engine.evidence import WeightSample
from samestep.parallel.optimizer import FlatUpdater, Updater
from samestep.parallel.reducer import Reducer, ReducerBase, signature
from samestep.parallel.sharded import updates
from samestep.parallel.sharded.reducer import ShardedReducer
from samestep.parallel.state import sharded_state, unshard


class Plan(NamedTuple):
    # All that it was made from. It serves for as long as that is the same.
    basis: Any
    reducer: ReducerBase
    # Without one, the gradient goes to `.grad`.
    updater: Updater[Any] | None
    check: DesyncCheck
    sample: WeightSample


def _is_mirrored(optimizer: Optimizer) -> bool:
    state = sharded_state(optimizer)
    return state is not None and bool(state.mirrored)


class Plans:
    """It follows changes to what is trained, such as an unfrozen layer, and to the membership."""

    def __init__(self, runner: Runner, compresses: bool) -> None:
        self._runner, self._compresses = runner, compresses
        self._by_optimizer: weakref.WeakKeyDictionary[Optimizer, Plan] = weakref.WeakKeyDictionary()
        # The last two others, for a loop that freezes one model while it trains another.
        self._recent: list[Plan] = []

    def for_optimizers(self, optimizers: Sequence[Optimizer]) -> Plan:
        if self._runner.gatherer.is_in_use:
            for optimizer in optimizers:
                updates.require_supported(optimizer)
        groups = [
            [each for each in group["params"] if each.requires_grad]
            for optimizer in optimizers
            for group in optimizer.param_groups
        ]
        if len(optimizers) > 1:
            return self._recent_or_new(groups, optimizers)
        plan, basis = self._by_optimizer.get(optimizers[0]), self._basis(groups, optimizers)
        if plan is None or plan.basis != basis:
            # Mirrored state moves to its new owners without ever being whole.
            if not (plan and plan.basis[:-1] == basis[:-1] and _is_mirrored(optimizers[0])):
                unshard(optimizers[0])
            plan = self._by_optimizer[optimizers[0]] = self._new(basis, groups, optimizers)
        return plan

    def for_backward(self, parameters: list[torch.Tensor]) -> Plan:
        return self._recent_or_new([parameters], ())

    def stepped_alone(self) -> list[Optimizer]:
        """The optimizers whose state may be spread over the processes."""
        return list(self._by_optimizer)

    def _basis(self, groups: list[list[torch.Tensor]], optimizers: Sequence[Optimizer]) -> Any:
        return list(map(signature, groups)), len(optimizers), self._runner.membership.generation

    def _recent_or_new(
        self, groups: list[list[torch.Tensor]], optimizers: Sequence[Optimizer]
    ) -> Plan:
        basis = self._basis(groups, optimizers)
        plan = next((each for each in self._recent if each.basis == basis), None)
        if plan is None:
            plan = self._new(basis, groups, optimizers)
            self._recent = [plan, *self._recent[:1]]
        return plan

    def _new(
        self, basis: Any, groups: list[list[torch.Tensor]], optimizers: Sequence[Optimizer]
    ) -> Plan:
        runner = self._runner
        parameters = list({id(each): each for group in groups for each in group}.values())
        self._require_trainable(parameters)
        reducer: ReducerBase
        updater: Updater[Any] | None
        if runner.gatherer.is_in_use:
            reducer = ShardedReducer(
                parameters, runner.membership, runner.gatherer, self._compresses
            )
            updater = updates.ShardedUpdater(optimizers, reducer) if optimizers else None
        else:
            reducer = Reducer(parameters, runner.membership, runner.comm, self._compresses)
            updater = FlatUpdater(optimizers, reducer) if optimizers else None
        return Plan(basis, reducer, updater, DesyncCheck(parameters), WeightSample(parameters))

    def _require_trainable(self, parameters: list[torch.Tensor]) -> None:
        names, device = self._runner.tracked.names(), self._runner.comm.device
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
