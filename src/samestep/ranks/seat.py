"""What the supervisor prepares for a rank before it forks it."""

import mmap
import socket
from typing import NamedTuple

from samestep.comm.post import Addresses
from samestep.comm.shared import Arena
from samestep.ranks.turns import Turn


class Cells:
    """Counters that the rank writes and the supervisor reads, also after a kill."""

    def __init__(self) -> None:
        numbers = memoryview(mmap.mmap(-1, 3 * 8)).cast("Q")
        self.calls, self.tally = numbers[:1], numbers[1:]


class Seat(NamedTuple):
    rank: int
    # torchrun's variables for it.
    variables: dict[str, str]
    addresses: Addresses
    listeners: list[socket.socket]
    arena: Arena
    cells: Cells
    turn: Turn | None
