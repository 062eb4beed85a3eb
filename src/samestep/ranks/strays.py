"""Finds training that a script has handed to another process, where samestep's group can't follow.

Such a process sums with gloo or NCCL, whose threads have names.
"""

import contextlib
import os
import shlex
from pathlib import Path

_THREADS = ("pt_gloo_", "gloo_tcp_", "pt_nccl_")


def report(ranks: int) -> str | None:
    """For the supervisor, whose session has its ranks and all that they have started."""
    for folder in Path("/proc").glob("[0-9]*"):
        with contextlib.suppress(OSError):  # it has ended meanwhile
            if os.getsid(int(folder.name)) == os.getsid(0) and _has_a_group(folder):
                words = map(os.fsdecode, (folder / "cmdline").read_bytes().split(b"\0")[:-1])
                return (
                    "the script trains in another process, which has made a process group of its "
                    f"own:\n  {shlex.join(words)!r:.300}\nsamestep's group reaches only the script "
                    f"that it starts. Give that one to `samestep run --ranks {ranks}`; or in place "
                    "of mp.spawn, call the function with the variable RANK."
                )
    return None


def _has_a_group(folder: Path) -> bool:
    names = (each.read_text(errors="replace") for each in folder.glob("task/*/comm"))
    return any(each.startswith(_THREADS) for each in names)
