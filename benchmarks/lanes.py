"""The price of lanes, on 2 processes: against gradient accumulation, and against fewer lanes.

Each contestant keeps its processes, and they take short turns. All must reach the same loss.
"""

import argparse
import contextlib
from functools import partial
from statistics import median

import measuring
from contestants import SAMESTEP, Contestant, with_accumulation, with_samestep
from rounds import describe, interleave, ratio
from workloads import WORKLOADS

LANES = (2, 4, 8, 16)
MICRO_BATCHES = 8
ACCUMULATION = "accumulation"


def compare(workload, rounds):
    # Lanes beyond the batch's samples would be empty, and leave a process idle.
    contestants = {
        lanes: Contestant(f"{lanes} lanes", "ours", partial(with_samestep, lanes=lanes), SAMESTEP)
        for lanes in LANES
        if lanes <= workload.batch_size
    }
    accumulate = partial(with_accumulation, micro_batches=MICRO_BATCHES)
    contestants[ACCUMULATION] = Contestant(ACCUMULATION, "peer", accumulate)
    steps = max(2, workload.timed_steps // 6)
    with contextlib.ExitStack() as stack:
        teams = {
            name: stack.enter_context(measuring.start(each, workload, steps))
            for name, each in contestants.items()
        }
        found = interleave(teams, rounds, lambda name: measuring.stretch(teams[name]))
    measuring.check_losses({name: stretches[-1] for name, stretches in found.items()})
    step_ms = {
        name: [1e3 * workload.batch_size / each["samples_per_s"] for each in stretches]
        for name, stretches in found.items()
    }
    for name, times in step_ms.items():
        line = f"  {contestants[name].title:<12} {median(times):7.2f} ms a step"
        line += f"  {found[name][-1]['counted_once_mb']:4.0f} MB"
        if name in LANES[1:]:
            line += f"  time over {LANES[0]} lanes: {describe(ratio(times, step_ms[LANES[0]]))}"
        print(line)
    price = describe(ratio(step_ms[MICRO_BATCHES], step_ms[ACCUMULATION]))
    print(f"  time of {MICRO_BATCHES} lanes over accumulation: {price}", flush=True)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", default=list("ABCD"), metavar="WORKLOAD")
    parser.add_argument("--rounds", type=int, default=7)
    options = parser.parse_args()
    for name in options.names:
        print(f"{name}: {WORKLOADS[name].title}")
        compare(WORKLOADS[name], options.rounds)


if __name__ == "__main__":
    main()
