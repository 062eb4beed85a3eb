"""Under `--min-processes`: which launcher leads, once the first host may be lost.

Each launcher serves a store, and the hosts meet in the leader's. The processes' roll call says
which hosts are left, and the first of those leads. It tells those that it misses, over UDP, so that
a host that was cut off or has been started again finds the others.
"""

import contextlib
import json
import socket
import threading
import time
from typing import NamedTuple

_EVERY_S = 0.5


class MeetingPoint(NamedTuple):
    """Where the hosts meet. A later `term` replaces an earlier one."""

    term: int
    address: str
    port: int


class Herald:
    def __init__(self, run_id: str, own: tuple[str, int]) -> None:
        """It listens where this launcher's store does."""
        self._run_id, self._socket = run_id, socket.socket(type=socket.SOCK_DGRAM)
        with contextlib.suppress(OSError):  # it can still tell others
            self._socket.bind(own)
        self._socket.setblocking(False)
        # While this launcher leads: its seat, and the other launchers that it has ever known.
        self.seat: MeetingPoint | None = None
        self.known: frozenset[tuple[str, int]] = frozenset()
        self.has_heard_the_end = False
        threading.Thread(target=self._serve, name="samestep herald", daemon=True).start()

    def _serve(self) -> None:
        while True:
            self.tell(is_the_end=False)
            time.sleep(_EVERY_S)

    def tell(self, is_the_end: bool) -> None:
        for address in self.known if (seat := self.seat) else ():
            with contextlib.suppress(OSError):
                self._socket.sendto(json.dumps([self._run_id, seat, is_the_end]).encode(), address)

    def newest(self, seat: MeetingPoint) -> MeetingPoint:
        """`seat`, or a later one that has been heard of."""
        while True:
            try:
                data = self._socket.recv(4096)
            except OSError:
                return seat
            with contextlib.suppress(ValueError, TypeError):
                run_id, fields, is_the_end = json.loads(data)
                if run_id == self._run_id and (heard := MeetingPoint(*fields)).term >= seat.term:
                    seat = heard if heard.term > seat.term else seat
                    self.has_heard_the_end |= is_the_end
