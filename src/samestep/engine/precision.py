"""Mixed precision: autocast around `fn`, and a loss scale for fp16."""

from contextlib import AbstractContextManager
from typing import Any

import torch

from samestep.base.errors import SamestepError
from samestep.base.scalars import Scalar, where
from samestep.base.stopwatch import NO_BLOCK

_DTYPES = {"fp32": None, "bf16": torch.bfloat16, "fp16": torch.float16}
_FIRST_SCALE, _SMALLEST_SCALE = 2.0**16, 2.0**-16
_STEPS_BEFORE_GROWTH = 2000

# The scale, and the steps for which it has stood.
LossScale = tuple[Scalar, Scalar]


class Precision:
    """The scale follows the summed gradient, which all processes share, so they always agree."""

    def __init__(self, name: str, device: torch.device) -> None:
        if name not in _DTYPES:
            raise SamestepError(f"precision must be 'fp32', 'bf16' or 'fp16', not {name!r}.")
        self.scales = name == "fp16"
        self.scale: Scalar = _FIRST_SCALE if self.scales else 1.0
        self._good_steps: Scalar = 0
        self._dtype, self._device_type = _DTYPES[name], device.type

    def autocast(self, enabled: bool = True) -> AbstractContextManager[Any]:
        """With fp32 it leaves the script's own autocast as it is."""
        if self._dtype is None:
            return NO_BLOCK
        return torch.autocast(self._device_type, self._dtype, enabled)

    def after(self, applies: Scalar, overflowed: Scalar) -> tuple[Scalar, LossScale]:
        """Whether the scale is to blame for a gradient that overflowed, and the next step's."""
        if not self.scales:
            return False, (self.scale, self._good_steps)
        absorbed = overflowed & (self.scale > _SMALLEST_SCALE)
        good_steps = where(overflowed, 0, self._good_steps + applies)
        grows = good_steps == _STEPS_BEFORE_GROWTH
        scale = self.scale * where(absorbed, 0.5, where(grows, 2.0, 1.0))
        return absorbed, (scale, where(grows, 0, good_steps))

    def adopt(self, scale: LossScale) -> None:
        self.scale, self._good_steps = scale

    def state_dict(self) -> dict[str, Any]:
        state = {"scale": float(self.scale), "good_steps": int(self._good_steps)}
        return state if self.scales else {}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        # The run may have changed its precision, and only fp16 has a scale to give or to take.
        if self.scales and state:
            self.scale, self._good_steps = state["scale"], state["good_steps"]
