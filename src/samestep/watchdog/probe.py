"""Finds out whether the device gets on with its work, which a blocked host can't tell."""

import gc
import os
import sys
import threading
import time
import traceback
from collections.abc import Iterator
from operator import methodcaller
from types import FrameType

import torch

from samestep.base import sites
from samestep.comm.communicator import Communicator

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
        self._comm, self._module = comm, torch.get_device_module(comm.device)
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
        self._module.set_device(self._comm.device)
        while not self._closed.wait(_EVERY_S):
            # Only near a step, since a query would break the script's capture of a CUDA graph.
            if self._is_in_step() or calls != self._comm.calls:
                calls, self._since = self._comm.calls, time.monotonic()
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
