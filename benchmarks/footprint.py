"""A step's peak memory with AdamW, over the parameters' bytes, beside a plain PyTorch loop."""

import argparse

import torch
from forks import Team
from memory import Peak
from torch import nn

import samestep


def _train(pause, lanes, layers):
    torch.set_num_threads(1)
    run = samestep.Run(lanes=lanes, threads=1, device="cpu") if lanes else None
    before = Peak()
    before.note()
    model = nn.Sequential(*(nn.Linear(1024, 1024) for _ in range(layers)))
    optimizer, inputs = torch.optim.AdamW(model.parameters(), 1e-5), torch.randn(4, 1024)
    if run:
        run.track(model=model, optimizer=optimizer)
    peak = Peak()
    for _ in range(3):
        if run:
            run.step(lambda x: model(x).square().mean(), run.split(inputs), optimizer)
        else:
            optimizer.zero_grad()
            model(inputs).square().mean().backward()
            optimizer.step()
        # A share of a shared page depends on how many processes have touched it so far.
        pause()
        peak.note()
        pause()
    megabytes = sum(each.nbytes for each in model.parameters()) / 1e6
    return (peak.counted_once_mb - before.counted_once_mb) / megabytes


def footprint(processes, lanes, layers):
    """Of all processes together. Without `lanes` it is plain PyTorch's."""
    with Team(processes, ("samestep.run",), _train, lanes, layers) as team:
        while team.values[0] is None:
            team.turn()
        return sum(team.values)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--layers", type=int, default=192, help="of 1M parameters (default: 192)")
    layers = parser.parse_args().layers
    print(f"plain PyTorch: {footprint(1, None, layers):.2f}×")
    for processes, lanes in ((1, 1), (1, 4), (4, 4)):
        print(
            f"{lanes} lane(s), {processes} process(es): {footprint(processes, lanes, layers):.2f}×"
        )
