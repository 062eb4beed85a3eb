"""Mixed precision: autocast around `fn`, and a loss scale for fp16."""

from collections.abc import Callable
from typing import Any

import torch

from samestep.errors import SamestepError

_DTYPES = {"fp32": None, "bf16": torch.bfloat16, "fp16": torch.float16}
_FIRST_SCALE, _SMALLEST_SCALE = 2.0**16, 2.0**-16
_STEPS_BEFORE_GROWTH = 2000


class Precision:
    """The scale follows the summed gradient, which all processes share, so they always agree."""

    def __init__(self, name: str, device: torch.device) -> None:
        if name not in _DTYPES:
            raise SamestepError(f"precision must be 'fp32', 'bf16' or 'fp16', not {name!r}.")
        self.scales = name == "fp16"
        self.scale = _FIRST_SCALE if self.scales else 1.0
        self._good_steps = 0
        self._dtype, self._device_type = _DTYPES[name], device.type

    def wrap(self, fn: Callable[[Any], Any]) -> Callable[[Any], Any]:
        if self._dtype is None:
            return fn

        def with_autocast(part: Any) -> Any:
            with torch.autocast(self._device_type, self._dtype):
                return fn(part)

        return with_autocast

    def absorbs(self, overflowed: bool) -> bool:
        """Adjusts the scale, and says whether it is to blame for a gradient that overflowed."""
        if not self.scales:
            return False
        self._good_steps = 0 if overflowed else self._good_steps + 1
        if overflowed and self.scale > _SMALLEST_SCALE:
            self.scale /= 2
            return True
        if self._good_steps == _STEPS_BEFORE_GROWTH:
            self.scale, self._good_steps = 2 * self.scale, 0
        return False

    def state_dict(self) -> dict[str, Any]:
        return {"scale": self.scale, "good_steps": self._good_steps} if self.scales else {}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        # The run may have changed its precision, and only fp16 has a scale to give or to take.
        if self.scales and state:
            self.scale, self._good_steps = state["scale"], state["good_steps"]
