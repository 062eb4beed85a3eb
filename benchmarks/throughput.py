"""samestep beside stock DDP, tuned DDP and the limit, on 2 processes of one thread.

    python benchmarks/throughput.py [A B C D] [--rounds 5] [--json FILE]

Every measurement is a fresh pair of processes, and the contestants take turns. Each trains one
pass to warm up and one that is timed. All see the same batches, and must reach the same loss.
"""

import argparse
import json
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
from processes import results


def with_samestep(workload):
    run = samestep.Run(lanes=2, threads=1)
    model, data = workload.build()
    optimizer = workload.optimizer(model.parameters())
    loader = run.loader(data, workload.batch_size)
    run.track(model=model, optimizer=optimizer, loader=loader)

    def one_pass():
        for batch in loader:
            run.step(lambda part: loss(model, part), batch, optimizer)

    return model, data, one_pass


def _join():
    torch.set_num_threads(1)
    dist.init_process_group("gloo")


def _halves(workload, data):
    """This process's half of each batch, indexed at once."""
    for rows in torch.arange(len(data)).split(workload.batch_size):
        yield data[rows.tensor_split(2)[dist.get_rank()]]


def _train(wrapped, optimizer, batches):
    for batch in batches:
        optimizer.zero_grad()
        loss(wrapped, batch).backward()
        optimizer.step()


def with_ddp(workload):
    _join()
    model, data = workload.build()
    wrapped, optimizer = DistributedDataParallel(model), workload.optimizer(model.parameters())
    sampler = DistributedSampler(data, shuffle=False)
    loader = DataLoader(data, workload.batch_size // 2, sampler=sampler)
    return model, data, lambda: _train(wrapped, optimizer, loader)


def with_tuned_ddp(workload):
    _join()
    model, data = workload.build()
    wrapped = DistributedDataParallel(model, static_graph=True, gradient_as_bucket_view=True)
    optimizer = workload.optimizer(model.parameters(), fused=True)
    return model, data, lambda: _train(wrapped, optimizer, _halves(workload, data))


def limit(workload):
    """Forward and backward alone, on each process's share."""
    _join()
    model, data = workload.build()
    parameters = list(model.parameters())

    def one_pass():
        for batch in _halves(workload, data):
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


def measure(contestant, workload):
    model, data, one_pass = contestant(workload)
    one_pass()
    dist.barrier()
    began = time.perf_counter()
    one_pass()
    dist.barrier()
    rate = len(data) / (time.perf_counter() - began)
    peak = _memory_mb("VmHWM")
    with torch.no_grad():
        final = float(loss(model, data[: workload.batch_size]))
    if contestant is not with_samestep:
        dist.destroy_process_group()
    return rate, peak, final


def compare(workload, rounds):
    found = {name: [] for name in CONTESTANTS}
    for _ in range(rounds):
        for name, contestant in CONTESTANTS.items():
            both = results(
                2, measure, contestant, workload, environment={"GLOO_SOCKET_IFNAME": "lo"}
            )
            found[name].append((both[0][0], max(each[1] for each in both), both[0][2]))
    losses = [found[name][0][2] for name in CONTESTANTS if name != "limit"]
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
    options = parser.parse_args()
    report = {}
    for name in options.names:
        report[name] = table = compare(WORKLOADS[name], options.rounds)
        print(f"{name}: {WORKLOADS[name].title}")
        for contestant, row in table.items():
            print(
                f"  {contestant:<10} {row['samples_per_s']:>8,.0f} samples/s "
                f"({row['range'][0]:,.0f} to {row['range'][1]:,.0f})  peak {row['peak_mb']:.0f} MB"
            )
        ours, stock, tuned, most = (row["samples_per_s"] for row in table.values())
        print(f"  {ours / max(stock, tuned):.2f}× the faster DDP, {ours / most:.0%} of the limit")
    if options.json:
        options.json.write_text(json.dumps(report, indent=2))


if __name__ == "__main__":
    main()
