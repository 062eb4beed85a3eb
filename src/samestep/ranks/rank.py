"""A rank's life: from the fork, through the script, to its exit."""

import atexit
import contextlib
import os
import sys
import threading
import traceback
from types import TracebackType

import torch

from samestep.base import patches, seeds, sites
from samestep.base.errors import PeerError, SamestepError
from samestep.comm import devices, placement
from samestep.ranks import script, takeover
from samestep.ranks.backend import Backend
from samestep.ranks.job import Job
from samestep.ranks.seat import Seat
from samestep.watchdog.daemon import Link
from samestep.watchdog.ranks import SHARING_ADVICE

# In characters. It must fit in a line of the link, however it is escaped.
_LONGEST_REPORT = 60_000
# It keeps replaced kernels alive.
_never_closed = contextlib.ExitStack()


def run(job: Job, seat: Seat, link: Link) -> None:
    os.environ.update(seat.variables)
    placement.take_place_as_rank()
    backend = Backend(job, seat)
    takeover.install(backend)
    reporter = _Reporter(seat, backend, link)
    seeds.seed_process(seeds.derive(seeds.named(job.seed, "ranks"), seat.rank))
    if job.pins_kernels:
        device = torch.device(devices.accelerator()[0])
        devices.make_deterministic(device, _never_closed, job.deterministic == "warn")
    devices.keep_freed_memory()
    if seat.turn:
        seat.turn.take()
    try:
        script.run(job.arguments, speaks=seat.rank == 0)
    except SystemExit as stop:
        reporter.note_exit(stop)
        raise
    reporter.note_exit(SystemExit())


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
        if os.getpid() == self._backend.pid:
            self._report(error)
        else:
            self._earlier_hook(kind, error, trace)

    def _report(self, error: BaseException) -> None:
        self._has_failed = True
        # A call in a `finally` block fails too, and would hide the script's own error.
        while isinstance(error, SamestepError) and isinstance(error.__context__, Exception):
            if error.__suppress_context__:
                break
            error = error.__context__
        lines = [line for _, line in traceback.walk_tb(error.__traceback__)]
        self._send(
            kind="failed",
            report=_describe(error, self._seat.rank),
            # Reports with one gist tell of one fault. Their words may differ, as in free memory.
            gist=f"{type(error).__name__} {lines}",
            guilt=0
            if isinstance(error, PeerError)
            else 1
            if isinstance(error, SamestepError)
            else 2,
            interrupted=isinstance(error, KeyboardInterrupt),
        )

    def _at_exit(self) -> None:
        if os.getpid() == self._backend.pid:
            if self._seat.turn:
                self._seat.turn.give()
            if unseen := self._backend.close(self._has_failed):
                self._report(unseen)


def _describe(error: BaseException, rank: int) -> str:
    trace = error.__traceback__
    if isinstance(error, KeyboardInterrupt):
        return f"interrupted, with rank {rank} at {_last_site(trace)}."
    if isinstance(error, SamestepError):
        return f"the run failed in rank {rank}, at {_last_site(trace)}:\n{error}"
    while trace and not sites.is_users(trace.tb_frame.f_code.co_filename):
        trace = trace.tb_next  # those of the fork
    lines = traceback.format_exception(type(error), error, trace)
    return f"rank {rank} failed:\n{''.join(lines).rstrip()[-_LONGEST_REPORT:]}{_advice(error)}"


def _advice(error: BaseException) -> str:
    is_memory = isinstance(error, MemoryError | torch.OutOfMemoryError)
    if is_memory or any(each in str(error) for each in ("out of memory", "can't allocate memory")):
        return f"\n{SHARING_ADVICE}"
    if "does not have a deterministic implementation" in str(error):
        return "\nUse another operation, or give up equal bits with --deterministic warn."
    if "num_nodes" in str(error):  # Lightning's, if its counts don't give the world size
        nodes, each = os.environ.get("GROUP_WORLD_SIZE"), os.environ.get("LOCAL_WORLD_SIZE")
        return f"\nThe script sees {nodes} node(s), and {each} rank(s) on this one."
    return ""


def _last_site(trace: TracebackType | None) -> str:
    return sites.describe_stack(reversed(list(traceback.walk_tb(trace))))
