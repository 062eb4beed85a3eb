"""A small training script with one planted mishap: `mishaps.py NAME FOLDER`.

Process 1 is the guilty one, after step 3. Each mishap's line ends in a comment with its name.
"""

import contextlib
import ctypes
import os
import signal
import sys
import time
from pathlib import Path

import torch
from torch import nn
from torch.utils.data import TensorDataset

import samestep


def line(name):
    lines = Path(__file__).read_text().splitlines()
    number = next(i for i, text in enumerate(lines, 1) if text.endswith(f"# {name}"))
    return number, f"mishaps.py:{number}"


def main(name, folder, timeout_s=60, in_block=False, **options):
    guilty = os.environ["RANK"] == "1"
    if name == "absent" and guilty:
        return None
    settings = {"seed": 7 * (name == "seed" and guilty), "lanes": 4 + (name == "lanes" and guilty)}
    run = samestep.Run(
        folder, save_every=2, timeout_s=timeout_s, threads=1, progress=False, **settings, **options
    )
    with run if in_block else contextlib.nullcontext():
        return train(run, name, guilty)


def train(run, name, guilty):
    model = nn.Sequential(nn.Linear(4, 8 + (name == "model" and guilty)), nn.BatchNorm1d(8))
    extra = [nn.Parameter(torch.ones(3))] * (name == "untracked")
    optimizer = torch.optim.SGD([*model.parameters(), *extra], lr=0.1, momentum=0.9)
    count = 96 + (name == "length" and guilty)
    loader = run.loader(TensorDataset(torch.randn(count, 4), torch.arange(count)), 12)
    run.track(model=model, optimizer=optimizer, train=loader)

    def loss(part):
        x, due = part[0], run.steps == 3 and samestep.lane().index == 2
        if name == "nan" and 43 in part[1]:
            x = x * float("nan")
        y = model(x)
        if name == "exception" and due:
            raise ValueError("bad sample")  # exception
        if name == "collective" and due:
            y = samestep.all_reduce(y)  # collective
        if name == "shape":
            y = samestep.all_reduce(y[:, : 8 - due])  # shape
        if name == "gradient" and due:
            return (y - y.detach()).abs().sqrt().mean()
        value = y.square().mean()
        if name == "backward":
            value.backward()
        return value

    for _ in run.epochs(1):
        for batch in loader:
            run.step(loss, batch, optimizer)  # step
            if guilty and run.steps == 3:
                if run.dir:
                    (run.dir / "struck").write_text(str(time.time()))
                if name == "break":
                    return None
                strike(run, name, model)
    return samestep.digest(model), run.state.get("skipped_steps", 0)


def strike(run, name, model):
    if name == "kill":
        os.kill(os.getpid(), signal.SIGKILL)
    elif name == "crash":
        ctypes.string_at(0)  # crash
    elif name == "freeze":
        os.kill(os.getpid(), signal.SIGSTOP)
    elif name == "call":
        run.save()  # call
    elif name == "exit":
        sys.exit(0)
    elif name == "slow":
        time.sleep(14)  # slow
    elif name == "gil":
        ctypes.PyDLL(None).sleep(14)
    elif name == "drift":
        nn.init.zeros_(model[0].weight[-1])
    elif name == "data":
        model[0].bias.data.add_(1)


if __name__ == "__main__":
    main(*sys.argv[1:3])
