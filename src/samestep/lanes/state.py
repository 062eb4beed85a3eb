"""What belongs to a lane while another one has the turn."""

from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
from torch import nn

from samestep import _torch
from samestep.lanes.buffers import Buffers
from samestep.seeds import RandomState


class Attributes:
    """What the modules' attributes refer to at one moment.

    That covers a stored auxiliary loss, the train mode, and `functional_call`'s parameters.
    """

    def __init__(self, modules: Sequence[nn.Module]) -> None:
        # A TorchScript module keeps its parameters in C++, where functional_call can't swap them.
        slots = (each for each in map(_torch.parameters_of, modules) if isinstance(each, dict))
        self._live = [*map(vars, modules), *slots]
        self._saved = [each.copy() for each in self._live]

    def restore(self) -> None:
        for live, saved in zip(self._live, self._saved, strict=True):
            live.update(saved)


@contextmanager
def set_aside(modules: Sequence[nn.Module], at_first: Buffers) -> Iterator[None]:
    """Gives a lane back its generators, buffers and module attributes after the block."""
    random_state = RandomState(at_first.device)
    buffers = Buffers(modules, at_first.device, at_first)
    attributes = Attributes(modules)
    with ExitStack() as stack:
        # The other lanes' in-place edits must not invalidate the buffers that this graph saved.
        for tensor in buffers.tensors():
            if not tensor.is_inference():
                stack.enter_context(_torch.preserve_version(tensor))
        yield
    random_state.restore()
    buffers.restore()
    attributes.restore()


class ThreadModes:
    """The caller's settings that torch keeps for each thread, to be passed on to a lane's."""

    def __init__(self, device: torch.device) -> None:
        # Lanes read each other's results, which is safe only in the order of one stream.
        self._module = None if device.type == "cpu" else torch.get_device_module(device)
        self._stream: Any = self._module and self._module.current_stream(device)
        self._grad = torch.is_grad_enabled()
        self._inference = torch.is_inference_mode_enabled()
        self._autocast = {
            kind: torch.get_autocast_dtype(kind)
            for kind in {"cpu", device.type}
            if torch.is_autocast_enabled(kind)
        }
        self._autocast_cache = torch.is_autocast_cache_enabled()
        # torch.set_default_device is one of these.
        self._function_modes = _torch.function_modes()

    @contextmanager
    def applied(self) -> Iterator[None]:
        torch.init_num_threads()
        with ExitStack() as stack:
            stack.enter_context(torch.inference_mode(self._inference))
            stack.enter_context(torch.set_grad_enabled(self._grad))
            for kind, dtype in self._autocast.items():
                stack.enter_context(torch.autocast(kind, dtype, True, self._autocast_cache))
            for mode in self._function_modes:
                _torch.push_function_mode(mode)
                stack.callback(_torch.pop_function_mode)
            if self._module:
                stack.enter_context(self._module.device(self._stream.device))
                stack.enter_context(self._module.stream(self._stream))
            yield
