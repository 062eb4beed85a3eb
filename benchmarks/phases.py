"""Where a step's time goes, on 2 processes with the trace: `phases.py [WORKLOAD[:LANES] ...]`."""

import functools
import pkgutil
import sys
import time
from collections import Counter
from pathlib import Path

import contestants
from workloads import WORKLOADS

sys.path.append(str(Path(__file__).parents[1] / "tests/support"))
from processes import results

# A function's time counts for its phase, less that of the others in this table that it calls.
PHASES = {
    "Forward and backward": ["contestants:loss", "samestep.base.compat:backward"],
    "Reading the batch": ["samestep.engine.call:parts_of", "contestants:next_batch"],
    "Adding the lanes' gradients": ["samestep.parallel.reducer:Reducer.add Reducer.end_lane"],
    "Sum, norm and hash": ["samestep.parallel.reducer:Reducer.finish"],
    "Update": ["samestep.parallel.optimizer:Updater.update FlatUpdater.all_gather_parameters"],
    "Waiting for the other process": ["samestep.comm.shared:Barrier.wait"],
    "Messages": ["samestep.comm.communicator:Communicator.all_gather"],
    "Seeds and module state": [
        "samestep.engine.call:Call._open Call.keep HostedLane.__enter__ HostedLane.__exit__"
    ],
    "Comparing the processes": [
        "samestep.engine.agreement:Agreement.note_step Agreement.note_call Agreement.checksum",
        "samestep.engine.agreement:DesyncCheck.sign",
    ],
    "The trace's other hashes and its row": [
        "samestep.engine.step:Step._before_lanes row_of",
        "samestep.trace.file:Trace.add",
    ],
    "Reading the loss": ["samestep.engine.passes:read_loss losses.counted Passes._end_lane"],
    "All else": ["samestep.run:Run.step"],
}


class Clock:
    def __init__(self):
        self.seconds, self._open, self._since = Counter(), [None], 0.0

    def timed(self, phase, function):
        @functools.wraps(function)
        def timing(*arguments, **options):
            self._charge()
            self._open.append(phase)
            try:
                return function(*arguments, **options)
            finally:
                self._charge()
                self._open.pop()

        return timing

    def _charge(self):
        now = time.perf_counter()
        self.seconds[self._open[-1]] += now - self._since
        self._since = now


def measure(name, lanes):
    """Milliseconds a step, by phase."""
    workload, clock = WORKLOADS[name], Clock()
    training = contestants.with_samestep(workload, lanes, ignored=[clock])
    contestants.next_batch = training.one_pass().forever().__next__
    for phase, places in PHASES.items():
        for module, _, names in (each.partition(":") for each in places):
            for path, _, key in (each.rpartition(".") for each in names.split()):
                owner = pkgutil.resolve_name(f"{module}:{path}" if path else module)
                setattr(owner, key, clock.timed(phase, getattr(owner, key)))
    steps = 3 * workload.timed_steps
    for count in (workload.warm_steps, steps):
        clock.seconds.clear()
        for _ in range(count):
            training.step(contestants.next_batch())
    return {phase: 1000 * clock.seconds[phase] / steps for phase in PHASES}


if __name__ == "__main__":
    columns = {}
    for each in sys.argv[1:] or ["A", "B", "C", "D", "B:8", "C:8", "D:8"]:
        name, _, lanes = each.partition(":")
        first, second = results(2, measure, name, int(lanes or 2))
        title = f"{name}, {lanes} lanes" if lanes else name
        columns[title] = {phase: (first[phase] + second[phase]) / 2 for phase in PHASES}
    print(f"| Milliseconds | {' | '.join(columns)} |\n|---|{'--:|' * len(columns)}")
    for phase in PHASES:
        print(f"| {phase} | {' | '.join(f'{each[phase]:.2f}' for each in columns.values())} |")
