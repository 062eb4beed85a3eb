"""For the checks that start jobs of their own, and the small run that several of them train."""

import os
from pathlib import Path

import torch
from processes import results

import samestep

ROWS = torch.randn(32, 4, generator=torch.Generator().manual_seed(0))
# `fit_in` as a train.py, for the shell blocks.
SCRIPT = f"""\
import sys
sys.path[:0] = {[str(Path(__file__).parent), str(Path(__file__).parents[1] / "support")]}
from example_jobs import fit_in
fit_in("{{folder}}")
"""


def starts_jobs(check):
    check.processes = 0
    return check


def inside(folder, function, *arguments):
    """For a job, so that an example with a fixed path can run in several folders."""
    Path(folder).mkdir(exist_ok=True)
    os.chdir(folder)
    return function(*arguments)


def on(count, function, *arguments, folder=".", **options):
    return results(count, inside, folder, function, *arguments, **options)[0]


def line(run):
    """A tracked linear model without random numbers, and 4 batches an epoch."""
    model = torch.nn.Linear(4, 1)
    torch.nn.init.zeros_(model.bias)
    model.weight.data = torch.tensor([[0.1, -0.2, 0.3, -0.4]])
    optimizer = torch.optim.SGD(model.parameters(), lr=0.05, momentum=0.5)
    train = run.loader(ROWS, batch_size=8) if run else ROWS.split(8)
    if run:
        run.track(model=model, optimizer=optimizer, train=train)

    def loss(x):
        return (model(x) - x.sum(1, keepdim=True)).square().mean()

    return {"run": run, "model": model, "optimizer": optimizer, "train": train, "loss": loss}


def fit(run, epochs=2):
    """It returns the weight."""
    names = line(run)
    for _ in run.epochs(epochs):
        for batch in names["train"]:
            run.step(names["loss"], batch, names["optimizer"])
    return names["model"].weight.detach()


def fit_in(folder, epochs=2, **options):
    with samestep.Run(folder, lanes=4, **options) as run:
        return fit(run, epochs)


def in_plain_torch(epochs=2):
    """The weight that `fit` should give, and each step's loss."""
    names, losses = line(None), []
    for batch in names["train"] * epochs:
        names["optimizer"].zero_grad()
        (loss := names["loss"](batch)).backward()
        names["optimizer"].step()
        losses.append(loss.item())
    return names["model"].weight.detach(), losses
