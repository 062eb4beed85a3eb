"""Kills a run at random moments, resumes it on a random process count, and compares the result.

    python benchmarks/soak.py --kills 100 [--bucket]

The processes are real, and get SIGKILL. To save time they are forked from a server
that has imported torch (tests/support/processes.py), so "start-up" begins at `samestep.Run()`.
"""

import argparse
import random
import sys
import tempfile
import time
from collections import Counter
from contextlib import ExitStack
from pathlib import Path

import torch
import torch.nn.functional as F
from torch import nn

import samestep

sys.path.append(str(Path(__file__).parents[1] / "tests/support"))
from object_store import object_store
from processes import Job, results

BATCHES = 5
# A process that is due to be killed goes no further, so the run can't end before the last kill.
STEPS_A_LIFE = 10


def train(folder, epochs, doomed=False):
    with samestep.Run(folder, lanes=4, threads=1, save_every=2) as run:
        # Large enough for the processes to write shares, and for the frozen layer to lie apart.
        stem = nn.Linear(64, 520), nn.Linear(520, 520).requires_grad_(False), nn.Linear(520, 700)
        model = nn.Sequential(
            *stem, nn.BatchNorm1d(700), nn.ReLU(), nn.Dropout(), nn.Linear(700, 9)
        )
        optimizer = torch.optim.AdamW(model.parameters())
        scheduler = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.99)
        samples = torch.randn(32 * BATCHES, 64), torch.randint(9, (32 * BATCHES,))
        loader = run.loader(torch.utils.data.TensorDataset(*samples), 32, shuffle=True)
        run.track(model=model, optimizer=optimizer, scheduler=scheduler, loader=loader)

        def loss(part):
            return F.cross_entropy(model(part[0]), part[1])

        first = run.steps
        for _ in run.epochs(epochs):
            for batch in loader:
                run.log({"loss": run.step(loss, batch, optimizer).loss}, show=False)
                run.print("stepped")
                if doomed and run.steps == first + STEPS_A_LIFE:
                    time.sleep(600)
            scheduler.step()
            run.log(run.evaluate(lambda part: {"score": loss(part)}, loader), show=False)
    return samestep.digest(model)


def wait_until(job, happened):
    deadline = time.monotonic() + 60
    while not happened():
        alive = all(process.is_alive() for process in job.processes)
        assert alive and time.monotonic() < deadline, f"the run broke:\n{job.output(0)}"
        time.sleep(0.0005)


def kill_once(folder, epochs, chance, store):
    """Starts the run, kills it, and says what it turned out to be doing."""
    count = chance.randint(1, 4)
    aim, steps, delay = chance.randrange(3), chance.randint(1, 5), chance.random()
    victim = chance.randrange(count)
    job = Job(count, train, folder, epochs, True, environment=store and store.environment)

    def stepped():
        return job.output(0).count("stepped")

    def saving():
        if not store:
            return stepped() and any(folder.glob("checkpoints/.unfinished-*"))
        keys = store.keys("killed/checkpoints/")
        return stepped() and any(f"{Path(key).parent}/manifest.json" not in keys for key in keys)

    try:
        if aim == 0:
            time.sleep(delay * 0.05 * count)
        elif aim == 1:
            wait_until(job, lambda: stepped() >= steps)
            time.sleep(delay * 0.01)
        else:
            wait_until(job, lambda: saving() or stepped() == STEPS_A_LIFE)
        job.send(ranks=[victim])
        time.sleep(0.005 * (victim > 0) * (aim == 1))
    finally:
        job.send()
    for process in job.processes:
        process.join(60)
    moment = "in a save" if saving() else "in a step" if stepped() else "at start-up"
    job.wait()
    return moment


def soak(root, kills, seed, store=None):
    """The digest and rows without kills and with them, and where the kills fell."""
    chance, epochs = random.Random(seed), kills * STEPS_A_LIFE // BATCHES + 1
    place = "s3://runs/killed" if store else root / "killed"
    moments = Counter(kill_once(place, epochs, chance, store) for _ in range(kills))
    unbroken = results(1, train, root / "unbroken", epochs)[0]
    last = Job(2, train, place, epochs, environment=store and store.environment).wait(900)
    killed = last[0].value or last[0].output
    rows = store.read("killed/metrics.jsonl") if store else (place / "metrics.jsonl").read_bytes()
    expected = (root / "unbroken/metrics.jsonl").read_bytes()
    return (unbroken, expected.decode().splitlines()), (killed, rows.decode().splitlines()), moments


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--kills", type=int, default=100)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--bucket", action="store_true", help="use an S3 server on loopback")
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as root, ExitStack() as stack:
        store = stack.enter_context(object_store(Path(root, "cache"))) if options.bucket else None
        unbroken, killed, moments = soak(Path(root), options.kills, options.seed, store)
    print(f"{options.kills} kills of forked processes:", dict(moments))
    for name, (digest, rows) in [("unbroken", unbroken), ("killed", killed)]:
        print(f"{name:<9} digest {digest}, {len(rows)} rows")
    print("The same bits and rows." if killed == unbroken else "THEY DIFFER.")
    return int(killed != unbroken)


if __name__ == "__main__":
    sys.exit(main())
