"""Refuses at the start a run on several hosts that could save but never resume."""

import contextlib
import os
import time
from pathlib import Path

from samestep.comm.communicator import Communicator
from samestep.errors import SamestepError, numbered

_PATIENCE_S = 3.0


def require_shared(folder: Path, comm: Communicator) -> None:
    """Every process calls this, once the main one has written its name into the folder's lock."""

    def holder() -> str:
        with contextlib.suppress(OSError):
            os.listdir(folder)  # makes NFS look again
            return (folder / ".lock").read_text(errors="replace")
        return ""

    expected = comm.payloads("Run()", holder())[0]
    deadline = time.monotonic() + _PATIENCE_S
    while holder() != expected and time.monotonic() < deadline:
        time.sleep(0.1)
    seen = comm.payloads("Run()", holder() == expected)
    if blind := [rank for rank, sees in enumerate(seen) if not sees]:
        raise SamestepError(
            f"{numbered('Process', blind[:8])} can't see process 0's folder, so the run couldn't "
            f"resume. Put {folder} on storage that all hosts share, or pass no folder."
        )
