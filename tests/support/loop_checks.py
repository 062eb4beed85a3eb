"""What the tests of all loops share: one result on any processes, and across stops."""

import atexit
import contextlib
import io
import itertools
import multiprocessing
import os
import runpy
import signal
import sys
from pathlib import Path

import processes
import torch
import torch.nn.functional as F
from processes import Job, results
from torch import nn
from torch.utils.data import TensorDataset

import samestep

STOPPED = 75
EXAMPLES = Path(__file__).parents[2] / "examples"


def stopped_in(call, program, *arguments):
    """Runs `program`, and sends SIGTERM in this process's `call`th step or backward."""
    calls = itertools.count(1)

    def counted(method):
        def signalling(run, *args, **options):
            run.ignore(calls)  # it counts in this start alone
            if next(calls) == call:
                os.kill(os.getpid(), signal.SIGTERM)
            return method(run, *args, **options)

        return signalling

    samestep.Run.step = counted(samestep.Run.step)
    samestep.Run.backward = counted(samestep.Run.backward)
    return program(*arguments)


def stop(count, call, program, *arguments):
    outcomes = Job(count, stopped_in, call, program, *arguments).wait()
    assert [each.status for each in outcomes] == [STOPPED] * count, outcomes[0].output


def one_result(folder, program, *arguments, stops):
    """What `program(out, *arguments)` returns on 1, 2 and 3 processes, and after stops.

    The interrupted run stops after `stops[0]` calls, again after `stops[1]` more, and so on, each
    time on another number of processes. Each run's `out` is named in `folder` as in `found`.
    """
    found = {f"on {n}": results(n, program, folder / f"on {n}", *arguments)[0] for n in (1, 2, 3)}
    counts = itertools.cycle([2, 3, 1])
    for call in stops:
        stop(next(counts), call, program, folder / "resumed", *arguments)
    found["resumed"] = results(next(counts), program, folder / "resumed", *arguments)[0]
    assert all(each == found["on 1"] for each in found.values()), found
    return found["on 1"]


def example(out, name, *flags):
    """The last line that an example prints."""
    sys.argv = [name, "--out", str(out), *flags]
    with contextlib.redirect_stdout(io.StringIO()) as printed:
        runpy.run_path(str(EXAMPLES / name), run_name="__main__")
    return printed.getvalue().splitlines()[-1:]


def fork_jobs_from_here():
    """In a job's process: later jobs inherit its imports, and don't each pay for a slow one."""
    processes._CONTEXT = multiprocessing.get_context("fork")
    os.register_at_fork(after_in_child=atexit._clear)


def points(size=40):
    generator = torch.Generator().manual_seed(1)
    inputs = torch.randn(size, 6, generator=generator)
    return TensorDataset(inputs, inputs[:, :3].argmax(1))


def classifier(run, dropout=0.2):
    """A tracked model and optimizer, and their loss."""
    model = nn.Sequential(nn.Linear(6, 16), nn.Tanh(), nn.Dropout(dropout), nn.Linear(16, 3))
    optimizer = torch.optim.AdamW(model.parameters(), lr=0.03)
    run.track(model=model, optimizer=optimizer)
    return model, optimizer, lambda part: F.cross_entropy(model(part[0]), part[1])
