"""`samestep.launch`: a function on several processes, from a notebook or a script."""

import codecs
import contextlib
import fcntl
import functools
import os
import pickle
import selectors
import signal
import subprocess
import sys
import tempfile
import threading
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any, TypeVar

from samestep.base import statuses
from samestep.base.errors import SamestepError, require_count
from samestep.launching.parcel import Parcel

T = TypeVar("T")

_REPORT_LINES = 60
_REPORT_CHARACTERS = 16_000
# How long the launcher gets to collect its killed processes.
_GRACE_S = 5.0


def launch(
    fn: Callable[..., T],
    processes: int | str,
    *,
    args: Sequence[Any] = (),
    lanes: int | None = None,
) -> T:
    """Calls `fn(*args)` in new processes on this host, and returns what process 0's call returns.

    `fn` makes its own `Run`, as a script does. It is copied with the globals that it uses, so it
    may come from a notebook's cell. All that the processes print goes to `sys.stdout`.

    An interrupt is passed on, so that a run with a folder saves and stops, and is then raised here.
    A second one ends the processes at once. A failure raises `SamestepError` with the report.

    Args:
        processes: How many, or "auto" for one a GPU or core.
        lanes: The lanes, for a `Run` that sets none.
    """
    if not callable(fn):
        raise SamestepError(
            f"launch needs a function, not a {type(fn).__name__}. Pass it without calling it, as "
            "in samestep.launch(train, processes=2, args=(0.1,))."
        )
    if not isinstance(args, tuple | list):
        raise SamestepError(f"args must be a tuple, as in args=(x,), not a {type(args).__name__}.")
    if processes != "auto":
        require_count("processes, if not 'auto',", processes)
    flags = ["-n", str(processes)]
    if lanes is not None:
        require_count("lanes", lanes)
        flags += ["--lanes", str(lanes)]

    with tempfile.TemporaryDirectory(prefix="samestep-") as folder:
        parcel = Parcel(Path(folder))
        try:
            parcel.write_call(functools.partial(fn, *args))
        except (pickle.PicklingError, TypeError, RuntimeError) as error:
            raise SamestepError(
                f"The function can't be copied to other processes ({error}). Its arguments and "
                "the globals that it uses go with it, so make that object inside the function."
            ) from error
        status, errors = _run([*flags, "-m", "samestep.launching.entry", folder], parcel.lifeline)
        if status == statuses.STOPPED:
            raise SamestepError("The run saved and stopped on a signal. Launch it again to go on.")
        if status:
            report = "\n".join(errors.splitlines()[-_REPORT_LINES:])
            raise SamestepError(f"The launched function failed with status {status}.\n{report}")
        result: T = parcel.read_result()
        return result


def _run(arguments: list[str], lifeline: Path) -> tuple[int, str]:
    """Gives the status of `samestep run ARGUMENTS`, and the end of its standard error."""
    search_path = os.pathsep.join(os.path.abspath(entry) for entry in sys.path)
    with lifeline.open("w") as lock:
        # Unlike flock's, this lock isn't inherited by a child that the caller forks.
        fcntl.lockf(lock, fcntl.LOCK_EX)
        with subprocess.Popen(
            [sys.executable, "-m", "samestep", "run", *arguments],
            env={**os.environ, "PYTHONPATH": search_path, "PYTHONIOENCODING": "utf-8"},
            stdin=subprocess.DEVNULL,
            stdout=subprocess.PIPE,
            stderr=subprocess.PIPE,
            # Jupyter and terminals interrupt a whole group, and one interrupt would count as two.
            start_new_session=True,
        ) as launcher:
            try:
                with _pausing_together(launcher):
                    errors = _relay(launcher)
            except KeyboardInterrupt:
                launcher.send_signal(signal.SIGINT)
                _relay(launcher)
                raise
            finally:
                lock.close()
                _collect(launcher)
    return launcher.returncode, errors


@contextlib.contextmanager
def _pausing_together(launcher: "subprocess.Popen[bytes]") -> Iterator[None]:
    """Passes Ctrl-Z on, unless the caller has its own use for it."""

    def pause(*_: object) -> None:
        launcher.send_signal(signal.SIGTSTP)
        signal.raise_signal(signal.SIGSTOP)  # it returns at SIGCONT
        launcher.send_signal(signal.SIGCONT)

    is_main = threading.current_thread() is threading.main_thread()
    with contextlib.ExitStack() as stack:
        if is_main and signal.getsignal(signal.SIGTSTP) == signal.SIG_DFL:
            stack.callback(signal.signal, signal.SIGTSTP, signal.signal(signal.SIGTSTP, pause))
        yield


def _relay(launcher: "subprocess.Popen[bytes]") -> str:
    """Copies both pipes to `sys.stdout`, since a notebook shows that and not descriptor 1."""
    errors = ""
    with selectors.DefaultSelector() as pipes:
        for pipe in (launcher.stdout, launcher.stderr):
            assert pipe
            decoder = codecs.getincrementaldecoder("utf-8")("replace")
            pipes.register(pipe, selectors.EVENT_READ, decoder)
        while True:
            # A program that the function has started may hold the pipes open for ever.
            ended = launcher.poll() is not None
            ready = pipes.select(0 if ended else 0.05)
            if ended and not ready:
                return errors
            for key, _ in ready:
                data = os.read(key.fd, 1 << 16)
                if not data:
                    pipes.unregister(key.fileobj)
                text = key.data.decode(data, final=not data)
                print(text, end="", flush=True)
                if key.fileobj is launcher.stderr:
                    errors = (errors + text)[-_REPORT_CHARACTERS:]


def _collect(launcher: "subprocess.Popen[bytes]") -> None:
    try:
        launcher.wait(_GRACE_S)
    except subprocess.TimeoutExpired:
        launcher.kill()
