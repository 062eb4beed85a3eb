"""Lets a fork of this process stand in for a new `python -m ...`, which would import torch anew.

A launch is two to five interpreters, and most of a short one's time goes to their imports. A fork
can't show what torch reads from the environment as it is imported, nor how an interpreter shuts
down. Tests of that, and one test of each entry point, start real interpreters.
"""

import atexit
import contextlib
import gc
import inspect
import io
import multiprocessing
import os
import runpy
import signal
import stat
import subprocess
import sys
import threading
import traceback
import weakref
from functools import partial
from types import ModuleType

import torch

_EXECUTE_CHILD = subprocess.Popen._execute_child


def become_python(arguments, environment, cwd, streams, on_ready=lambda: None):
    """It never returns. `streams` has a descriptor for each of 0, 1 and 2 that is to change."""
    try:
        _forget_the_parent(environment, cwd, streams)
        on_ready()
        _exit(_run(arguments))
    except BaseException:
        traceback.print_exc()
    finally:
        os._exit(1)  # or the parent's frames would go on in this process


def _forget_the_parent(environment, cwd, streams):
    gc.freeze()
    gc.set_threshold(100_000)
    atexit._clear()
    weakref.finalize._registry.clear()
    weakref.finalize._registered_with_atexit = False
    for number in signal.valid_signals():
        if callable(signal.getsignal(number)):
            signal.signal(number, signal.SIG_DFL)
    signal.signal(signal.SIGINT, signal.default_int_handler)
    for number, descriptor in streams.items():
        os.dup2(descriptor, number)
    # As under -u, which launchers give their processes.
    sys.stdout, sys.stderr = sys.__stdout__, sys.__stderr__ = [
        io.TextIOWrapper(io.FileIO(number, "w", closefd=False), write_through=True)
        for number in (1, 2)
    ]
    multiprocessing.set_start_method("fork", force=True)
    os.environ.clear()
    os.environ.update(environment)
    os.chdir(cwd)
    torch.set_num_threads(int(os.environ["OMP_NUM_THREADS"]))
    subprocess.Popen._execute_child = _fork_if_python


def _run(arguments):
    """The exit status, which is negative for a signal."""
    arguments = arguments[arguments[0] == "-u" :]
    is_module = arguments[0] == "-m"
    sys.argv[:] = arguments[is_module:]
    sys.path.insert(0, os.getcwd() if is_module else os.path.dirname(arguments[0]))
    main = sys.modules["__main__"] = ModuleType("__main__")
    try:
        if is_module:
            runpy._run_module_as_main(sys.argv[0])
        else:
            main.__file__ = sys.argv[0]
            with open(main.__file__, "rb") as file:
                code = compile(file.read(), main.__file__, "exec")
            exec(code, vars(main))
    except SystemExit as stop:
        if isinstance(stop.code, int | None):
            return stop.code or 0
        print(stop.code, file=sys.stderr)
        return 1
    except BaseException as error:
        sys.last_value = error.with_traceback(error.__traceback__.tb_next)
        sys.excepthook(type(error), error, error.__traceback__)
        return -signal.SIGINT if isinstance(error, KeyboardInterrupt) else 1
    return 0


def _exit(status):
    threading._shutdown()
    atexit._run_exitfuncs()
    if status < 0:
        signal.signal(-status, signal.SIG_DFL)
        signal.raise_signal(-status)
    os._exit(status)


def _fork_if_python(process, *arguments):
    """In place of Popen's fork and exec, for a launcher's processes and for `samestep check`'s."""
    given = inspect.signature(_EXECUTE_CHILD).bind(process, *arguments).arguments
    command = [str(each) for each in given["args"]]
    if command[:2] not in ([sys.executable, "-u"], [sys.executable, "-m"]):
        return _EXECUTE_CHILD(process, *arguments)
    pipes = [given[a + b] for a in ("p2c", "c2p", "err") for b in ("read", "write")]
    streams = {number: pipes[at] for number, at in enumerate((0, 3, 5)) if pipes[at] != -1}
    is_ready, closed_when_ready = os.pipe()
    if not (pid := os.fork()):
        if given["start_new_session"]:
            os.setsid()
        environment = dict(given["env"] or os.environ)
        on_ready = partial(_let_go, [*pipes, closed_when_ready])
        become_python(command[1:], environment, given["cwd"] or ".", streams, on_ready)
    os.close(closed_when_ready)
    os.read(is_ready, 1)  # as Popen waits for the exec
    os.close(is_ready)
    process.pid, process._child_created = pid, True
    process._close_pipe_fds(*pipes)
    return None


def _let_go(pipes):
    """Of these and of every socket. The numbers stay taken, since their owners may close them."""
    nothing = os.open(os.devnull, os.O_RDWR)
    for descriptor in map(int, os.listdir("/dev/fd")):
        with contextlib.suppress(OSError):  # the listing's own has gone
            is_socket = stat.S_ISSOCK(os.fstat(descriptor).st_mode)
            if descriptor > 2 and (is_socket or descriptor in pipes):
                os.dup2(nothing, descriptor, inheritable=False)
