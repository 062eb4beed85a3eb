"""A script whose state is large enough for the processes to write it in shares."""

import torch
from torch import nn

import samestep
from samestep.base.digests import digest

OPTIMIZERS = {
    "AdamW": torch.optim.AdamW,
    # Every process has the whole state of this one.
    "Adafactor": torch.optim.Adafactor,
}


def network(seed=0):
    torch.manual_seed(seed)
    return nn.Sequential(
        nn.Conv2d(16, 32, 3).to(memory_format=torch.channels_last),
        nn.Flatten(),
        nn.Linear(32, 601),
        nn.Linear(601, 601).requires_grad_(False),
        nn.Linear(601, 1801),
    )


def train(place, steps, after_step=None, optimizer="AdamW", **options):
    """The digests of the weights and of the optimizer's state, and the step that it began at."""
    options = {"lanes": 4, "threads": 1, "save_every": 2, "progress": False, **options}
    with samestep.Run(place, **options) as run:
        model = network()
        optimizer = OPTIMIZERS[optimizer]([p for p in model.parameters() if p.requires_grad])
        run.track(model=model, optimizer=optimizer)
        began = run.steps
        for step in run.range(steps):
            batch = run.split(torch.randn(8, 16, 3, 3))
            loss = run.step(lambda x: model(x).square().mean(), batch, optimizer).loss
            run.log({"loss": loss}, show=False)
            if after_step:
                after_step(run, step, model)
        return samestep.digest(model), digest_of_state(optimizer), began


def digest_of_state(optimizer):
    state = optimizer.state_dict()["state"]
    return digest({f"{n}.{k}": v for n, each in state.items() for k, v in each.items()})
