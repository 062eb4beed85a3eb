"""The errors that samestep raises, and its one-line notices."""

import ctypes
import os
import sys
import threading
import traceback
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from typing import NoReturn

from samestep.base import statuses


class SamestepError(RuntimeError):
    """A mistake or failure whose message names the cause and the fix."""


class PeerError(SamestepError):
    """Another process failed or left; this one is a bystander."""


class BackendError(PeerError):
    """NCCL has failed, for a reason of its own or because another process has."""


class NeedsRestart(SamestepError):
    """After a takeover, a call needs something that only a lost process had."""


class Repeat(BaseException):
    """On every process: the call must be made again. It is no `Exception`, since nothing failed."""


class Regrouped(Repeat):
    """A process was lost in it."""


def notice(text: str) -> None:
    print(f"samestep: {text}", file=sys.stderr, flush=True)


# What this run has said once, by topic.
notices: dict[str, str] = {}


def notice_once(topic: str, text: str) -> None:
    """Once in each run."""
    if topic not in notices:
        notices[topic] = text
        notice(text)


def forget_notices() -> None:
    notices.clear()


def report(error: SamestepError) -> None:
    """For an error that ends the process: its message alone, and once for the whole run."""
    if getattr(error, "samestep_watched", False):
        sys.excepthook(type(error), error, error.__traceback__)
    else:
        notice(str(error))


@contextmanager
def cleaning_up_after(error: BaseException | None) -> Iterator[None]:
    """If `error` is a failure, what fails in this block is mentioned, and doesn't hide it."""
    try:
        yield
    except SamestepError as later:
        if not isinstance(error, Exception):
            raise
        if str(later) != str(error) and not isinstance(later, PeerError):
            notice(str(later))


def fail_in_an_exit_handler(error: Exception) -> None:
    """Python would print the error and still exit with 0.

    Its handlers can't set the status. One of the C library's runs after them, and can.
    """
    report(error if isinstance(error, SamestepError) else SamestepError(traceback.format_exc()))
    sys.stdout.flush()
    if threading.main_thread().is_alive():  # they are being run by hand, so no `exit` follows
        os._exit(statuses.FAILED)
    libc = ctypes.CDLL(None)
    libc["__cxa_atexit"](libc["_exit"], ctypes.c_void_p(statuses.FAILED), None)


def exit_at_once(status: int) -> NoReturn:
    """From any thread, and without the script's clean-up."""
    for stream in (sys.stdout, sys.stderr):
        with suppress(Exception):
            stream.flush()
    os._exit(status)


def numbered(noun: str, numbers: Iterable[int]) -> str:
    """Gives 'lane 1', or 'lanes 0, 2 and 3'."""
    *most, last = map(str, numbers)
    if not most:
        return f"{noun} {last}"
    return f"{noun}{'es' if noun.endswith('s') else 's'} {', '.join(most)} and {last}"


def require_count(name: str, value: object, minimum: int = 1) -> None:
    if isinstance(value, bool) or not hasattr(value, "__index__") or value.__index__() < minimum:
        raise SamestepError(f"{name} must be a whole number of at least {minimum}, not {value!r}.")
