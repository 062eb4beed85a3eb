"""What the tests of real launchers share."""

import contextlib
import functools
import os
import shutil
import subprocess
import sys
import time
from pathlib import Path

import launched_script
import pytest
from processes import results

SCRIPT = launched_script.__file__
DOCTOR = [sys.executable, "-m", "samestep", "doctor"]
# Daemons are in sbin, and a batch file says plain `python`.
PATH = os.pathsep.join([str(Path(sys.executable).parent), os.environ["PATH"], "/usr/sbin", "/sbin"])
LIMIT_S = 300  # only against hangs


@functools.cache
def plain_digest():
    return results(1, launched_script.train)[0]


def last_line(processes, first_step=0):
    """What the script prints if it has the bits of one plain process."""
    return f"{processes} process(es) from step {first_step}: {plain_digest()}"


def require(*programs):
    if missing := [each for each in programs if not shutil.which(each, path=PATH)]:
        pytest.skip(f"not installed: {', '.join(missing)}")


def output_of(*command, cwd=None, **variables):
    done = subprocess.run(
        [str(word) for word in command],
        cwd=cwd,
        env={**os.environ, "PATH": PATH, **variables},
        stdin=subprocess.DEVNULL,
        capture_output=True,
        text=True,
        timeout=LIMIT_S,
    )
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


def wait_until(condition, explain=lambda: ""):
    deadline = time.monotonic() + LIMIT_S
    while not condition():
        assert time.monotonic() < deadline, explain()
        time.sleep(0.1)


def is_running(pid):
    try:
        return Path(f"/proc/{pid}/stat").read_text().rpartition(")")[2].split()[0] != "Z"
    except OSError:
        return False


@contextlib.contextmanager
def private_loopback():
    """Gives the words that run a command in a network namespace that has loopback only.

    Most launchers open some port on every interface, whatever their settings.
    """
    require("unshare", "nsenter", "ip")
    is_root = os.geteuid() == 0
    # getaddrinfo with AI_ADDRCONFIG finds no IPv4 at all if 127.0.0.1 is the only address.
    setup = "ip link set lo up && ip address add 127.0.0.2/8 dev lo && echo ready && exec cat"
    with subprocess.Popen(
        ["unshare", "--net", *([] if is_root else ["--map-root-user"]), "sh", "-c", setup],
        env={"PATH": PATH},
        stdin=subprocess.PIPE,
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
    ) as holder:
        if (answer := holder.stdout.readline().strip()) != "ready":
            pytest.skip(f"can't make a network namespace: {answer}")
        user = [] if is_root else ["--user", "--preserve-credentials"]
        yield ["nsenter", f"--target={holder.pid}", "--net", *user]
