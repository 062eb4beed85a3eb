"""A GAN that learns points on a ring: two models, two optimizers, and noise drawn in the step.

`python examples/gan.py` and `samestep run -n 4 examples/gan.py` give the same weights.
"""

import argparse

import torch
import torch.nn.functional as F
from torch import nn

import samestep

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--out", default="runs/gan")
parser.add_argument("--epochs", default=20, type=int)
options = parser.parse_args()

run = samestep.Run(options.out, seed=0, lanes=4)
ring = 2 * F.normalize(torch.randn(4096, 2))
train = run.loader(ring, batch_size=128, shuffle=True)


def network(inputs, outputs):
    layers = [nn.Linear(inputs, 64), nn.ReLU(), nn.Linear(64, 64), nn.ReLU()]
    model = nn.Sequential(*layers, nn.Linear(64, outputs)).to(run.device)
    return model, torch.optim.Adam(model.parameters(), lr=0.002, betas=(0.5, 0.99))


generator, generator_optimizer = network(8, 2)
critic, critic_optimizer = network(2, 1)
run.track(generator=generator, generator_optimizer=generator_optimizer)
run.track(critic=critic, critic_optimizer=critic_optimizer, train=train)


def fakes(count):
    # Each lane has noise of its own, in each call.
    return generator(torch.randn(count, 8, device=run.device))


def critic_loss(real):
    return (F.softplus(-critic(real)) + F.softplus(critic(fakes(len(real)).detach()))).mean()


def generator_loss(real):
    # A step differentiates only its optimizer's parameters, so the critic needs no freezing.
    return F.softplus(-critic(fakes(len(real)))).mean()


def score(real):
    return {"distance from the ring": (fakes(len(real)).norm(dim=1) - 2).abs()}


for _ in run.epochs(options.epochs):
    for batch in train:
        run.step(critic_loss, batch, critic_optimizer)
        run.step(generator_loss, batch, generator_optimizer)
    run.log(run.evaluate(score, train))
run.print(f"digest: {samestep.digest(nn.ModuleList([generator, critic]))}")
