"""What the account of the script's variables costs, in a save of workload C and in a step.

python benchmarks/variables.py
"""

import tempfile
import time
from functools import partial
from statistics import median

import workloads

import samestep
from samestep.state.account import Account

looks_s = []


def timed(look):
    def timed_look(*arguments):
        began = time.perf_counter()
        found = look(*arguments)
        looks_s.append(time.perf_counter() - began)
        return found

    return timed_look


class Meter:
    def __init__(self):
        self.total, self.count = 0.0, 0


def measure(folder, objects):
    """The script holds its data, and so many objects that its loop changes."""
    workload = workloads.WORKLOADS["C"]
    with samestep.Run(folder, lanes=1, threads=1, progress=False, keep=1) as run:
        run.ignore("looks_s", "saves_s", "in_saves_s")
        model, data = workload.build()
        optimizer = workload.optimizer(model.parameters())
        batches = run.loader(data, workload.batch_size).forever()
        run.track(model=model, optimizer=optimizer)
        meters, saves_s, in_saves_s = [Meter() for _ in range(objects)], [], []
        for step in run.range(30):
            before = len(looks_s)
            loss = run.step(partial(workloads.loss, model), next(batches), optimizer).loss
            for meter in meters:
                meter.total, meter.count = meter.total + loss, meter.count + 1
            if step == 3:
                settled = len(looks_s)
            if step == 19:
                in_steps = len(looks_s) - settled
            if step >= 20:
                began = time.perf_counter()
                run.save()
                saves_s.append(time.perf_counter() - began)
                in_saves_s.append(sum(looks_s[before:]))
    look_s, save_s = median(in_saves_s), median(saves_s)
    print(
        f"{objects:6,} objects: the look takes {look_s * 1e3:6.1f} ms of a save's "
        f"{save_s * 1e3:.0f} ms ({look_s / save_s:.1%}); {in_steps} looks in 16 steps"
    )


if __name__ == "__main__":
    Account.look = timed(Account.look)
    for count in 10, 1_000, 10_000:
        with tempfile.TemporaryDirectory() as folder:
            measure(folder, count)
