"""A process's peak memory, from Linux's own high-water mark, which misses no short spike."""

import contextlib
import os
from pathlib import Path


def _fields(path):
    """The numbers of a file in /proc, in MB where they are sizes."""
    rows = (line.split() for line in Path(path).read_text().splitlines())
    return {
        row[0].rstrip(":"): int(row[1]) * 1024 / 1e6 if row[-1] == "kB" else int(row[1])
        for row in rows
        if len(row) > 1 and row[1].isdecimal()
    }


def _helpers_mb():
    """The private memory of this process's children, such as samestep's watchdog."""
    total = 0.0
    for path in Path("/proc").glob("[0-9]*/status"):
        with contextlib.suppress(OSError):  # it has ended meanwhile
            status = _fields(path)
            total += status.get("RssAnon", 0) if status["PPid"] == os.getpid() else 0
    return total


class Peak:
    """Call `note` after each phase of the work, while the other processes are alive.

    `resident_mb` is the peak resident size, which counts a shared page in every process.

    `counted_once_mb` is private memory, plus this process's share of shared buffers, plus its
    helpers. Pages inherited from the fork server count as private, as they would be in a script.
    Libraries' pages are left out: the host has one copy, whoever runs.

    The kernel keeps a peak of the whole resident size only. Libraries and shared buffers stop
    growing after the first steps, so in a later phase that peak less their size is the private
    peak. That is why each `note` starts the kernel's mark afresh.
    """

    def __init__(self):
        self.resident_mb = self.counted_once_mb = 0.0

    def note(self):
        status = _fields("/proc/self/status")
        private = status["VmHWM"] - status["RssFile"] - status["RssShmem"]
        share = _fields("/proc/self/smaps_rollup")["Pss_Shmem"]
        self.resident_mb = max(self.resident_mb, status["VmHWM"])
        self.counted_once_mb = max(self.counted_once_mb, private + share + _helpers_mb())
        Path("/proc/self/clear_refs").write_text("5")
