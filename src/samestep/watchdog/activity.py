"""What a process is doing, as another of its threads sees it."""

import gc
import os
import sys
import threading
import time
import traceback
from collections.abc import Iterator
from operator import methodcaller
from pathlib import Path
from types import FrameType
from typing import Any, NamedTuple

import torch
import torch.distributed as dist

from samestep.base import patches, sites
from samestep.comm.communicator import Communicator

_COMM = Path(__file__).parents[1] / "comm"
_WAITS = {str(_COMM / f"{name}.py") for name in ("communicator", "transfers", "shared")}
_ROLL_CALL = str(_COMM.parent / "survival/roster.py")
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
    frames = stacks()
    lanes = [t.ident for t in threading.enumerate() if t.name.startswith("samestep lane")]
    tops = [frames[ident] for ident in (main, *lanes) if ident in frames]
    # A thread whose lane doesn't have the turn is idle in scheduler.py.
    frame = next((f for f in tops if not f.f_code.co_filename.endswith("scheduler.py")), None)
    if frame is None:
        return Activity("a collective")
    if frame.f_code.co_filename == _ROLL_CALL:  # which has limits of its own
        return Activity("a roll call")
    if not _WAITS.isdisjoint(files_of(frame)):
        return Activity(sites.describe_stack(traceback.walk_stack(frame)), waiting=True)
    call = _own_call(frame)
    return Activity(sites.describe_stack(traceback.walk_stack(frame)), call is not None, call)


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


# Finds out whether the device gets on with its work, which a blocked host can't tell.


_EVERY_S = 0.25
_STEP = os.path.join(sites.PACKAGE, "engine", "")


def files_of(frame: FrameType) -> Iterator[str]:
    return (each.f_code.co_filename for each, _ in traceback.walk_stack(frame))


def stacks() -> dict[int, FrameType]:
    """The innermost frame of each other thread."""
    frames: dict[int, FrameType]
    if sys.version_info < (3, 12) and gc.isenabled():
        # There the collector may run while `_current_frames` holds the lock on the threads' list,
        # and wait for that lock to free a threading.local. No bytecode runs between these three
        # calls, so no other thread or forked child finds the collector switched off.
        _, frames, _ = map(methodcaller("__call__"), (gc.disable, sys._current_frames, gc.enable))
    else:
        frames = sys._current_frames()
    # Or the caller's frame would refer to itself, and keep the others' tensors until a collection.
    del frames[threading.get_ident()]
    return frames


class Probe:
    """It queues a mark behind the device's work, and looks whether that is reached."""

    def __init__(self, comm: Communicator) -> None:
        self.marks = 0
        self._closed = threading.Event()
        self._main = threading.get_ident()
        self.comm, self._module = comm, torch.get_device_module(comm.device)
        self._stream = self._module.current_stream(comm.device)
        self._since: float | None = None
        self._thread = threading.Thread(target=self._serve, name="samestep probe", daemon=True)
        self._thread.start()

    @property
    def stalled_s(self) -> float:
        since = self._since
        return 0.0 if since is None else time.monotonic() - since

    def _is_in_step(self) -> bool:
        frame = stacks().get(self._main)
        return frame is not None and any(each.startswith(_STEP) for each in files_of(frame))

    def _serve(self) -> None:
        calls = 0
        self._module.set_device(self.comm.device)
        while not self._closed.wait(_EVERY_S):
            # Only near a step, since a query would break the script's capture of a CUDA graph.
            if self._is_in_step() or calls != self.comm.calls:
                calls, self._since = self.comm.calls, time.monotonic()
                try:
                    mark = self._stream.record_event()
                    while not mark.query() and not self._closed.wait(_EVERY_S):
                        pass
                except RuntimeError:
                    return  # the device has failed, and the script's next call raises that
                finally:
                    self.marks, self._since = self.marks + 1, None

    def close(self) -> None:
        self._closed.set()
        self._thread.join(1.0)
