"""The caller's settings that torch keeps for each thread, which a lane's thread needs too."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import torch

from samestep.base import compat


class ThreadModes:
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
        self._function_modes = compat.function_modes()

    @contextmanager
    def applied(self) -> Iterator[None]:
        torch.init_num_threads()
        with ExitStack() as stack:
            stack.enter_context(torch.inference_mode(self._inference))
            stack.enter_context(torch.set_grad_enabled(self._grad))
            for kind, dtype in self._autocast.items():
                stack.enter_context(torch.autocast(kind, dtype, True, self._autocast_cache))
            for mode in self._function_modes:
                compat.push_function_mode(mode)
                stack.callback(compat.pop_function_mode)
            if self._module:
                stack.enter_context(self._module.device(self._stream.device))
                stack.enter_context(self._module.stream(self._stream))
            yield
