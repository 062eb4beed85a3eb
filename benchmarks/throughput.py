"""samestep beside stock DDP, tuned DDP and the limit, on 2 processes of one thread.

    python benchmarks/throughput.py [A B C D] [--rounds 5] [--json FILE] [--link RATE] [--cuda]

Every measurement is a fresh pair of processes, and the contestants take turns. Each trains one
pass to warm up and one that is timed. All see the same batches, and must reach the same loss.
With --link (1gbit or unlimited; needs root) the two are on hosts made of network namespaces.
"""

import argparse
import contextlib
import json
import os
import statistics
import sys
import time
from pathlib import Path

import torch
import torch.distributed as dist
from torch.nn.parallel import DistributedDataParallel
from torch.utils.data import DataLoader, DistributedSampler
from workloads import WORKLOADS, loss

import samestep

sys.path.insert(0, str(Path(__file__).parents[1] / "tests"))
import namespaces
from processes import results


def _processes():
    return int(os.environ["WORLD_SIZE"])


def _device():
    return torch.device(f"cuda:{os.environ['LOCAL_RANK']}" if os.environ["ON_CUDA"] else "cpu")


def with_samestep(workload):
    run = samestep.Run(lanes=_processes(), threads=1, device=_device().type)
    model, data = workload.build(run.device)
    optimizer = workload.optimizer(model.parameters())
    loader = run.loader(data, workload.batch_size)
    run.track(model=model, optimizer=optimizer, loader=loader)

    def one_pass():
        for batch in loader:
            run.step(lambda part: loss(model, part), batch, optimizer)

    return model, data, one_pass


def _join():
    torch.set_num_threads(1)
    if _device().type == "cuda":
        torch.cuda.set_device(_device())
    dist.init_process_group("nccl" if _device().type == "cuda" else "gloo")


def _shares(workload, data):
    """This process's share of each batch, indexed at once."""
    for rows in torch.arange(len(data)).split(workload.batch_size):
        yield data[rows.tensor_split(_processes())[dist.get_rank()]]


def _train(wrapped, optimizer, batches):
    for batch in batches:
        optimizer.zero_grad()
        loss(wrapped, batch).backward()
        optimizer.step()


def with_ddp(workload):
    _join()
    model, data = workload.build(_device())
    wrapped, optimizer = DistributedDataParallel(model), workload.optimizer(model.parameters())
    sampler = DistributedSampler(data, shuffle=False)
    loader = DataLoader(data, workload.batch_size // _processes(), sampler=sampler)
    return model, data, lambda: _train(wrapped, optimizer, loader)


def with_tuned_ddp(workload):
    _join()
    model, data = workload.build(_device())
    wrapped = DistributedDataParallel(model, static_graph=True, gradient_as_bucket_view=True)
    optimizer = workload.optimizer(model.parameters(), fused=True)
    return model, data, lambda: _train(wrapped, optimizer, _shares(workload, data))


def limit(workload):
    """Forward and backward alone, on each process's share."""
    _join()
    model, data = workload.build(_device())
    parameters = list(model.parameters())

    def one_pass():
        for batch in _shares(workload, data):
            torch.autograd.grad(loss(model, batch), parameters)

    return model, data, one_pass


CONTESTANTS = {
    "samestep": with_samestep,
    "DDP": with_ddp,
    "tuned DDP": with_tuned_ddp,
    "limit": limit,
}


def _memory_mb(field):
    lines = Path("/proc/self/status").read_text().splitlines()
    return next(int(line.split()[1]) for line in lines if line.startswith(field)) / 1024


def _settle():
    if _device().type == "cuda":
        torch.cuda.synchronize()
    if _processes() > 1:
        dist.barrier()


def measure(contestant, workload, hosts):
    if hosts:
        namespaces.enter(hosts, (1, 1))
    os.environ["GLOO_SOCKET_IFNAME"] = "wire" if hosts else "lo"
    model, data, one_pass = contestant(workload)
    one_pass()
    _settle()
    began = time.perf_counter()
    one_pass()
    _settle()
    rate = len(data) / (time.perf_counter() - began)
    peak = _memory_mb("VmHWM")
    with torch.no_grad():
        final = float(loss(model, data[: workload.batch_size]))
    if contestant is not with_samestep:
        dist.destroy_process_group()
    return rate, peak, final


def compare(workload, options, hosts):
    processes = min(2, torch.cuda.device_count()) if options.cuda else 2
    variables = {"ON_CUDA": "1" * options.cuda}
    found = {name: [] for name in options.contestants}
    for _ in range(options.rounds):
        for name in found:
            ours = results(
                processes, measure, CONTESTANTS[name], workload, hosts, environment=variables
            )
            found[name].append((ours[0][0], max(each[1] for each in ours), ours[0][2]))
    losses = [found[name][0][2] for name in found if name != "limit"]
    if max(losses) - min(losses) > 0.01 * max(losses):
        raise SystemExit(f"The contestants reached different losses: {losses}")
    return {
        name: {
            "samples_per_s": statistics.median(rate for rate, _, _ in each),
            "range": [min(each)[0], max(each)[0]],
            "peak_mb": statistics.median(peak for _, peak, _ in each),
            "loss": each[0][2],
        }
        for name, each in found.items()
    }


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", default=list(WORKLOADS))
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--json", type=Path)
    parser.add_argument("--link", metavar="RATE")
    parser.add_argument("--cuda", action="store_true")
    options = parser.parse_args()
    options.contestants = ["samestep", "tuned DDP"] if options.link else list(CONTESTANTS)
    rate = None if options.link == "unlimited" else options.link
    report = {}
    for name in options.names:
        with namespaces.hosts(2, rate) if options.link else contextlib.nullcontext() as hosts:
            report[name] = table = compare(WORKLOADS[name], options, hosts)
        print(f"{name}: {WORKLOADS[name].title}")
        for contestant, row in table.items():
            print(
                f"  {contestant:<10} {row['samples_per_s']:>8,.0f} samples/s "
                f"({row['range'][0]:,.0f} to {row['range'][1]:,.0f})  peak {row['peak_mb']:.0f} MB"
            )
        rates = {contestant: row["samples_per_s"] for contestant, row in table.items()}
        ours, ddp = rates["samestep"], max(rates.get("DDP", 0), rates["tuned DDP"])
        share = f", {ours / rates['limit']:.0%} of the limit" if "limit" in rates else ""
        print(f"  {ours / ddp:.2f}× the faster DDP{share}", flush=True)
    if options.json:
        options.json.write_text(json.dumps(report, indent=2))


if __name__ == "__main__":
    main()
