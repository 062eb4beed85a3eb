"""How failures end, beside DDP under torchrun. `--show` prints the reports too."""

import argparse
import os
import signal
import socket
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import torch
import torch.distributed as dist
from torch import nn

TESTS = Path(__file__).parents[1] / "tests"

MISHAPS = ["exception", "kill", "call", "shape", "exit", "nan", "drift"]
PATIENCE_S = 20


def ddp_mishap(name, folder):
    """The same mishaps as in tests/watchdog/mishaps.py, in a plain DDP script."""
    dist.init_process_group("gloo")
    model = nn.parallel.DistributedDataParallel(nn.Linear(4, 8))
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    for step in range(8):
        due = step == 3 and dist.get_rank() == 1
        if due:
            Path(folder, "struck").write_text(str(time.time()))
        if due and name == "exception":
            raise ValueError("bad sample")
        if due and name == "kill":
            os.kill(os.getpid(), signal.SIGKILL)
        if due and name == "exit":
            sys.exit(0)
        if due and name == "call":
            dist.barrier()
        if due and name == "drift":
            nn.init.zeros_(model.module.weight[-1])
        if name == "shape":
            dist.all_reduce(torch.ones(8 - due))
        x = torch.randn(6, 4) * (float("nan") if due and name == "nan" else 1)
        optimizer.zero_grad()
        model(x).square().mean().backward()
        optimizer.step()
    del model
    dist.destroy_process_group()


def fail(command):
    """The seconds from the mishap to the launcher's exit, its status, and the output."""
    with tempfile.TemporaryDirectory() as folder:
        launcher = subprocess.Popen(
            [sys.executable, "-m", *command, folder],
            env={**os.environ, "GLOO_SOCKET_IFNAME": "lo", "OMP_NUM_THREADS": "1"},
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            text=True,
        )
        try:
            output = launcher.communicate(timeout=PATIENCE_S)[0]
        except subprocess.TimeoutExpired:
            launcher.terminate()
            launcher.communicate()
            return f"still hanging after {PATIENCE_S} s", ""
        struck = Path(folder, "struck")
        seconds = time.time() - float(struck.read_text())
        return (
            f"{seconds:.1f} s, {len(output.splitlines())} lines, status {launcher.returncode}",
            output,
        )


def reports(options):
    for name in MISHAPS:
        ours, output = fail(
            ["samestep", "run", "-n", "2", str(TESTS / "watchdog/mishaps.py"), name]
        )
        with socket.create_server(("127.0.0.1", 0)) as probe:
            port = str(probe.getsockname()[1])
        flags = ["--nproc-per-node", "2", "--master-addr", "127.0.0.1", "--master-port", port]
        theirs, _ = fail(["torch.distributed.run", *flags, __file__, "ddp", name])
        print(f"{name:<10} samestep: {ours:<30} DDP: {theirs}", flush=True)
        if options.show:
            print(output)


if __name__ == "__main__":
    if sys.argv[1:2] == ["ddp"]:
        ddp_mishap(*sys.argv[2:])
    else:
        parser = argparse.ArgumentParser(description=__doc__)
        parser.add_argument("--show", action="store_true")
        reports(parser.parse_args())
