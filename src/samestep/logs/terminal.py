"""A status line at the foot of a terminal, which gives way to all other output."""

import os
from typing import TextIO

_BAR_COLUMNS = range(10, 41)


def is_terminal(stream: TextIO | None) -> bool:
    # A script's own stand-in for a stream may have only `write` and `flush`.
    whole = all(hasattr(stream, name) for name in ("isatty", "fileno", "encoding"))
    return stream is not None and whole and stream.isatty() and os.environ.get("TERM") != "dumb"


class StatusLine:
    """It uses no colour and no escape code, only the carriage return."""

    def __init__(self, stream: TextIO) -> None:
        self._stream = stream
        self._pid = os.getpid()
        self._drawn = 0
        self._line_is_taken = False

    def draw(self, text: str, fraction: float | None) -> None:
        if self._line_is_taken:
            return
        columns = os.get_terminal_size(self._stream.fileno()).columns or 80
        room = min(columns - len(text) - 8, _BAR_COLUMNS[-1])
        if fraction is not None and room in _BAR_COLUMNS:
            full, empty = "█░" if "utf" in (self._stream.encoding or "").lower() else "#-"
            done = int(fraction * room)
            text = f"{int(fraction * 100):3}% {full * done}{empty * (room - done)}  {text}"
        # It fills the line, so that what another process prints begins on the next one.
        self._write(f"\r{text[:columns]:<{columns}}")
        self._drawn = columns

    def clear(self) -> None:
        if self._drawn and os.getpid() == self._pid:
            drawn, self._drawn = self._drawn, 0
            self._write(f"\r{' ' * drawn}\r")

    def give_way(self, stream: TextIO, text: str) -> None:
        """The script is about to write `text`. An unfinished line, such as its own bar, stays."""
        if text:
            self.clear()
            if is_terminal(stream):
                self._line_is_taken = not text.endswith(("\n", "\r"))

    def _write(self, text: str) -> None:
        self._stream.write(text)
        self._stream.flush()
