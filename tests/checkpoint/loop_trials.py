"""Runs a generated script unbroken, and again with stops, and compares what the two end with.

A resume brings back whatever the script's code can reach, so all that changes here while a script
runs is kept in `os.environ`.
"""

import contextlib
import gc
import io
import json
import os
import runpy
import signal
import tempfile
import warnings
from collections import deque
from pathlib import Path

import numpy as np
import torch

import samestep
from samestep.base import seeds


class Killed(BaseException):
    pass


class Interrupted(Exception):
    """Some scripts catch it around their loop."""


def _is_due(counter):
    os.environ[counter] = count = str(int(os.environ[counter]) + 1)
    return os.environ["TRIAL_STOP"] == f"{counter} {count}"


def may_stop():
    if _is_due("TRIAL_PLACES"):
        if (how := os.environ["TRIAL_HOW"]) != "signal":
            raise Killed if how == "kill" else Interrupted
        os.kill(os.getpid(), signal.SIGTERM)


def is_out_of_time():
    return _is_due("TRIAL_CLOCKS")


def phase_ends(run):
    """The next loop may be refused too, as long as that comes before any save of its own."""
    os.environ["TRIAL_PHASE"] = str(run.steps)
    may_stop()


def plain(value):
    """`value` as JSON's data, with the types that it had."""
    if isinstance(value, torch.nn.Module):
        inside = plain(dict(value.state_dict()))
    elif isinstance(value, torch.Tensor | np.ndarray):
        inside = [str(value.dtype), value.tolist()]
    elif isinstance(value, dict):
        inside = {repr(key): plain(each) for key, each in value.items()}
    elif isinstance(value, list | tuple | deque | set):
        inside = [plain(each) for each in (sorted(value) if isinstance(value, set) else value)]
    else:
        inside = plain(vars(value)) if hasattr(value, "__dict__") else repr(value)
    return [type(value).__name__, inside]


def report(run, model, /, **variables):
    found = {"weights": plain([model, run.steps]), "variable run.state": plain(run.state)}
    found |= {f"variable {name}": plain(value) for name, value in variables.items()}
    os.environ["TRIAL_REPORT"] = json.dumps(found)


def start(folder, how="", stop=""):
    os.environ.update(TRIAL_HOW=how, TRIAL_STOP=stop, TRIAL_PLACES="0", TRIAL_CLOCKS="0")
    os.environ.update(TRIAL_REPORT="{}", TRIAL_PHASE="0")
    folder.mkdir(exist_ok=True)
    os.chdir(folder)
    runpy.run_path(str(folder.parent / "train.py"), run_name="__main__")


def ending(folder):
    found = json.loads(os.environ["TRIAL_REPORT"])
    for path in folder.glob("*.*"):
        content = plain(torch.load(path)) if path.suffix == ".pt" else path.read_bytes()
        found[f"file {path.name}"] = content
    rows = folder / "run" / "metrics.jsonl"
    return found | {"rows": rows.read_text() if rows.exists() else ""}


def _compare(root, stops):
    try:
        start(root / "unbroken")
    except samestep.SamestepError as error:
        saves = [int(each.name[5:14]) for each in root.glob("unbroken/run/checkpoints/step-*")]
        is_late = max(saves, default=0) > int(os.environ["TRIAL_PHASE"])
        return "refused after a save" if is_late else "refused", str(error)
    expected = ending(root / "unbroken")
    counts = {each: int(os.environ[each]) for each in ("TRIAL_PLACES", "TRIAL_CLOCKS")}
    try:
        for how, share in stops:
            counter = "TRIAL_CLOCKS" if how == "time limit" else "TRIAL_PLACES"
            stop = "" if how == "finished" else f"{counter} {1 + int(share * counts[counter])}"
            # Below a loop that an error has left, a variable may have no value yet.
            with contextlib.suppress(
                SystemExit, Killed, Interrupted, *[NameError] * (how == "error")
            ):
                start(root / "stopped", how, stop)
            gc.collect()  # closes the script's files, as the end of a process does
        start(root / "stopped")
    except samestep.SamestepError as error:
        return "refused late", str(error)
    except Exception as error:
        return "CRASHED in a resume", repr(error)
    found = ending(root / "stopped")
    others = [name for name in expected | found if expected.get(name) != found.get(name)]
    if not others or others == ["rows"]:
        return "other rows" if others else "exact", ""
    return f"WRONG {others[0].split()[0]}", ", ".join(others)


def outcome(script, stops):
    """A verdict and its details. Only "exact" and "refused", by the loop's first save, are good.

    With "other rows", nothing but metrics.jsonl differs.
    """
    with contextlib.ExitStack() as stack:
        root = Path(stack.enter_context(tempfile.TemporaryDirectory()))
        stack.callback(os.chdir, os.getcwd())
        stack.enter_context(contextlib.redirect_stderr(io.StringIO()))
        stack.enter_context(warnings.catch_warnings())
        stack.enter_context(seeds.preserved())
        warnings.simplefilter("ignore")
        (root / "train.py").write_text(script)
        try:
            return _compare(root, stops)
        except Exception as error:
            return "CRASHED unbroken", repr(error)


def warm_up(script):
    """Imports what a run needs, and spares each later collection the search of those modules."""
    outcome(script, [])
    gc.freeze()
