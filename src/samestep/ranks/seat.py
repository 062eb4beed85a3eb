"""What the supervisor prepares for a rank before it forks it."""

import mmap
import socket
from typing import NamedTuple

from samestep.comm.post import Addresses
from samestep.comm.shared import Arena
from samestep.ranks.turns import Turn


class Cells:
    """Numbers that the rank and the supervisor share, also after a kill."""

    def __init__(self) -> None:
        numbers = memoryview(mmap.mmap(-1, 4 * 8)).cast("Q")
        self.calls, self.tally = numbers[:1], numbers[1:3]
        # The number of the call that the rank may not make yet, or 0. The supervisor writes it.
        self.gate = numbers[3:]


class Seat(NamedTuple):
    rank: int
    # torchrun's variables for it.
    variables: dict[str, str]
    addresses: Addresses
    listeners: list[socket.socket]
    arena: Arena
    cells: Cells
    turn: Turn | None
