"""Refuses at the start a run on several hosts that could save but never resume."""

import contextlib
import os
import time
from pathlib import Path

from samestep.comm import Communicator
from samestep.errors import SamestepError, numbered

_PATIENCE_S = 3.0


def require_shared(folder: Path, transport: Communicator) -> None:
    """Every process calls this, once the main one has written its name into the folder's lock."""

    def holder() -> str:
        with contextlib.suppress(OSError):
            os.listdir(folder)  # makes NFS look again
            return (folder / ".lock").read_text(errors="replace")
        return ""

    expected = transport.all_gather("Run()", holder())[0].payload
    deadline = time.monotonic() + _PATIENCE_S
    while holder() != expected and time.monotonic() < deadline:
        time.sleep(0.1)
    seen = transport.all_gather("Run()", holder() == expected)
    if blind := [rank for rank, message in enumerate(seen) if not message.payload]:
        raise SamestepError(
            f"{numbered('Process', blind[:8])} can't see process 0's folder, so the run couldn't "
            f"resume. Put {folder} on storage that all hosts share, or pass no folder."
        )
