"""Writes a run's trace, and holds a resume to what is in it already."""

import functools
import mmap
import os
import shutil
import time
from collections import deque
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import IO, Any

from samestep.base import limits
from samestep.base.errors import SamestepError, notice
from samestep.comm.communicator import Communicator
from samestep.comm.values import from_main
from samestep.trace import arithmetic, rows
from samestep.trace.rows import Row

# The conditions that change the bits for certain. Of the others, the kernels and the rows decide.
_DECISIVE = "lanes", "threads", "precision", "compress", "no_sync"
# A stop has time for one more step if the last took less.
_SHORT_STEP_S = 5.0
_GO_ON = (
    'To go on all the same, set SAMESTEP_ON_CHANGE=continue, or the option on_change="continue".'
)


class Trace:
    """Every process has one, and makes the same calls. The main one alone has the file.

    The file is never worth an error: what can't be read isn't compared, and a full disk is
    reported by the next save.
    """

    def __init__(
        self, path: Path, comm: Communicator, conditions: dict[str, Any], on_change: str | None
    ) -> None:
        """Without `on_change` the run doesn't promise its bits, and nothing is compared."""
        self.path, self.comm, self._conditions = path, comm, conditions
        self._on_change = on_change
        # It hears of what a report should show.
        self.on_event: Callable[..., None] = _nobody
        # That of the last committed call.
        self.seal = ""
        # Whether the file has rows of calls that are still to come.
        self.is_ahead = False
        # Whether the optimizers' hyper-parameters are meant to differ from those in the file.
        self.allows_other_settings = False
        self._saved: dict[str, Any] = {}
        self._source, self._others = path, list[str]()
        self._file: IO[bytes] | None = None
        # Where the next line goes, and whether the file has been cut there.
        self._end, self._is_cut = 0, False
        self._notes: list[bytes] = []
        self._needs_heading, self._refusal = True, ""
        self._compared, self._comparison = 0, rows.Comparison()
        self._matched, self._has_other_torch = 0, False
        self._added_at, self._step_s = time.monotonic(), 0.0
        # A main process that is lost may not have written these.
        self._last_rows: deque[Row] = deque(maxlen=3)
        self._closing_row: Row | None = None

    # A resume.

    def resume(
        self, saved: dict[str, Any], seal: str | None, calls: int, source: Path | None = None
    ) -> None:
        """From a checkpoint with the conditions `saved`. One from before the trace has no `seal`.

        `source` is the trace of that checkpoint's run, if this is another folder.
        """
        self._saved, self.seal, self._source = saved, seal or "", source or self.path
        if seal is None or saved.get("rounding") != self._conditions["rounding"]:
            self.go_on_anyway()
        is_found, is_ahead = self.comm.payloads("the trace", self._find(calls))[0]
        self._needs_heading = not is_found or saved != self._conditions
        self.is_ahead = is_ahead and self._on_change is not None

    def _find(self, calls: int) -> tuple[bool, bool]:
        """Goes to the end of the checkpoint's row. Whether it is there, and another follows."""
        if self.comm.rank:
            return False, False
        with suppress(OSError, ValueError, limits.LimitError), self._source.open("rb") as file:
            with mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as data:
                file.seek(max(0, data.rfind(b'{"call":%d,' % calls)))
            row = rows.parse(file.readline(limits.FILE_BYTES)) if calls else None
            if not calls or (isinstance(row, Row) and row.seal == self.seal and not row.kind):
                self._end = file.tell() if calls else 0
                return bool(calls), self._next_row(file) is not None
            file.seek(0)
            for each in rows.entries(file, self._source):
                if isinstance(each, Row) and (each.call > calls or each.kind):
                    break
                self._end = file.tell()
        return False, False

    def _next_row(self, file: IO[bytes]) -> Row | None:
        """The one that the next call must match. It leaves the file behind that row."""
        file.seek(self._end)
        found = next((e for e in rows.entries(file, self._source) if isinstance(e, Row)), None)
        return found if found and found.kind in ("", rows.TRIAL) else None

    @property
    def compares(self) -> bool:
        return self._on_change is not None

    @property
    def is_unproven(self) -> bool:
        """Whether the next call would be the first to show that the updates differ."""
        return self.is_ahead and self._compared < 2

    def go_on_anyway(self) -> None:
        """For a run that goes back on purpose, as to get around a spike."""
        self._on_change = self._on_change and "continue"

    def begin(self, step: int) -> None:
        """Before the first call after a resume, which makes step `step`."""
        self.require_no_refusal()
        saved, now, self._saved = self._saved, self._conditions, {}
        if not saved:
            return
        names = rows.changed({"compress": None, "no_sync": False, **saved}, now)
        said = {each: f"{each} was {saved.get(each)} and is now {now[each]}" for each in names}
        self._others = [said[each] for each in ("torch", "device") if each in said]
        changes, fix = [said[each] for each in _DECISIVE if each in said], "Set that back."
        if "arithmetic" in names and (
            kinds := rows.changed(saved["arithmetic"]["kernels"], now["arithmetic"]["kernels"])
        ):
            because = f" ({', '.join(self._others)})" * bool(self._others)
            changes.append(f"this machine rounds differently in {' and in '.join(kinds)}{because}")
            fix = arithmetic.to_get(saved["arithmetic"], now["arithmetic"]).strip()
            fix = fix or "Resume on the kind of device, and with the torch, that the run had."
        if "arithmetic" not in saved:
            changes += self._others
        if saved.get("rounding", 1) != now["rounding"]:
            changes.append("this release of samestep rounds differently in some cases")
        self._has_other_torch = "torch" in names
        if changes:
            self.is_ahead = False
            self.found_change(step, f"from step {step} on: {'; '.join(changes)}", fix)

    def require_no_refusal(self) -> None:
        """A script may have caught it."""
        if self._refusal:
            raise SamestepError(self._refusal)

    def found_other_data(self, step: int, loader: str) -> None:
        what = f"that was saved in this folder: {loader} has other data"
        self.found_change(step, what, "Give it the data that it had.")

    def found_change(self, step: int, what: str, fix: str) -> None:
        """Every process calls this. It raises, or marks the place."""
        if self._on_change == "stop":
            self._refusal = (
                f"This resume differs from the run {what}.\n{fix} No checkpoint was touched. "
                f"{_GO_ON} To start afresh, use another folder."
            )
            raise SamestepError(self._refusal)
        self._notes.append(rows.note(change=what, step=step))
        if not self.comm.rank:
            notice(f"going on with other bits than an unbroken run's. It differs {what}.")
            self.on_event("change", step=step, what=what)

    # Each call.

    def add(self, row: Row, settings: Callable[[], dict[str, Any]]) -> None:
        """`settings` gives the hyper-parameters of that call, by name."""
        self.require_no_refusal()
        now = time.monotonic()
        self._added_at, self._step_s = now, now - self._added_at
        if self.is_ahead and self._is_known(row):
            pass
        elif not self.comm.rank:
            if self._needs_heading and row.kind != rows.END:
                self._needs_heading = False
                self._notes.append(rows.note(conditions=settings() | self._conditions))
            self._write(row)
        self._closing_row = row if row.kind else None
        if not row.kind:
            self.seal = row.seal
            self._last_rows.append(row)

    def inherit(self) -> bool:
        """This process takes the place of the main one. False if it can't continue the file."""
        if self.is_ahead or not self._last_rows:
            return False
        first, *others = self._last_rows
        self._source, self._needs_heading, self._notes = self.path, False, []
        self.seal, seal = first.seal, self.seal
        is_found, self.seal = self._find(first.call)[0], seal
        for row in filter(None, [*others, self._closing_row]) if is_found else ():
            self._write(row)
        return is_found

    def wants_a_trial(self, has_next_step: bool) -> bool:
        """At a stop: whether to compute one more step, so that the resume has one to match."""
        is_wanted = self.compares and not self.is_ahead and self._step_s < _SHORT_STEP_S
        return all(self.comm.poll("save", is_wanted and has_next_step))

    def _is_known(self, row: Row) -> bool:
        """Whether the file has this row, so that it needn't be written."""
        self._compared += 1
        compare = functools.cache(lambda: self._compare(row))
        ask = functools.partial(from_main, self.comm, "the trace", compare)
        parting, is_known, self.is_ahead = self.comm.attempts.repeat(ask)
        if parting:
            parting = rows.Parting(*parting)
            if self.allows_other_settings and parting.cause == "settings":
                self.go_on_anyway()
            since = "".join(f" Since then, {each}." for each in self._others)
            self.found_change(parting.step, str(parting), parting.hint + since)
        elif not (self.is_ahead or self.comm.rank) and self._matched:
            self.on_event("verified", step=row.step, calls=self._matched)
        return bool(is_known)

    def _compare(self, row: Row) -> tuple[rows.Parting | None, bool, bool]:
        with suppress(OSError, limits.LimitError), self._source.open("rb") as file:
            old = self._next_row(file)
            if old is None or old.call < row.call:
                return None, False, False
            # Its line is damaged; or the script may catch the error, as it did then.
            if old.call > row.call or (row.kind == rows.FAILED and old.seal != row.seal):
                return None, True, True
            if parting := self._comparison.add(old, row):
                return parting, False, False
            # Before the update, since no later row may show it. A new torch may add keys.
            if old.settings != row.settings and not self._has_other_torch:
                return rows.other_settings(row.step), False, False
            if row.kind:
                return None, True, True
            self._matched += 1
            if old.kind:
                return None, False, False
            self._end = file.tell()
            return None, True, self._next_row(file) is not None
        return None, False, False

    def _write(self, row: Row) -> None:
        notes, self._notes = b"".join(self._notes), []
        line = row.line()
        try:
            descriptor = (self._file or self._open()).fileno()
            if not self._is_cut:
                os.ftruncate(descriptor, self._end)
            os.pwrite(descriptor, notes + line, self._end)
        except OSError:
            return
        self._end += len(notes) + (0 if row.kind else len(line))
        self._is_cut = not row.kind

    def _open(self) -> IO[bytes]:
        if self._source != self.path:
            with suppress(OSError):
                shutil.copyfile(self._source, self.path)
            self._source = self.path
        self._file = open(os.open(self.path, os.O_RDWR | os.O_CREAT, 0o666), "rb")  # noqa: SIM115
        self._end = min(self._end, self._file.seek(0, os.SEEK_END))
        return self._file

    def close(self) -> None:
        if self._file:
            self._file.close()
        self._file, self.on_event = None, _nobody  # which ends a cycle of references


def _nobody(event: str, **fields: Any) -> None:
    pass
