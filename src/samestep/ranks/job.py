"""What `samestep run --ranks` was asked for. The launcher hands it to each host's supervisor."""

from typing import NamedTuple

# How long the script's handler of a signal may take to save, if something else waits for the end.
SAVE_S = 300.0


class Job(NamedTuple):
    ranks: int
    # How many ranks of this host compute at a time.
    at_once: int
    # How many of this host's accelerators they use.
    devices: int
    # What would follow `python`.
    arguments: list[str]
    seed: int
    # "on", "warn" or "off".
    deterministic: str
    timeout_s: float
    # The folder in which each rank lists its calls, for `check` and `diff`; or empty.
    trace: str

    @property
    def pins_kernels(self) -> bool:
        return bool(self.devices) and self.deterministic != "off"
