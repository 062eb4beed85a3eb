"""The step at which the loops that are open will end."""

from collections.abc import Iterable

from samestep.loop.loader import Loader
from samestep.loop.state import TrainState


def last_step(train_state: TrainState, loaders: Iterable[Loader]) -> int | None:
    """Called right after a step. None where the loops and the loader's length don't tell it."""
    loops = train_state.open_loops()
    if not loops:
        return None
    left, length = 0, 1  # of the body of the loop at hand, from the inside out
    if loops[-1][1]:
        lead = train_state.iterators.lead(train_state.context)
        if lead is None or lead.cycle is not None:
            return None
        loader = next((each for each in loaders if each.state_dict()["name"] == lead.loader), None)
        if loader is None:
            return None
        try:
            left, length = max(0, len(loader) - loader.position), len(loader)
        except TypeError:  # an iterable dataset that doesn't say
            return None
    for loop, _ in reversed(loops):
        left += (loop.total - loop.done - 1) * length
        length *= loop.total
    return train_state.steps + left
