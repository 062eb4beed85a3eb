"""How failures end, beside DDP under torchrun; what watching costs; and a long healthy run.

python benchmarks/failures.py reports [--show]
python benchmarks/failures.py cost
python benchmarks/failures.py healthy [--seconds 600]
"""

import argparse
import os
import signal
import socket
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import torch
import torch.distributed as dist
from torch import nn
from workloads import WORKLOADS, loss

import samestep
from samestep.engine.agreement import DesyncCheck

TESTS = Path(__file__).parents[1] / "tests"
sys.path.insert(0, str(TESTS / "support"))
from processes import Job, results  # noqa: E402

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


def alternate():
    """Workload A in short passes, with the watchdog and the desync check on and off in turn."""
    run = samestep.Run(lanes=2, threads=1, timeout_s=3600)
    model, data = WORKLOADS["A"].build()
    optimizer = WORKLOADS["A"].optimizer(model.parameters())
    run.track(model=model, optimizer=optimizer)
    batches = run.loader(data, 8).forever()
    sign, ratios = DesyncCheck.sign, []
    for turn in range(1000):
        seconds = {}
        for watching in (True, False) if turn % 2 else (False, True):
            DesyncCheck.sign = sign if watching else lambda *_: None
            run._watchdog._daemon.send_signal(signal.SIGCONT if watching else signal.SIGSTOP)
            run.reduce(0)
            began = time.perf_counter()
            for _ in range(10):
                run.step(lambda part: loss(model, part), next(batches), optimizer)
            seconds[watching] = time.perf_counter() - began
        ratios.append(seconds[True] / seconds[False])
    run._watchdog._daemon.send_signal(signal.SIGCONT)
    return ratios


def cost(options):
    low, middle, high = statistics.quantiles(results(2, alternate)[0])
    print(f"watching costs {middle - 1:+.1%} on A (quartiles {low - 1:+.1%} and {high - 1:+.1%})")


def _resident_mb(pid):
    return (
        int(Path(f"/proc/{pid}/statm").read_text().split()[1]) * os.sysconf("SC_PAGE_SIZE") / 2**20
    )


def keep_training(seconds, folder):
    run = samestep.Run(folder, lanes=4, threads=1, save_every=1000, progress=False)
    model, data = WORKLOADS["A"].build()
    optimizer = WORKLOADS["A"].optimizer(model.parameters())
    loader = run.loader(data, 8, shuffle=True)
    run.track(model=model, optimizer=optimizer, train=loader)
    children = Path(f"/proc/self/task/{os.getpid()}/children")
    began, memory = time.monotonic(), []
    for _ in run.epochs(10**6):
        for batch in loader:
            run.step(lambda part: loss(model, part), batch, optimizer)
        memory.append(sum(map(_resident_mb, [os.getpid(), *children.read_text().split()])))
        if run.broadcast(time.monotonic() - began > seconds):
            break
    return run.steps, memory[len(memory) // 10], memory[-1]


def healthy(options):
    with tempfile.TemporaryDirectory() as folder:
        outcomes = Job(4, keep_training, options.seconds, folder).wait(2 * options.seconds + 60)
    for rank, each in enumerate(outcomes):
        steps, early, late = each.value
        print(
            f"process {rank}: status {each.status}, {steps:,} steps, {early:.1f} MB after a tenth "
            f"and {late:.1f} MB at the end (with its watchdog), messages: {each.output!r}"
        )


if __name__ == "__main__":
    if sys.argv[1:2] == ["ddp"]:
        ddp_mishap(*sys.argv[2:])
    else:
        parser = argparse.ArgumentParser(description=__doc__)
        parser.add_argument("part", choices=["reports", "cost", "healthy"])
        parser.add_argument("--show", action="store_true", help="print samestep's reports")
        parser.add_argument("--seconds", type=int, default=600)
        chosen = parser.parse_args()
        {"reports": reports, "cost": cost, "healthy": healthy}[chosen.part](chosen)
