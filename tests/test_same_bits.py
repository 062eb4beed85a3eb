"""The promise: one digest, whatever the processes, the transport and the loader workers."""

import random

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from processes import LAYOUTS, results, same_everywhere
from torch import nn

import samestep


class Augmented(torch.utils.data.Dataset):
    def __init__(self, size):
        generator = torch.Generator().manual_seed(5)
        self.inputs = torch.randn(size, 12, generator=generator)
        self.labels = torch.randint(3, (size,), generator=generator)

    def __len__(self):
        return len(self.labels)

    def __getitem__(self, index):
        noise = torch.randn(12) + float(np.random.normal()) + random.gauss(0, 1)
        return self.inputs[index] + 0.1 * noise, self.labels[index]


def train(lanes=4, workers=0, seed=0):
    run = samestep.Run(seed=seed, lanes=lanes)
    model = nn.Sequential(
        nn.utils.parametrizations.spectral_norm(nn.Linear(12, 33)),
        nn.BatchNorm1d(33),
        nn.ReLU(),
        nn.Dropout(0.3),
        nn.utils.spectral_norm(nn.Linear(33, 3)),
    )
    optimizer = torch.optim.AdamW(model.parameters(), lr=0.01)
    loader = run.loader(Augmented(83), 23, shuffle=True, num_workers=workers)
    run.track(model=model, optimizer=optimizer, loader=loader)

    def loss(part):
        return F.cross_entropy(model(part[0]) * random.uniform(0.9, 1.1), part[1])

    figures = []
    for _ in run.epochs(2):
        for batch in loader:
            result = run.step(loss, batch, optimizer, clip=0.5)
            figures.append((result.loss, result.grad_norm, random.random(), float(torch.rand(()))))
        figures.append(run.evaluate(lambda part: {"loss": loss(part)}, loader))
    return samestep.digest(model), figures


@pytest.mark.parametrize("lanes", [4, 7])
def test_one_digest_on_one_to_four_processes_over_each_transport(lanes):
    digest, _ = same_everywhere(train, lanes, layouts=LAYOUTS)
    assert digest != results(1, train, lanes, 0, 1)[0][0]


def test_loader_workers_change_nothing():
    assert results(1, train, 4, 0)[0] == results(1, train, 4, 2)[0] == results(3, train, 4, 1)[2]
