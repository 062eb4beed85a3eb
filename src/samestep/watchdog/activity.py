"""What a process is doing, as another of its threads sees it."""

import os
import threading
import traceback
from pathlib import Path
from types import FrameType
from typing import Any, NamedTuple

import torch.distributed as dist

from samestep.base import patches, sites
from samestep.watchdog import probe

_COMM = Path(__file__).parents[1] / "comm"
_WAITS = {str(_COMM / f"{name}.py") for name in ("communicator", "transfers", "shared", "fetch")}
_DISTRIBUTED = os.path.dirname(dist.__file__) + os.sep
# The calls that wait for other processes without a `Work`.
_WITHOUT_WORK = ("new_group", "monitored_barrier")


class Activity(NamedTuple):
    site: str
    # Whether it waits for other processes.
    waiting: bool = False
    # The script's own torch.distributed call in which it does so.
    call: str | None = None


class WaitCounter:
    """Gives `Work.wait` a Python frame and a count, until it is closed.

    Collectives block there, on any group, and whether or not they were asynchronous. The count
    tells one long wait from many short ones.
    """

    def __init__(self) -> None:
        self.count = 0
        original, counter = dist.Work.wait, self

        def wait(self: dist.Work, *arguments: Any, **options: Any) -> bool:
            counter.count += 1
            return original(self, *arguments, **options)

        self.close = patches.WORK_WAIT.apply(wait).undo


def look(main: int) -> Activity:
    """`main` is the thread that made the run."""
    frames = probe.stacks()
    lanes = [t.ident for t in threading.enumerate() if t.name.startswith("samestep lane")]
    stacks = [frames[ident] for ident in (main, *lanes) if ident in frames]
    # A thread whose lane doesn't have the turn is idle in scheduler.py.
    frame = next((f for f in stacks if not f.f_code.co_filename.endswith("scheduler.py")), None)
    if frame is None:
        return Activity("a collective")
    if not _WAITS.isdisjoint(probe.files_of(frame)):
        return Activity(_site(frame), waiting=True)
    call = _own_call(frame)
    return Activity(_site(frame), call is not None, call)


def _site(frame: FrameType) -> str:
    """The innermost line of the user's. If an installed package has that, also the script's."""
    lines = [(each.f_code.co_filename, line) for each, line in traceback.walk_stack(frame)]
    lines = [line for line in lines if sites.is_users(line[0])]
    own = next((line for line in lines if "-packages" not in line[0]), None)
    text = sites.describe(lines[0] if lines else None)
    return text if own is None or own is lines[0] else f"{sites.describe(own)} (in {text})"


def _own_call(frame: FrameType) -> str | None:
    """The function of torch.distributed that the script has called, if it waits there."""
    in_work, names = frame.f_code.co_filename == __file__, []
    for each, _ in traceback.walk_stack(frame):
        if sites.is_users(each.f_code.co_filename):
            break
        if each.f_code.co_filename.startswith(_DISTRIBUTED) and each.f_code.co_name != "wrapper":
            names.append(each.f_code.co_name)
    if in_work or any(name in _WITHOUT_WORK for name in names):
        return names[-1] if names else "Work.wait"
    return None
