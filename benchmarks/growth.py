"""How samestep's own time and memory grow with ten times the size, on 2 processes.

Own time is a step's time, less that of forward and backward alone on the same parts in the same
processes. It includes the update. Own memory is the peak, with shared pages counted once, less the
peak of forward and backward before there was a `Run`. It includes the optimizer's state.
"""

import argparse
import contextlib
import time
from statistics import median
from typing import NamedTuple

import torch
from contestants import SAMESTEP
from forks import Team
from measuring import barrier
from memory import Peak
from rounds import describe, interleave, ratio
from torch import nn
from torch.utils.data import TensorDataset

import samestep

PROCESSES = 2
BATCH_SIZE = 40
TURN_S = 0.25


class Size(NamedTuple):
    tensors: int = 10
    tensor_rows: int = 16
    samples: int = 100_000
    lanes: int = 2


_COLUMNS = 100
TENFOLD = {
    "parameters, 1 to 10 million": (Size(tensor_rows=1000), Size(tensor_rows=10_000)),
    "tensors, 100 to 1,000": (Size(tensors=100), Size(tensors=1000)),
    "dataset, 1 to 10 million": (Size(samples=10**6), Size(samples=10**7)),
    "dataset, 10 to 100 million": (Size(samples=10**7), Size(samples=10**8)),
    "lanes, 4 to 40": (Size(tensor_rows=1000, lanes=4), Size(tensor_rows=1000, lanes=40)),
}


def _ms_for(count, function):
    barrier()
    began = time.perf_counter()
    for _ in range(count):
        function()
    barrier()
    return 1e3 * (time.perf_counter() - began) / count


def measure(pause, size):
    torch.set_num_threads(1)
    torch.manual_seed(0)
    # Side by side, because gradients would vanish in a stack this deep, and denormals are slow.
    model = nn.ModuleList(
        nn.Linear(_COLUMNS, size.tensor_rows, bias=False) for _ in range(size.tensors)
    )
    parameters = list(model.parameters())
    optimizer = torch.optim.AdamW(parameters, lr=1e-6)
    # Every sample is one row's memory, so that all the growth is samestep's.
    data = TensorDataset(torch.randn(1, _COLUMNS).expand(size.samples, -1))
    own_part = data[torch.arange(BATCH_SIZE // size.lanes)]

    def loss(part):
        return sum(layer(part[0]) for layer in model).square().mean()

    def forward_and_backward():
        for _ in range(size.lanes // PROCESSES):
            torch.autograd.grad(loss(own_part), parameters)

    peak = Peak()
    _ms_for(3, forward_and_backward)
    peak.note()
    before_mb = peak.counted_once_mb

    run = samestep.Run(lanes=size.lanes, device="cpu")
    run.track(model=model, optimizer=optimizer)
    began = time.perf_counter()
    batches = run.loader(data, BATCH_SIZE, shuffle=True).forever()
    first = next(batches)
    first.whole()
    first_batch_ms = 1e3 * (time.perf_counter() - began)
    first_step_ms = _ms_for(1, lambda: run.step(loss, first, optimizer))

    def step():
        run.step(loss, next(batches), optimizer)

    count = run.broadcast(max(2, round(1e3 * TURN_S / _ms_for(3, step))))
    peak.note()
    pause({"first batch, ms": first_batch_ms, "first step, ms": first_step_ms})
    while True:
        own_ms = _ms_for(count, step) - _ms_for(count, forward_and_backward)
        peak.note()
        pause({"own time a step, ms": own_ms, "own memory, MB": peak.counted_once_mb - before_mb})


def _largest(values):
    return {key: max(each[key] for each in values) for key in values[0]}


def compare(sizes, rounds):
    with contextlib.ExitStack() as stack:
        teams = [stack.enter_context(Team(PROCESSES, SAMESTEP, measure, size)) for size in sizes]
        starts = [_largest(team.values) for team in teams]
        turns = interleave(teams, rounds, lambda team: _largest(team.turn())).values()
    small, large = (
        [start | each for each in found] for start, found in zip(starts, turns, strict=True)
    )
    for key in small[0]:
        before, after = [each[key] for each in small], [each[key] for each in large]
        growth = ratio(after, before)
        verdict = describe(growth) if key.startswith("own time") else f"{growth['of_medians']:.2f}×"
        print(f"  {key:<20} {median(before):9.2f} to {median(after):9.2f}  {verdict}", flush=True)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    kinds = sorted({title.partition(",")[0] for title in TENFOLD})
    parser.add_argument("--only", nargs="+", choices=kinds, default=kinds)
    parser.add_argument("--rounds", type=int, default=9)
    options = parser.parse_args()
    for title, sizes in TENFOLD.items():
        if title.partition(",")[0] in options.only:
            print(title)
            compare(sizes, options.rounds)


if __name__ == "__main__":
    main()
