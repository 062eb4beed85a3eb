"""The objects given to `run.track`."""

import zlib
from typing import Any

import torch
from torch import nn
from torch.optim import Optimizer

from samestep.base import compat, targets
from samestep.base.codec import Encoder
from samestep.base.errors import SamestepError
from samestep.comm import values
from samestep.comm.communicator import Communicator
from samestep.parallel.sharded.model import outline, require_uncompiled
from samestep.parallel.sharded.shards import shard_of, shards_of, signs_of
from samestep.parallel.sharded.updates import shards_in
from samestep.state.edits import checksum
from samestep.state.own import OwnValues
from samestep.state.reach import Reach
from samestep.state.written import Written

_ORDER = "the order"


class BatchSequence:
    """The base of a run's loaders. Processes that differ in one can't take process 0's state."""


class Tracked:
    def __init__(self, comm: Communicator) -> None:
        self.comm = comm
        # Where each name was last tracked: the context, and how often before in that context.
        self.marks: dict[str, list[Any]] = {}
        # A checksum of each model's listing at that time.
        self.listings: dict[str, int] = {}
        self.objects: dict[str, Any] = {}
        self._models: list[nn.Module] = []
        self.reach, self.own = Reach(), OwnValues()
        self.written = Written(self.reach)

    def add(self, objects: dict[str, Any], context: str) -> None:
        """Every process calls this. Models end up with process 0's weights and buffers."""
        targets.prepare_compiler()
        objects = {name: _trackable(name, value, self.comm) for name, value in objects.items()}
        tensors = {
            f"{name}.{key}": tensor
            for name, model in objects.items()
            if isinstance(model, nn.Module)
            for key, tensor in (*model.named_parameters(), *model.named_buffers())
            if tensor.layout is torch.strided
        }
        for name, tensor in tensors.items():
            if nn.parameter.is_lazy(tensor) or tensor.is_meta:
                raise SamestepError(
                    f"{name} has no values yet. Run one forward pass to give a lazy module its "
                    "shapes, or load the weights, before run.track."
                )
        operation = f"track({', '.join(objects)})"
        self.require_alike(operation, tensors)
        self.comm.broadcast([each for each in tensors.values() if not shard_of(each)])
        for name, value in objects.items():
            if not isinstance(value, nn.Module):
                self._equalise(operation, name, value)
            else:
                self.listings[name] = zlib.crc32(repr(listing(outline(value))).encode())
            before, count = self.marks.get(name, (None, 0))
            self.marks[name] = [context, (count + 1) * (before == context)]
        self.objects.update(objects)
        self._models = [each for each in self.objects.values() if isinstance(each, nn.Module)]

    def require_alike(self, operation: str, tensors: dict[str, torch.Tensor]) -> None:
        mine = {name: _shape_and_dtype(each) for name, each in tensors.items()}
        mine[_ORDER] = str(zlib.crc32(repr(list(mine)).encode()))
        if not (found := values.differences(self.comm, operation, mine)):
            return
        name, rank, first, other = min(found, key=lambda each: each.name == _ORDER)
        difference = (
            f"the tensors of processes 0 and {rank} come in different orders"
            if name == _ORDER
            else f"{name} is {first or 'missing'} on process 0 and {other or 'missing'} on "
            f"process {rank}"
        )
        raise SamestepError(
            f"The processes built different models: {difference}. Build the same model on each, "
            "whatever its rank, and not from an unordered set."
        )

    def _equalise(self, operation: str, name: str, value: Any) -> None:
        if self.comm.size == 1 or (isinstance(value, Optimizer) and shards_in(value)):
            return
        try:
            mine = state_checksum(state := value.state_dict())
        except SamestepError:
            # Sharded state is one whole already, and what can't be stored can't be sent.
            return
        if not values.differences(self.comm, operation, {name: mine}):
            return
        if isinstance(value, BatchSequence):
            all_settings = values.gather(self.comm, state["place"]["settings"])
            table = "".join(f"\n  process {r}: {each}" for r, each in enumerate(all_settings))
            raise SamestepError(
                f"The processes differ in the loader {name!r}:{table}\nMake the same loaders, in "
                "the same order, from the whole dataset on every process. Call random_split below "
                "samestep.Run, which seeds it."
            )
        state = values.broadcast(self.comm, state, operation)
        if self.comm.rank:
            value.load_state_dict(state)

    def require_equal(self, operation: str, steps: int) -> None:
        """Every process calls this. It raises if any weight differs between them."""
        if self.comm.size == 1:
            return
        named = self.parameters()
        mine = dict(zip(named, signs_of(named.values(), self.comm.device).tolist(), strict=True))
        for name, rank, _, _ in values.differences(self.comm, operation, mine):
            raise SamestepError(
                f"{name} differs between processes 0 and {rank} after step {steps}. Make any edit "
                "to the weights on every process, and not under `if run.is_main`."
            )

    def parameters(self) -> dict[str, torch.Tensor]:
        return {
            compat.plain_name(f"{name}.{key}"): parameter
            for name, model in self.objects.items()
            if isinstance(model, nn.Module)
            for key, parameter in model.named_parameters()
        }

    def modules(self) -> list[nn.Module]:
        """Every submodule as of now, since a script may add a head after `track`."""
        # A plain walk takes a tenth of the time of Module.modules, and runs in every step.
        found = list(dict.fromkeys(self._models))
        seen = set(map(id, found))
        for children in filter(None, map(compat.children_of, found)):
            for child in children.values():
                if child is not None and id(child) not in seen:
                    seen.add(id(child))
                    found.append(child)
        return found

    def name_of(self, module: nn.Module) -> str:
        return next(
            str(key)
            for name, model in self.objects.items()
            if isinstance(model, nn.Module)
            for key, each in model.named_modules(prefix=name)
            if each is module
        )

    def module_names(self) -> dict[nn.Module, str]:
        """They are the same in each start. What `reach` has found has none."""
        found: dict[nn.Module, str] = {self.reach.root: ""}
        for name, model in self.objects.items():
            for key, each in (
                model.named_modules(prefix=name) if isinstance(model, nn.Module) else ()
            ):
                found.setdefault(each, compat.plain_name(key))
        return found

    def has(self, value: object) -> bool:
        return any(value is each for each in self.objects.values())

    def optimizers(self) -> dict[str, Optimizer]:
        return {name: each for name, each in self.objects.items() if isinstance(each, Optimizer)}

    def names(self) -> dict[int, str]:
        """The name of each parameter, by its id."""
        return {id(parameter): name for name, parameter in reversed(self.parameters().items())}


def state_checksum(state: Any) -> int:
    return checksum(state, Encoder)


def _shape_and_dtype(tensor: torch.Tensor) -> str:
    return f"{list(tensor.shape)} {str(tensor.dtype).removeprefix('torch.')}"


def listing(weights: dict[str, Any]) -> dict[str, str]:
    """The shape and dtype of each entry of a state dict."""
    return {
        compat.plain_name(key): _shape_and_dtype(value)
        if isinstance(value, torch.Tensor)
        else "present"
        for key, value in weights.items()
    }


def _trackable(name: str, value: Any, comm: Communicator) -> Any:
    if isinstance(value, nn.Module) and (shards := shards_of(value)):
        require_uncompiled(value)
        if shards[0].host.comm is not comm:
            raise SamestepError(
                f"{name} was sharded by an earlier Run. Build it anew, and load its checkpoint."
            )
    value = compat.uncompiled(value)
    if isinstance(value, nn.Parameter):
        return nn.ParameterDict({"value": value})
    if isinstance(value, nn.parallel.DistributedDataParallel | nn.DataParallel):
        raise SamestepError(
            f"{name} is wrapped in {type(value).__name__}. samestep sums the gradients itself, so "
            "remove the wrapper and track the plain model."
        )
    if isinstance(value, Optimizer) and hasattr(value, "consolidate_state_dict"):
        raise SamestepError(
            f"{name} is a {type(value).__name__}, which calls collectives of its own. Use the "
            "plain optimizer, whose state run.step shards by itself, or `samestep run --ranks`."
        )
    if not (hasattr(value, "state_dict") and hasattr(value, "load_state_dict")):
        raise SamestepError(
            f"{name} is a {type(value).__name__}, which has no state_dict and load_state_dict. "
            f"Keep plain values in run.state, as in run.state[{name!r}]; make loaders with "
            "run.loader."
        )
    return value
