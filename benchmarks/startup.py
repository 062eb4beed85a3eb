"""Seconds from the command to the end of the first step: `samestep run` against torchrun.

Both start 2 fresh interpreters on like scripts. An untimed run of each fills the file caches.
"""

import argparse
import compileall
import os
import re
import socket
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from statistics import median

from rounds import describe, interleave, ratio

import samestep

_OPENING = """
import os, time
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.data import TensorDataset

torch.manual_seed(0)
data = TensorDataset(torch.randn(256, 64), torch.randint(10, (256,)))
model = nn.Sequential(nn.Linear(64, 64), nn.ReLU(), nn.Linear(64, 10))
optimizer = torch.optim.SGD(model.parameters(), lr=0.01, momentum=0.9)

def report():
    os.write(1, f"first step at {time.monotonic()}\\n".encode())
"""
_SAMESTEP = """
import samestep

run = samestep.Run(lanes=2, device="cpu")
loader = run.loader(data, 32, shuffle=True)
run.track(model=model, optimizer=optimizer, loader=loader)
for batch in loader:
    run.step(lambda part: F.cross_entropy(model(part[0]), part[1]), batch, optimizer)
    report()
    break
"""
_DDP = """
import torch.distributed as dist
from torch.nn.parallel import DistributedDataParallel
from torch.utils.data import DataLoader, DistributedSampler

dist.init_process_group("gloo")
model = DistributedDataParallel(model)
for inputs, labels in DataLoader(data, 16, sampler=DistributedSampler(data)):
    optimizer.zero_grad()
    F.cross_entropy(model(inputs), labels).backward()
    optimizer.step()
    report()
    break
dist.barrier()
del model
dist.destroy_process_group()
"""
SCRIPTS = {"samestep": _OPENING + _SAMESTEP, "torchrun": _OPENING + _DDP}


def _command(launcher):
    program = Path(sys.executable).with_name(launcher)
    if launcher == "samestep":
        return [program, "run", "-n", "2"]
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    return [program, "--nproc-per-node=2", "--master-addr=127.0.0.1", f"--master-port={port}"]


def seconds_to_first_step(launcher):
    with tempfile.TemporaryDirectory() as folder:
        script = Path(folder, "train.py")
        script.write_text(SCRIPTS[launcher])
        command, environment = _command(launcher), {**os.environ, "GLOO_SOCKET_IFNAME": "lo"}
        began = time.monotonic()
        done = subprocess.run(
            [*command, script], env=environment, capture_output=True, text=True, timeout=120
        )
    times = re.findall(r"first step at (\S+)", done.stdout)
    if done.returncode or len(times) != 2:
        raise SystemExit(f"{launcher} failed:\n{done.stdout}{done.stderr}")
    return max(map(float, times)) - began


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=7)
    options = parser.parse_args()
    # pip does this to an installed package, but not to an editable one.
    compileall.compile_dir(Path(samestep.__file__).parent, quiet=1)
    interleave(SCRIPTS, 1, seconds_to_first_step)
    found = interleave(SCRIPTS, options.rounds, seconds_to_first_step)
    for name, seconds in found.items():
        print(f"{name:<9} {median(seconds):.2f} s ({min(seconds):.2f} to {max(seconds):.2f})")
    print(f"samestep's time over torchrun's: {describe(ratio(*found.values()))}")


if __name__ == "__main__":
    main()
