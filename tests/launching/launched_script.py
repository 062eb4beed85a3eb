"""The one script that every launcher runs: python launched_script.py [FOLDER]."""

import argparse
import os
import signal

import torch

import samestep


def train(folder=None, after_step=lambda run: None):
    with samestep.Run(folder, lanes=3) as run:
        model = torch.nn.Sequential(
            torch.nn.Linear(4, 9), torch.nn.Dropout(), torch.nn.Linear(9, 1)
        )
        optimizer = torch.optim.SGD(model.parameters(), lr=0.1, momentum=0.9)
        loader = run.loader(torch.randn(40, 4), 7, shuffle=True)
        run.track(model=model, optimizer=optimizer, loader=loader)
        first = run.steps
        for _ in run.epochs(2):
            for batch in loader:
                run.step(lambda part: model(part).square().mean(), batch, optimizer)
                after_step(run)
        digest = samestep.digest(model)
        run.print(f"{run.world_size} process(es) from step {first}: {digest}")
    return digest


def await_signal(run):
    """Holds the run after step 3, so that the test's signal can come neither early nor late."""
    if run.steps == 3:
        arrived, wakeup = os.pipe2(os.O_NONBLOCK)
        os.set_blocking(arrived, True)
        signal.set_wakeup_fd(wakeup)
        run.gather(None)
        run.print("waiting", flush=True)
        os.read(arrived, 1)


if __name__ == "__main__":
    parser = argparse.ArgumentParser()
    parser.add_argument("folder", nargs="?", help="save here, and wait for a signal after step 3")
    samestep.add_launcher_flags(parser)
    if folder := parser.parse_args().folder:
        train(folder, await_signal)
    else:
        train()
