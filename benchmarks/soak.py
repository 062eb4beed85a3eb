"""Kills a run at random moments, resumes it on a random process count, and compares the result.

    python benchmarks/soak.py --kills 30 [--front run|trainer|lightning] [--bucket]

The processes are real, and get SIGKILL. To save time they are forked from a server
that has imported torch (tests/support/processes.py), so "start-up" begins at `samestep.Run()`.
"""

import argparse
import os
import random
import re
import signal
import sys
import tempfile
import time
from collections import Counter
from collections.abc import Callable
from contextlib import ExitStack, suppress
from pathlib import Path
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

import samestep

sys.path.append(str(Path(__file__).parents[1] / "tests/support"))
from object_store import object_store
from processes import Job, preload

BATCHES = 5
# A process that is due to be killed goes no further, so the run can't end before the last kill.
STEPS_A_LIFE = 10


def network():
    """Large enough for the processes to write shares, and for the frozen layer to lie apart."""
    stem = nn.Linear(64, 520), nn.Linear(520, 520).requires_grad_(False), nn.Linear(520, 700)
    return nn.Sequential(*stem, nn.BatchNorm1d(700), nn.ReLU(), nn.Dropout(), nn.Linear(700, 9))


def samples():
    return TensorDataset(torch.randn(32 * BATCHES, 64), torch.randint(9, (32 * BATCHES,)))


class Life:
    """Tells the killer how far a run has come. A resume would bring back a count in a variable."""

    def __init__(self, step, doomed):
        print(f"began at {step}", flush=True)
        os.environ["SOAK_LEFT"] = str(STEPS_A_LIFE if doomed else -1)

    def stepped(self):
        print("stepped", flush=True)
        os.environ["SOAK_LEFT"] = left = str(int(os.environ["SOAK_LEFT"]) - 1)
        if left == "0":
            time.sleep(600)


def with_run(folder, epochs, doomed=False):
    with samestep.Run(folder, lanes=4, threads=1, save_every=2) as run:
        model = network()
        optimizer = torch.optim.AdamW(model.parameters())
        scheduler = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.99)
        loader = run.loader(samples(), 32, shuffle=True)
        run.track(model=model, optimizer=optimizer, scheduler=scheduler, loader=loader)

        def loss(part):
            return F.cross_entropy(model(part[0]), part[1])

        life = Life(run.steps, doomed)
        for _ in run.epochs(epochs):
            for batch in loader:
                run.log({"loss": run.step(loss, batch, optimizer).loss}, show=False)
                life.stepped()
            scheduler.step()
            run.log(run.evaluate(lambda part: {"score": loss(part)}, loader), show=False)
    if not str(folder).startswith("s3://"):
        return samestep.digest(model), (folder / "metrics.jsonl").read_text().splitlines()
    return samestep.digest(model), None


def with_trainer(folder, epochs, doomed=False):
    import transformers as hf

    import samestep.hf

    class Tell(hf.TrainerCallback):
        def on_train_begin(self, args, state, *_, **__):
            self.life = Life(state.global_step, doomed)

        def on_step_end(self, *_, **__):
            self.life.stepped()

    hf.set_seed(0)
    sizes = {"vocab_size": 2000, "n_positions": 8, "n_embd": 128, "n_layer": 1, "n_head": 2}
    model = hf.GPT2LMHeadModel(hf.GPT2Config(**sizes))
    rows = [{"input_ids": row, "labels": row} for row in torch.randint(2000, (8 * BATCHES, 8))]
    arguments = {"save_steps": 2, "save_total_limit": 1, "logging_steps": 1, "disable_tqdm": True}
    args = hf.TrainingArguments(
        str(folder), num_train_epochs=epochs, per_device_train_batch_size=2, **arguments
    )
    trainer = samestep.hf.Trainer(model, args, train_dataset=rows, callbacks=[Tell()], lanes=4)
    trainer.train(hf.trainer_utils.get_last_checkpoint(folder) if folder.exists() else None)
    logged = [row for row in trainer.state.log_history if "loss" in row]
    return samestep.digest(model), logged


def with_lightning(folder, epochs, doomed=False):
    import lightning as L

    import samestep.lightning

    class Module(L.LightningModule):
        def __init__(self):
            super().__init__()
            self.net = network()

        def training_step(self, batch):
            return F.cross_entropy(self.net(batch[0]), batch[1])

        def configure_optimizers(self):
            return torch.optim.AdamW(self.parameters())

    class Tell(L.Callback):
        def on_train_start(self, trainer, _):
            self.life = Life(trainer.global_step, doomed)

        def on_before_optimizer_step(self, *_):
            self.life.stepped()

    L.seed_everything(0)
    saver = L.pytorch.callbacks.ModelCheckpoint(folder, every_n_train_steps=2, save_last=True)
    quiet = {"logger": False, "enable_progress_bar": False}
    strategy, model = samestep.lightning.Strategy(lanes=4), Module()
    trainer = L.Trainer(max_epochs=epochs, callbacks=[saver, Tell()], strategy=strategy, **quiet)
    trainer.fit(model, DataLoader(samples(), 8, shuffle=True), ckpt_path="last")
    return samestep.digest(model), []


def newest_named(folder, pattern):
    return max((int(path.name.rpartition("-")[2]) for path in folder.glob(pattern)), default=0)


def newest_of_lightning(folder):
    """Every file must open."""
    steps = {path.name: torch.load(path)["global_step"] for path in folder.glob("*.ckpt")}
    return max((step for name, step in steps.items() if name.startswith("last")), default=0)


class Front(NamedTuple):
    train: Callable
    # What lies in the folder during a save.
    unfinished: str
    # The step of the newest whole checkpoint, as the folder shows it.
    newest: Callable
    imports: tuple = ()


FRONTS = {
    "run": Front(
        with_run, "checkpoints/.unfinished-*", lambda f: newest_named(f, "checkpoints/step-*")
    ),
    "trainer": Front(
        with_trainer,
        "_unfinished/*",
        lambda folder: newest_named(folder, "checkpoint-*"),
        ("samestep.hf", "transformers.models.gpt2.modeling_gpt2"),
    ),
    "lightning": Front(
        with_lightning, ".*.unfinished", newest_of_lightning, ("samestep.lightning", "s3fs")
    ),
}


class Killer:
    def __init__(self, front, folder, epochs, store):
        self.front, self.folder, self.epochs, self.store = front, folder, epochs, store
        self.whole = 0

    def start(self, count, doomed):
        environment = self.store and self.store.environment
        arguments = self.folder, self.epochs, doomed
        return Job(count, self.front.train, *arguments, environment=environment)

    def unfinished(self):
        if not self.store:
            with suppress(FileNotFoundError):
                return set(self.folder.glob(self.front.unfinished))
            return set()
        keys = self.store.keys("killed/checkpoints/")
        return {key for key in keys if f"{Path(key).parent}/manifest.json" not in keys}

    def check(self, output):
        """The run began at the newest whole checkpoint, and has left that one or a later one."""
        began = re.search(r"began at (\d+)", output)
        assert not began or int(began[1]) == self.whole, f"{self.whole} was lost:\n{output}"
        if self.store:
            whole = [Path(key) for key in self.store.keys("killed/checkpoints/")]
            steps = [int(p.parent.name[5:14]) for p in whole if p.name == "manifest.json"]
        else:
            steps = [self.front.newest(self.folder)]
        assert max(steps, default=0) >= self.whole, f"{self.whole} was lost:\n{output}"
        self.whole = max(steps, default=0)

    def kill_once(self, chance):
        """Starts the run, kills it, and says what it turned out to be doing."""
        count, aim = chance.randint(1, 4), chance.choice(["start", "step", "save", "stop"])
        steps, delay, victim = chance.randint(1, 5), chance.random(), chance.randrange(count)
        job = self.start(count, doomed=True)

        def stepped():
            return job.output(0).count("stepped")

        def saving():
            return stepped() and self.unfinished()

        try:
            if aim == "start":
                time.sleep(delay * 0.05 * count)
            elif aim == "save":
                job.wait_until(lambda: saving() or stepped() == STEPS_A_LIFE)
                time.sleep(delay * 0.005)
            else:
                job.wait_until(lambda: stepped() >= steps)
                if aim == "stop":
                    job.send(signal.SIGTERM)
                    is_alive = job.processes[0].is_alive
                    job.wait_until(lambda: saving() or not is_alive() or stepped() == STEPS_A_LIFE)
                time.sleep(delay * 0.01)
            job.send(ranks=[victim])
            time.sleep(0.005 * (victim > 0) * (aim == "step"))
        finally:
            job.send()
        for process in job.processes:
            process.join(60)
        moment = "in a save" if saving() else "in a step" if stepped() else "at start-up"
        main = job.wait()[0]
        self.check(main.output)
        if aim == "stop":
            return "after a stop" if main.status == 75 else "in a stop"
        return moment


def soak(root, kills, seed, front="run", store=None):
    """The digest and rows without kills and with them, and where the kills fell."""
    chance, epochs = random.Random(seed), kills * STEPS_A_LIFE // BATCHES + 1
    killer = Killer(FRONTS[front], "s3://runs/killed" if store else root / "killed", epochs, store)
    moments = Counter(killer.kill_once(chance) for _ in range(kills))
    unbroken = Job(1, killer.front.train, root / "unbroken", epochs).wait(900)[0]
    last = killer.start(2, doomed=False).wait(900)[0]
    assert unbroken.status == last.status == 0, unbroken.output + last.output
    killer.check(last.output)
    digest, rows = last.value
    if store:
        rows = store.read("killed/metrics.jsonl").decode().splitlines()
    return unbroken.value, (digest, rows), moments


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--kills", type=int, default=30)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--front", choices=FRONTS, default="run")
    parser.add_argument("--bucket", action="store_true", help="use an S3 server on loopback")
    options = parser.parse_args()
    if options.bucket and options.front != "run":
        parser.error("--bucket goes with --front run")
    preload(*FRONTS[options.front].imports)
    with tempfile.TemporaryDirectory() as root, ExitStack() as stack:
        store = stack.enter_context(object_store(Path(root, "cache"))) if options.bucket else None
        found = soak(Path(root), options.kills, options.seed, options.front, store)
    unbroken, killed, moments = found
    print(f"{options.kills} kills of forked processes:", dict(moments))
    for name, (digest, rows) in [("unbroken", unbroken), ("killed", killed)]:
        print(f"{name:<9} digest {digest}, {len(rows)} rows")
    print("The same bits and rows." if killed == unbroken else "THEY DIFFER.")
    return int(killed != unbroken)


if __name__ == "__main__":
    sys.exit(main())
