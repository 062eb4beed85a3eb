"""One plain DDP script under `samestep run --ranks` and under torchrun.

Every round starts both jobs afresh, and they take short turns in a rotating order. Memory is the
proportional set size of a launcher and all its descendants, so a shared page counts once.
"""

import argparse
import contextlib
import json
import subprocess
import sys
import tempfile
import time
from multiprocessing.connection import Listener, wait
from pathlib import Path
from statistics import harmonic_mean, median

import measuring
import psutil
import table
from rounds import describe, interleave, ratio
from workloads import WORKLOADS

TURNS = 6
SCRIPT = Path(__file__).with_name("ranks_script.py")
LAUNCHERS = {
    "samestep": ["samestep", "run", "--ranks"],
    "torchrun": [
        "torch.distributed.run",
        "--standalone",
        "--local-addr=127.0.0.1",
        "--nproc-per-node",
    ],
}
_TURN_LIMIT_S = 300


class Job:
    def __init__(self, launcher, ranks, name, stack):
        folder = stack.enter_context(tempfile.TemporaryDirectory())
        self._log, began = Path(folder, "log"), time.perf_counter()
        listener = stack.enter_context(Listener(f"{folder}/socket"))
        command = [
            sys.executable,
            "-m",
            *LAUNCHERS[launcher],
            ranks,
            SCRIPT,
            name,
            listener.address,
        ]
        with self._log.open("w") as log:
            self._process = subprocess.Popen(map(str, command), stdout=log, stderr=log)
        stack.callback(self._process.wait)
        stack.callback(self._process.terminate)
        self._ranks = [stack.enter_context(listener.accept()) for _ in range(ranks)]
        self.start_s = time.perf_counter() - began

    def turn(self, steps):
        for each in self._ranks:
            each.send(steps)
        for each in self._ranks:
            if not wait([each], _TURN_LIMIT_S):
                raise SystemExit(f"A job hung:\n{self._log.read_text()}")
        found = [each.recv() for each in self._ranks]
        launcher = psutil.Process(self._process.pid)
        family = [launcher, *launcher.children(recursive=True)]
        return {
            **found[0],
            "losses": [each["loss"] for each in found],
            "samples_per_s": min(each["samples_per_s"] for each in found),
            "memory_mb": sum(each.memory_full_info().pss for each in family) / 1e6,
        }


def one_round(name, ranks, launchers):
    workload = WORKLOADS[name]
    with contextlib.ExitStack() as stack:
        jobs = {each: Job(each, ranks, name, stack) for each in launchers}
        for job in jobs.values():
            job.turn(workload.warm_steps)
        steps = -(-workload.timed_steps // TURNS)
        turns = interleave(jobs, TURNS, lambda launcher: jobs[launcher].turn(steps))
    last = {launcher: each[-1] for launcher, each in turns.items()}
    if workload.has_batch_norm:  # each rank has statistics of its own
        last = {launcher: {**each, "losses": each["losses"][:1]} for launcher, each in last.items()}
    measuring.check_losses(last)
    return {
        launcher: {
            "samples_per_s": harmonic_mean([turn["samples_per_s"] for turn in each]),
            "memory_mb": max(turn["memory_mb"] for turn in each),
            "start_s": jobs[launcher].start_s,
        }
        for launcher, each in turns.items()
    }


def row(name, ranks, rounds):
    def both(figure):
        return [[each[launcher][figure] for each in rounds] for launcher in LAUNCHERS]

    return {
        "Workload": f"{name}, {ranks} ranks",
        "Samples/s": " / ".join(f"{median(each):,.0f}" for each in both("samples_per_s")),
        "Speed": describe(ratio(*both("samples_per_s"))),
        "MB": " / ".join(f"{median(each):,.0f}" for each in both("memory_mb")),
        "Memory": f"{ratio(*both('memory_mb'))['of_medians']:.2f}×",
        "Start, s": " / ".join(f"{median(each):.1f}" for each in both("start_s")),
    }


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    add = parser.add_argument
    cases = [*(f"{name}2" for name in WORKLOADS), "A8", "C8"]
    add("cases", nargs="*", default=cases, help="a workload and ranks (default: %(default)s)")
    add("--rounds", type=int, default=5)
    add("--out", type=Path, default=Path("runs/bench"), metavar="DIR")
    options = parser.parse_args()
    options.out.mkdir(parents=True, exist_ok=True)
    found, rows, orders = {}, [], [list(LAUNCHERS), list(LAUNCHERS)[::-1]]
    for case in options.cases:
        name, ranks = case[0], int(case[1:])
        found[case] = [one_round(name, ranks, orders[i % 2]) for i in range(options.rounds)]
        rows.append(row(name, ranks, found[case]))
        print(*rows[-1].values(), sep="  ", flush=True)
        (options.out / "ranks.json").write_text(json.dumps(found, indent=2) + "\n")
    text = table.markdown(list(rows[0]), [each.values() for each in rows])
    (options.out / "ranks.md").write_text(text)
    print(f"\nsamestep / torchrun\n\n{text}")


if __name__ == "__main__":
    main()
