"""Python doesn't tell an iterator whether a `break` or an exception is leaving its loop."""

import gc
import inspect
import traceback
from types import FrameType, TracebackType


def is_failing() -> bool:
    """While an iterator is closed: whether an exception is leaving the loop, and not a `break`."""
    # A generator in between, such as tqdm's, is being left by an exception in either case.
    stack = (frame for frame, _ in traceback.walk_stack(inspect.currentframe()))
    script = next((each for each in stack if not _is_in_between(each)), None)
    if script is None:
        return True  # the iterator has outlived the script, so only an exception can have held it
    for trace in gc.get_referrers(script):
        if type(trace) is TracebackType and (trace.tb_lasti == script.f_lasti or _flies(trace)):
            return True
    return False


def _is_in_between(frame: FrameType) -> bool:
    is_ours = frame.f_globals.get("__name__", "").startswith("samestep.position")
    return is_ours or bool(frame.f_code.co_flags & inspect.CO_GENERATOR)


def _flies(trace: TracebackType) -> bool:
    """After a `finally`. An exception that was caught earlier lives on only if something has it."""
    errors = [each for each in gc.get_referrers(trace) if isinstance(each, BaseException)]
    return bool(errors) and len(gc.get_referrers(errors.pop())) == 0
