"""Training programs for runs that lose processes, and what must be the same at their end."""

import json
import os
import signal
from pathlib import Path

import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.data import Dataset, IterableDataset

import samestep
from samestep.checkpoint import reading

LANES = 6
KINDS = ("plain", "compressed", "sharded", "carry", "stream", "parts", "workers", "collectives")


class Noisy(Dataset):
    def __init__(self, size):
        self.rows = torch.randn(size, 16)

    def __len__(self):
        return len(self.rows)

    def __getitem__(self, index):
        return self.rows[index] + 0.1 * torch.randn(16)


class Shards(IterableDataset):
    """Each lane has its own number of samples, so that the last batches move between processes."""

    def __init__(self, size):
        self.size, self.at = size, 0

    def __iter__(self):
        lane = samestep.lane().index
        while self.at < self.size // LANES + 3 * (lane % 3) - 3:
            self.at += 1
            yield torch.randn(16, generator=torch.Generator().manual_seed(1000 * lane + self.at))
        self.at = 0

    def state_dict(self):
        return {"at": self.at}

    def load_state_dict(self, state):
        self.at = state["at"]


class Drifting(nn.Module):
    """Its attributes are each lane's own."""

    def __init__(self):
        super().__init__()
        self.seen, self.mean = 0, torch.zeros(16)

    def forward(self, x):
        if self.training:
            self.seen += int((x > 0).sum())
            self.mean = 0.9 * self.mean + 0.1 * x.detach().mean(0)
        return x - self.mean + 1e-3 * (self.seen % 7)


class Block(nn.Sequential):
    def __init__(self, width):
        super().__init__(nn.Linear(16, width), nn.Dropout(0.1), nn.ReLU(), nn.Linear(width, 16))


def train(kind, folder, epochs=2, batches=6, width=4500, after_step=None, in_lane=None, **options):
    """The width makes the gradient large enough to be summed in slices."""
    compress = "bf16" if kind == "compressed" else None
    ignored = options.pop("ignored", ())
    options = {"progress": False, "log_every": 2, "save_every": 5, "threads": 1} | options
    run = samestep.Run(folder, lanes=LANES, compress=compress, best=("error", "min"), **options)
    norm = samestep.nn.SyncBatchNorm(16) if kind == "collectives" else nn.BatchNorm1d(16)
    model = nn.Sequential(Drifting(), Block(width), Block(24), norm).to(run.device)
    if kind == "sharded":
        model[3].bias.requires_grad = False
        model = run.shard(model, units=Block)
        model.append(nn.Linear(16, 16).to(run.device))  # which stays whole
    model[0].mean = model[0].mean.to(run.device)
    optimizer = torch.optim.AdamW([p for p in model.parameters() if p.requires_grad], lr=1e-3)
    if kind == "stream":
        loader = run.loader(Shards(18 * batches), 18, split="lanes")
    else:
        loader = run.loader(Noisy(18 * batches), 18, shuffle=True, num_workers=kind == "workers")
    test, memory = run.loader(torch.randn(30, 16), 12), run.carry() if kind == "carry" else None
    run.track(model=model, optimizer=optimizer, loader=loader)
    # The last are variables of processes.py, in which a job's processes differ.
    run.ignore(after_step, in_lane, "rank", "environment", "log", *ignored)

    def loss(x):
        if in_lane:
            in_lane(run)
        x.mul_(1.5)  # so a part can't serve twice
        if memory:
            memory.value = x = x if memory.value is None else x + 0.5 * memory.value.mean(0)
        return F.mse_loss(model(x), x.flip(1))

    losses = []
    for _ in run.epochs(epochs):
        for batch in loader:
            if kind == "parts":
                optimizer.zero_grad()
                for part in run.parts(batch):
                    loss(part).backward()
                optimizer.step()
            else:
                losses.append(run.step(loss, batch, optimizer, clip=1.0).loss)
                run.log({"latest": losses[-1]}, show=False)
            if after_step:
                after_step(run)
        run.log(run.evaluate(lambda x: {"error": loss(x)}, test), show=False)
    run.save()
    return run


def record(folder):
    """What a finished run has left that no loss may change."""
    folder = Path(folder)
    trace = [json.loads(line) for line in (folder / "trace.jsonl").read_text().splitlines()]
    checkpoints = reading.inspect(folder)
    return {
        "digest": checkpoints[-1]["digests"],
        "best": [each["digests"] for each in checkpoints if each["best"]],
        "trace": [row for row in trace if "call" in row],
        "metrics": (folder / "metrics.jsonl").read_text(),
    }


def losses_in(folder):
    lines = Path(folder, "timeline.jsonl").read_text().splitlines()
    return [row for row in map(json.loads, lines) if row["event"] == "loss"]


def is_process(name):
    """By its rank at the start, and without a question that the run would hear of."""
    return os.environ["LOCAL_RANK"] == str(name)


def die():
    os.kill(os.getpid(), signal.SIGKILL)


def die_in_call(name, call, is_after=False):
    """Process `name` dies before its all-gather of that number, or just after it."""
    from samestep.comm.communicator import Communicator

    plain = Communicator.all_gather

    def all_gather(comm, *arguments):
        is_due = is_process(name) and comm.calls + 1 == call
        if is_due and not is_after:
            die()
        found = plain(comm, *arguments)
        if is_due:
            die()
        return found

    Communicator.all_gather = all_gather
