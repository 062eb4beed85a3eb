"""A rank's life: from the fork, through the script, to its exit."""

import atexit
import contextlib
import os
import runpy
import sys
import threading
import traceback
from types import TracebackType

import torch

from samestep.base import patches, seeds, sites
from samestep.base.errors import PeerError, SamestepError
from samestep.comm import devices, placement
from samestep.ranks import takeover
from samestep.ranks.backend import Backend
from samestep.ranks.job import Job
from samestep.ranks.seat import Seat
from samestep.watchdog.daemon import Link
from samestep.watchdog.ranks import SHARING_ADVICE

# In characters. It must fit in a line of the link, however it is escaped.
_LONGEST_REPORT = 60_000


def run(job: Job, seat: Seat, link: Link) -> None:
    os.environ.update(seat.variables)
    placement.take_place_as_rank()
    backend = Backend(job, seat)
    takeover.install(backend)
    reporter = _Reporter(seat, backend, link)
    seeds.seed_process(seeds.derive(seeds.named(job.seed, "ranks"), seat.rank))
    if job.pins_kernels:
        device = torch.device(devices.accelerator()[0])
        # The stack is never closed.
        devices.make_deterministic(device, contextlib.ExitStack(), job.deterministic == "warn")
    devices.keep_freed_memory()
    if seat.turn:
        seat.turn.take()
    try:
        _run_script(job.arguments)
    except SystemExit as stop:
        reporter.note_exit(stop)
        raise


def _run_script(arguments: list[str]) -> None:
    """As `python ARGUMENTS` would."""
    if arguments[0] == "-m":
        sys.argv[:] = arguments[1:]
        runpy.run_module(arguments[1], run_name="__main__", alter_sys=True)
        return
    sys.argv[:] = arguments
    if not getattr(sys.flags, "safe_path", False):
        sys.path[0] = os.path.dirname(os.path.realpath(arguments[0]))
    runpy.run_path(os.path.abspath(arguments[0]), run_name="__main__")


class _Reporter:
    """Tells the supervisor what the rank does, and how it has failed."""

    def __init__(self, seat: Seat, backend: Backend, link: Link) -> None:
        self._seat, self._backend, self._link = seat, backend, link
        self._sending = threading.RLock()
        self._has_failed, self._exit_site = False, ""
        self._earlier_hook = sys.excepthook
        patches.EXCEPTHOOK.apply(self._on_uncaught)
        # Handlers run in reverse order, so the script's own can still use its groups.
        atexit.register(self._at_exit)
        threading.Thread(target=self._serve, name="samestep status", daemon=True).start()

    def _send(self, **news: object) -> None:
        if os.getpid() == self._backend.pid:
            with self._sending:
                self._link.send(**news)

    def _serve(self) -> None:
        while (messages := self._link.receive()) is not None:
            if any(each["kind"] == "end" for each in messages):
                self._backend.carrier.fail(PeerError("The run has ended in another rank."))
            status = self._backend.status()
            self._send(kind="status", **{**status, "site": self._exit_site or status["site"]})

    def note_exit(self, stop: SystemExit) -> None:
        self._has_failed = bool(stop.code)
        self._exit_site = _last_site(stop.__traceback__)
        self._send(kind="exiting", site=self._exit_site)

    def _on_uncaught(
        self, kind: type[BaseException], error: BaseException, trace: TracebackType | None
    ) -> None:
        if os.getpid() != self._backend.pid:
            self._earlier_hook(kind, error, trace)
            return
        self._has_failed = True
        self._send(
            kind="failed",
            report=self._describe(error, trace),
            guilt=0 if isinstance(error, PeerError) else 2,
            interrupted=isinstance(error, KeyboardInterrupt),
        )

    def _describe(self, error: BaseException, trace: TracebackType | None) -> str:
        rank, site = self._seat.rank, _last_site(trace)
        if isinstance(error, KeyboardInterrupt):
            return f"interrupted, with rank {rank} at {site}."
        if isinstance(error, SamestepError):
            return f"the run failed in rank {rank}, at {site}:\n{error}"
        while trace and not sites.is_users(trace.tb_frame.f_code.co_filename):
            trace = trace.tb_next  # those of the fork and of runpy
        lines = traceback.format_exception(type(error), error, trace)
        text = f"rank {rank} failed:\n{''.join(lines).rstrip()[-_LONGEST_REPORT:]}"
        words = "out of memory", "can't allocate memory"
        is_memory = isinstance(error, MemoryError | torch.OutOfMemoryError)
        if is_memory or any(each in str(error) for each in words):
            text += f"\n{SHARING_ADVICE}"
        return text

    def _at_exit(self) -> None:
        if os.getpid() == self._backend.pid:
            if self._seat.turn:
                self._seat.turn.give()
            self._backend.close(self._has_failed)


def _last_site(trace: TracebackType | None) -> str:
    return sites.describe_stack(reversed(list(traceback.walk_tb(trace))))
