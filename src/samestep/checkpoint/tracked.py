"""The objects given to `run.track`."""

import json
import zlib
from typing import Any

import torch
from torch import nn

from samestep.checkpoint.tensors import word_sum
from samestep.codec import Encoder
from samestep.comm import Communicator, values
from samestep.comm.relay import broadcast
from samestep.digests import digest
from samestep.errors import SamestepError
from samestep.loop import TrainState
from samestep.loop.loader import Loader
from samestep.step import compiling


class Tracked:
    def __init__(
        self, transport: Communicator, train_state: TrainState, device: torch.device
    ) -> None:
        self._transport, self._train_state, self._device = transport, train_state, device
        # Where each name was last tracked: the context, and how often before in that context.
        self.marks: dict[str, list[Any]] = {}
        self.objects: dict[str, Any] = {}
        self._models: list[nn.Module] = []

    def add(self, objects: dict[str, Any]) -> None:
        """Every process calls this. Models end up with process 0's weights and buffers."""
        compiling.use_static_shapes()
        objects = {name: _trackable(name, value) for name, value in objects.items()}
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
        self._require_alike(operation, tensors)
        broadcast(self._transport, operation, list(tensors.values()))
        for name, value in objects.items():
            if not isinstance(value, nn.Module):
                self._equalise(operation, name, value)
            context, count = self.marks.get(name, (None, 0))
            self.marks[name] = [
                self._train_state.context,
                (count + 1) * (context == self._train_state.context),
            ]
        self.objects.update(objects)
        self._models = [each for each in self.objects.values() if isinstance(each, nn.Module)]

    def _require_alike(self, operation: str, tensors: dict[str, torch.Tensor]) -> None:
        mine = {name: f"{list(t.shape)} {str(t.dtype)[6:]}" for name, t in tensors.items()}
        checksums = self._transport.all_gather(operation, zlib.crc32(repr(mine).encode()))
        if len({message.payload for message in checksums}) == 1:
            return
        notes = [message.payload for message in self._transport.all_gather(operation, mine)]
        rank, other = next(
            (r, n) for r, n in enumerate(notes) if list(n.items()) != list(notes[0].items())
        )
        name = next((key for key in notes[0] | other if notes[0].get(key) != other.get(key)), None)
        difference = (
            f"{name} is {notes[0].get(name, 'missing')} on process 0 and "
            f"{other.get(name, 'missing')} on process {rank}"
            if name
            else f"the tensors of processes 0 and {rank} come in different orders"
        )
        raise SamestepError(
            f"The processes built different models: {difference}. Build the same model on each, "
            "whatever its rank, and not from an unordered set."
        )

    def _equalise(self, operation: str, name: str, value: Any) -> None:
        if self._transport.size == 1:
            return
        encoder = Encoder()
        try:
            state = value.state_dict()
            text = json.dumps(encoder.encode(state, name)) + digest(encoder.tensors)
        except SamestepError:
            # Sharded state is one whole already, and what can't be stored can't be sent.
            return
        checksums = self._transport.all_gather(operation, zlib.crc32(text.encode()))
        if len({message.payload for message in checksums}) == 1:
            return
        if isinstance(value, Loader):
            all_settings = values.gather(self._transport, self._device, state["place"]["settings"])
            table = "".join(f"\n  process {r}: {each}" for r, each in enumerate(all_settings))
            raise SamestepError(
                f"The processes differ in the loader {name!r}:{table}\nMake the same loaders, in "
                "the same order, from the whole dataset on every process."
            )
        state = values.broadcast(self._transport, self._device, state, operation)
        if self._transport.rank:
            value.load_state_dict(state)

    def require_equal(self, operation: str) -> None:
        """Every process calls this. It raises if any weight differs between them."""
        if self._transport.size == 1:
            return
        named = self.parameters()
        sums = [word_sum(parameter) for parameter in named.values()]
        notes = [message.payload for message in self._transport.all_gather(operation, sums)]
        for rank, payload in enumerate(notes):
            for name, ours, theirs in zip(named, notes[0], payload, strict=False):
                if ours != theirs:
                    raise SamestepError(
                        f"{name} differs between processes 0 and {rank} after step "
                        f"{self._train_state.steps}. Make any edit to the weights on every process, and "
                        "not under `if run.is_main`."
                    )

    def parameters(self) -> dict[str, torch.Tensor]:
        return {
            f"{name}.{key}": parameter
            for name, model in self.objects.items()
            if isinstance(model, nn.Module)
            for key, parameter in model.named_parameters()
        }

    def modules(self) -> list[nn.Module]:
        """Every submodule as of now, since a script may add a head after `track`."""
        # A plain walk takes a tenth of the time of Module.modules, and runs in every step.
        found = list(dict.fromkeys(self._models))
        seen = set(map(id, found))
        for module in found:
            for child in module._modules.values():
                if child is not None and id(child) not in seen:
                    seen.add(id(child))
                    found.append(child)
        return found

    def names(self) -> dict[int, str]:
        """The name of each parameter, by its id."""
        return {id(parameter): name for name, parameter in reversed(self.parameters().items())}


def parameters_of(modules: list[nn.Module]) -> list[torch.Tensor]:
    found = {id(p): p for module in modules for p in module._parameters.values() if p is not None}
    return list(found.values())


def _trackable(name: str, value: Any) -> Any:
    value = compiling.uncompiled(value)
    if isinstance(value, nn.Parameter):
        return nn.ParameterDict({"value": value})
    if isinstance(value, nn.parallel.DistributedDataParallel | nn.DataParallel):
        raise SamestepError(
            f"{name} is wrapped in {type(value).__name__}. samestep sums the gradients itself, so "
            "remove the wrapper and track the plain model."
        )
    if not (hasattr(value, "state_dict") and hasattr(value, "load_state_dict")):
        raise SamestepError(
            f"{name} is a {type(value).__name__}, which has no state_dict and load_state_dict. "
            f"Keep plain values in run.state, as in run.state[{name!r}]; make loaders with "
            "run.loader."
        )
    return value
