"""Two things that Python doesn't tell an iterator, and that are found among the live objects.

Neither decides where a run goes on. Each only keeps a point from counting as sure.
"""

import gc
import inspect
import itertools
import traceback
from types import FrameType, GeneratorType, TracebackType

_COUNTERS: dict[type, str] = {
    itertools.islice: "islice",
    itertools.cycle: "itertools.cycle",
    zip: "zip",
    enumerate: "enumerate",
}
_WRAPPERS = (*_COUNTERS, map, filter, itertools.chain, tuple)
_ENDLESS = (GeneratorType, itertools.count, itertools.repeat)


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


class Counters:
    """Finds the iterator with a count of its own, if any, through which a batch is asked for."""

    def __init__(self) -> None:
        self.mark()

    def mark(self) -> None:
        """What is made from now on is young, until the collector's older generations have run."""
        self._collections = [each["collections"] for each in gc.get_stats()[1:]]

    def find(self) -> str:
        before = self._collections
        self.mark()
        young = before == self._collections
        objects = gc.get_objects(0) + gc.get_objects(1) if young else gc.get_objects()
        found = {
            _COUNTERS[type(each)]
            for each in objects
            if type(each) in _COUNTERS and _is_asking(each) and _counts(each)
        }
        return next((name for name in _COUNTERS.values() if name in found), "")


def _is_asking(wrapper: object, depth: int = 6) -> bool:
    """A pass is a generator, and the generators that are running are those that ask for a batch."""
    if isinstance(wrapper, GeneratorType):
        return wrapper.gi_running
    inner = gc.get_referents(wrapper) if depth and type(wrapper) in _WRAPPERS else []
    return any(_is_asking(each, depth - 1) for each in inner)


def _counts(wrapper: object) -> bool:
    """`zip` counts only if one of its members starts again in a resume, as a range does."""
    if type(wrapper) is not zip:
        return True
    members = gc.get_referents(wrapper)[0]
    return not all(isinstance(each, (*_ENDLESS, enumerate)) for each in members)
