"""What it costs to compare the processes, and to hold module state that isn't written."""

import statistics
import sys
import time
from contextlib import ExitStack
from pathlib import Path
from unittest.mock import patch

import torch
from rounds import interleave
from torch import nn
from workloads import WORKLOADS, loss

import samestep
from samestep.base import seeds
from samestep.comm.membership import Membership
from samestep.engine.agreement import Agreement
from samestep.state.tensors import Tensors

sys.path.append(str(Path(__file__).parents[1] / "tests/support"))
from processes import Job

# With these in place, nothing of docs/agreement.md is compared but the weights.
BLIND = [
    (Agreement, "note_step", lambda *_: None),
    (Agreement, "note_call", lambda *_: None),
    (Agreement, "checksum", lambda *_: 0),
    (Membership, "is_shared", False),
    (Tensors, "edited", lambda _: []),
    (Tensors, "untrained", lambda *_: []),
    (seeds, "checksums", lambda _: []),
]


def timed(run, steps, step):
    run.reduce(0)
    began = time.perf_counter()
    for _ in range(steps):
        step()
    return (time.perf_counter() - began) / steps


def comparing(name, splits):
    run, workload = samestep.Run(lanes=2, threads=1), WORKLOADS[name]
    model, data = workload.build()
    optimizer = workload.optimizer(model.parameters())
    run.track(model=model, optimizer=optimizer)
    batches, whole = run.loader(data, workload.batch_size).forever(), data[: workload.batch_size]

    def step():
        batch = run.split(whole) if splits else next(batches)
        run.step(lambda part: loss(model, part), batch, optimizer)

    def measure(compares):
        with ExitStack() as stack:
            for each in () if compares else BLIND:
                stack.enter_context(patch.object(*each))
            return timed(run, 4, step)

    return interleave([True, False], 300, measure)


def holding(megabytes):
    run = samestep.Run(lanes=4, threads=1)
    model = nn.Linear(8, 8)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
    run.track(model=model, optimizer=optimizer)
    tables = {True: torch.ones(megabytes << 18), False: None}
    batch = run.split(torch.randn(8, 8))

    def first_of(table):
        return tables[True][0] if table is None else table[0]

    def step():
        run.step(lambda x: (model(x) * first_of(model.table)).mean(), batch, optimizer)

    def measure(is_large):
        model.register_buffer("table", tables[is_large])
        timed(run, 2, step)  # a tensor is copied once, in the first call that sees it
        return timed(run, 50, step)

    return interleave([True, False], 20, measure)


def show(title, program, *arguments):
    found = Job(2, program, *arguments).wait(600)[0].value
    ratios = [on / off for on, off in zip(found[True], found[False], strict=True)]
    low, middle, high = (each - 1 for each in statistics.quantiles(ratios))
    step_ms = 1000 * statistics.median(found[False])
    print(f"{title}: {middle:+.1%} of {step_ms:.1f} ms (quartiles {low:+.1%} and {high:+.1%})")


if __name__ == "__main__":
    show("comparing, A", comparing, "A", False)
    show("comparing, B", comparing, "B", False)
    show("comparing, B with run.split", comparing, "B", True)
    show("a constant buffer of 256 MB", holding, 256)
