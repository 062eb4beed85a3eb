"""Times samestep's collectives against gloo's, on two processes of one host.

The contenders take turns in the same processes, so that both meet the same load on the machine.
Each figure is the median over the turns of the mean time of a call.
"""

import argparse
import copy
import statistics
import time
import warnings

import torch
import torch.distributed as dist
import torch.distributed.nn.functional as differentiable
import torch.nn.functional as F
from torch import nn

import samestep
from samestep.nn import AllReduceReLU

# Bytes, the calls in one turn, and the least speed-up that samestep aims for.
SIZES = [(4, 200, 10), (1 << 10, 200, 10), (16 << 10, 200, 10), (256 << 10, 200, 10)]
SIZES += [(4 << 20, 20, None), (45_000_000, 4, 2)]


def seconds_a_call(call, calls):
    call()  # also brings the processes into step
    began = time.perf_counter()
    for _ in range(calls):
        call()
    return (time.perf_counter() - began) / calls


def all_reduce_contenders(run, size, calls):
    ours, theirs = torch.randn(size // 4), torch.zeros(size // 4)
    batch = run.split(torch.zeros(run.lanes))

    def fn(_):
        return {"seconds": seconds_a_call(lambda: samestep.all_reduce(ours), calls)}

    return (
        lambda: run.evaluate(fn, [batch])["seconds"],
        lambda: seconds_a_call(lambda: dist.all_reduce(theirs), calls),
    )


class TorchAllReduceReLU(nn.Module):
    def forward(self, x):
        return differentiable.all_reduce(F.relu(x))


def step_contenders(run, calls):
    layers = [nn.Linear(10, 10), AllReduceReLU(), nn.Linear(10, 5), AllReduceReLU()]
    model = nn.Sequential(*layers, nn.Linear(5, 5))
    twin = copy.deepcopy(model)
    twin[1] = twin[3] = TorchAllReduceReLU()
    twin = nn.parallel.DistributedDataParallel(twin)
    optimizer, twin_optimizer = (torch.optim.SGD(m.parameters(), lr=0.001) for m in (model, twin))
    run.track(model=model, optimizer=optimizer)
    whole = torch.randn(20 * run.lanes, 10), torch.randn(20 * run.lanes, 5)
    batch = run.split(whole)
    inputs, targets = (each.chunk(run.lanes)[run.rank] for each in whole)

    def loss(part):
        return F.mse_loss(model(part[0]), part[1])

    def ddp_step():
        twin_optimizer.zero_grad()
        F.mse_loss(twin(inputs), targets).backward()
        twin_optimizer.step()

    def check():
        torch.testing.assert_close(model.state_dict(), twin.module.state_dict(), atol=1e-3, rtol=0)

    return (
        lambda: seconds_a_call(lambda: run.step(loss, batch, optimizer), calls),
        lambda: seconds_a_call(ddp_step, calls),
        check,
    )


def compare(run, name, ours, theirs, turns, target):
    pairs = [(ours(), theirs()) for _ in range(turns + 1)][1:]
    our_us, their_us = (1e6 * statistics.median(each) for each in zip(*pairs, strict=True))
    ratios = sorted(their / our for our, their in pairs)
    run.print(
        f"| {name} | {our_us:,.0f} | {their_us:,.0f} | {their_us / our_us:.1f}× "
        f"| {ratios[0]:.1f} to {ratios[-1]:.1f} | {f'{target}×' if target else ''} |"
    )


def main():
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("--turns", type=int, default=11)
    turns = parser.parse_args().turns
    warnings.filterwarnings("ignore", message=".*all_reduce is deprecated")
    with samestep.Run(lanes=2, device="cpu") as run:
        if run.world_size != 2:
            raise SystemExit("Start this with: samestep run -n 2 benchmarks/collectives.py")
        run.print(f"torch {torch.__version__}, transport: {run.transport}\n")
        run.print("| Call | samestep, µs | torch, µs | Speed-up | Single turns | Target |")
        run.print("|---|--:|--:|--:|--:|--:|")
        for size, calls, target in SIZES:
            contenders = all_reduce_contenders(run, size, calls)
            compare(run, f"`all_reduce` of {size:,} bytes", *contenders, turns, target)
        ours, theirs, check_same_weights = step_contenders(run, 100)
        compare(run, "A step of the ReLU network", ours, theirs, turns, 5)
        check_same_weights()


if __name__ == "__main__":
    main()
