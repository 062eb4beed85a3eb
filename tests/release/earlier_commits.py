"""Runs a file of today's on the samestep of an earlier commit."""

import contextlib
import os
import subprocess
import sys
from pathlib import Path

import pytest
from processes import results

import samestep

ROOT = Path(__file__).parents[2]
# The last commit before the source was rebuilt. Nothing has rounded differently since.
BASELINE = "2c76b41"


@contextlib.contextmanager
def running_on(commit, file, folder, theirs=("tests/support",), ours=()):
    """Runs `file` as a script beside the block, and waits for it at the block's end.

    It imports from the commit's `src` and its folders `theirs`, then from today's folders `ours`.
    """
    command = ["git", "archive", commit, "src", "tests"]
    archive = subprocess.run(command, cwd=ROOT, capture_output=True)
    if archive.returncode:
        pytest.skip(f"this copy's history doesn't reach {commit}")
    subprocess.run(["tar", "-x", "-C", folder], input=archive.stdout, check=True)
    places = [folder / each for each in ("src", *theirs)] + [ROOT / each for each in ours]
    path = os.pathsep.join(map(str, [*places, *filter(None, [os.environ.get("PYTHONPATH")])]))
    environment = {**os.environ, "PYTHONPATH": path}
    with subprocess.Popen([sys.executable, file, folder], env=environment) as side:
        yield
    assert side.returncode == 0, f"{file} failed on {commit}"


def _source():
    return Path(samestep.__file__)


def side_folder():
    """In that script: its folder, once it is sure that its jobs don't import today's samestep."""
    folder = Path(sys.argv[1])
    assert all(each.is_relative_to(folder) for each in (_source(), *results(1, _source)))
    return folder
