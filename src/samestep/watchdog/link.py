"""Lines of JSON over a socket."""

import contextlib
import json
import socket
from typing import Any

_LONGEST_LINE = 1 << 20


class Link:
    def __init__(self, connection: socket.socket) -> None:
        connection.settimeout(1.0)
        self.connection = connection
        self._unread = b""

    def fileno(self) -> int:
        return self.connection.fileno()

    def send(self, **fields: Any) -> None:
        # A broken link shows at the reading end, where it is dealt with.
        with contextlib.suppress(OSError):
            self.connection.sendall(json.dumps(fields).encode() + b"\n")

    def receive(self) -> list[dict[str, Any]] | None:
        """The lines that are complete, or None once the other end is gone or sends nonsense."""
        try:
            data = self.connection.recv(1 << 16)
            *lines, self._unread = (self._unread + data).split(b"\n")
            messages = [json.loads(line) for line in lines]
        except TimeoutError:
            return []
        except (OSError, ValueError):
            return None
        sound = all(isinstance(each, dict) for each in messages)
        return messages if data and sound and len(self._unread) < _LONGEST_LINE else None
