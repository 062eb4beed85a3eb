"""Refuses an optimizer that does its own communication, as one that was written for ranks does."""

import sys
import traceback
from types import FrameType

from torch.optim import Optimizer

from samestep.base.errors import SamestepError

_COLLECTIVES = "all", "_all", "reduce", "_reduce", "broadcast", "gather", "scatter", "send", "recv"
# A framework runs the whole training step, with its hooks, as the closure of `optimizer.step`.
_CLOSURES = "samestep.integrations.", "lightning.", "pytorch_lightning."


def refuse_collective_in_a_step(method: str) -> None:
    """The script calls this method of a group, outside any lane."""
    if not method.startswith(_COLLECTIVES):
        return
    call = method
    for frame, _ in traceback.walk_stack(sys._getframe(1)):
        module, function = frame.f_globals.get("__name__", ""), frame.f_code.co_name
        if module.startswith(_CLOSURES):
            return
        if module == "torch.distributed.distributed_c10d":
            call = function
        elif function == "step" and isinstance(owner := _first_argument(frame), Optimizer):
            raise SamestepError(
                f"{type(owner).__name__}.step calls torch.distributed's {call}. It runs once in "
                "each process, on the whole batch's gradient, so its result would depend on the "
                "process count. Use the optimizer's form for one device, or run the script on "
                "real ranks with `samestep run --ranks`."
            )


def _first_argument(frame: FrameType) -> object:
    code = frame.f_code
    return frame.f_locals.get(code.co_varnames[0]) if code.co_argcount else None
