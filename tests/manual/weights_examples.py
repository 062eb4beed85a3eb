"""The checks of docs/weights.md."""

import torch
from example_jobs import fit_in, in_plain_torch

import samestep
from samestep.cli import main


def the_best(example):
    """The page has the right answers, since each step adds exactly 0.25."""
    example()


def loading(example):
    with samestep.Run("runs/best", lanes=2, best=("error", "min")) as run:
        model = torch.nn.Linear(1, 1, bias=False)
        torch.nn.init.zeros_(model.weight)
        optimizer = torch.optim.SGD(model.parameters(), lr=1.0)
        run.track(model=model, optimizer=optimizer)
        for step in run.range(6):
            run.log({"error": abs(step - 3)}, show=False)
            run.step(lambda x: -model(x).mean(), run.split(torch.ones(2, 1)), optimizer)
    found = example(torch=torch, samestep=samestep)
    assert (found["step"], found["model"].weight.item()) == (3, 3.0)


def exported(example):
    fit_in("runs/lenet")
    assert main(["export", "runs/lenet", "-o", "lenet.pth"]) == 0
    model = example(torch=torch, model=torch.nn.Linear(4, 1))["model"]
    torch.testing.assert_close(model.weight.detach(), in_plain_torch()[0])


loading.processes = exported.processes = 1
