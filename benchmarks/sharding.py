"""`run.shard` beside FSDP2, on a transformer of 100M parameters with AdamW: memory and speed."""

import argparse
import statistics
import time
import warnings
from contextlib import ExitStack
from unittest.mock import patch

import torch
import torch.distributed as dist
import torch.nn.functional as F
from forks import Team
from measuring import barrier, leave_group_at_exit
from memory import Peak
from torch import nn

import samestep
from samestep.comm.communicator import Communicator
from samestep.comm.transfers import Transfers

_WORDS, _WIDTH, _LAYERS = 9800, 768, 12
_FSDP2_CALLS = (
    "all_gather_single",
    "reduce_scatter_single",
    "all_gather_into_tensor",
    "reduce_scatter_tensor",
)
_IMPORTS = "samestep.run", "torch._dynamo", "torch.distributed.fsdp"


class Model(nn.Module):
    def __init__(self):
        super().__init__()
        self.embed = nn.Embedding(_WORDS, _WIDTH)
        self.blocks = nn.ModuleList(
            nn.TransformerEncoderLayer(_WIDTH, 12, 4 * _WIDTH, 0.0, batch_first=True)
            for _ in range(_LAYERS)
        )
        self.head = nn.Linear(_WIDTH, _WORDS)

    def forward(self, tokens):
        x = self.embed(tokens)
        for block in self.blocks:
            x = block(x)
        return F.cross_entropy(self.head(x).flatten(0, 1), tokens.flatten())


def _samestep(tokens, shard=True):
    run = samestep.Run(lanes=len(tokens), threads=1, device="cpu")
    with torch.device("meta" if shard else "cpu"):
        model = Model()
    model = run.shard(model) if shard else model
    optimizer = torch.optim.AdamW(model.parameters(), 1e-4)
    run.track(model=model, optimizer=optimizer)
    return lambda: run.step(model, run.split(tokens), optimizer, clip=1.0).loss


def _fsdp2(tokens):
    from torch.distributed.fsdp import fully_shard

    warnings.filterwarnings("ignore", "FSDP2-wrapped module")
    dist.init_process_group("gloo")
    with torch.device("meta"):
        model = Model()
    for module in (*model.blocks, model.embed, model.head, model):
        fully_shard(module)
    model.to_empty(device="cpu")
    for name, parameter in model.named_parameters():
        local = parameter.detach().to_local()
        local.fill_(1) if "norm" in name and "weight" in name else local.normal_(std=0.02)
    optimizer = torch.optim.AdamW(model.parameters(), 1e-4, fused=True)
    mine = tokens.chunk(dist.get_world_size())[dist.get_rank()]

    def step():
        for row in mine.split(1):
            (loss := model(row) / len(mine)).backward()
        nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        optimizer.zero_grad()
        return loss.item()

    return step


CONTESTANTS = {
    "run.shard": _samestep,
    "FSDP2": _fsdp2,
    "unsharded": lambda tokens: _samestep(tokens, shard=False),
}


def _train(pause, name, lanes, length):
    torch.set_num_threads(1)
    leave_group_at_exit()
    before, peak = Peak(), Peak()
    before.note()
    torch.manual_seed(0)
    step = CONTESTANTS[name](torch.randint(_WORDS, (lanes, length)))
    while True:
        barrier()
        began = time.perf_counter()
        loss = step()
        barrier()
        seconds = time.perf_counter() - began
        peak.note()
        pause({"s": seconds, "loss": loss, "mb": peak.counted_once_mb - before.counted_once_mb})


def measure(names, processes, lanes, length, steps):
    """By name, what the processes said of each step. The contestants take turns."""
    with ExitStack() as stack:
        teams = {
            name: stack.enter_context(Team(processes, _IMPORTS, _train, name, lanes, length))
            for name in names
        }
        found = {name: [] for name in names}
        for _ in range(steps):
            for name, team in teams.items():
                found[name].append(team.turn())
    for name, each in found.items():
        if not each[-1][0]["loss"] < each[0][0]["loss"]:
            raise SystemExit(f"The loss of {name} didn't fall.")
    return found


def memory(lanes, length):
    with torch.device("meta"):
        size = sum(each.nbytes for each in Model().parameters()) / 1e6
    totals = {}
    for name in CONTESTANTS:
        last = measure([name], 4, lanes, length, 6)[name][-1]
        totals[name] = sum(each["mb"] for each in last)
    print(
        f"Peak of 4 processes together, {lanes} lanes of {length} tokens, {size:.0f} MB of weights"
    )
    for name, total in totals.items():
        print(
            f"  {name:10} {total:6,.0f} MB, {total / size:4.1f}× the weights, "
            f"{total / totals['FSDP2']:.2f}× FSDP2's"
        )


def speed(lanes, length, steps):
    found = measure(CONTESTANTS, 2, lanes, length, steps + 3)
    seconds = {k: [max(e["s"] for e in step) for step in each[3:]] for k, each in found.items()}
    print(f"Speed on 2 processes, {lanes} lanes of {length} tokens: median (least to most)")
    for name, each in seconds.items():
        ratios = [theirs / ours for theirs, ours in zip(seconds["FSDP2"], each, strict=True)]
        print(
            f"  {name:10} {statistics.median(each):.2f} s a step, {statistics.median(ratios):.2f}× "
            f"FSDP2's speed ({min(ratios):.2f} to {max(ratios):.2f})"
        )


def _count(pause, name):
    """The third step's transfers, and samestep's rounds of small messages between the hosts."""
    from torch.distributed.fsdp import fully_shard
    from transformers import GPT2Config, GPT2LMHeadModel

    torch.set_num_threads(1)
    leave_group_at_exit()
    tokens, model = torch.zeros(2, 8, dtype=torch.long), GPT2LMHeadModel(GPT2Config())
    if name == "FSDP2":
        dist.init_process_group("gloo")
        for module in (*model.transformer.h, model):
            fully_shard(module)
        calls = [(dist, each) for each in _FSDP2_CALLS if hasattr(dist, each)]
    else:
        run = samestep.Run(lanes=2, threads=1, device="cpu")
        run.track(model=run.shard(model))
        calls = [(Transfers, "all_to_all_lists"), (Communicator, "all_gather")]
    optimizer = torch.optim.SGD(model.parameters(), 1e-4)
    for _ in range(3):
        with ExitStack() as stack:
            spies = {
                call: stack.enter_context(
                    patch.object(owner, call, autospec=True, side_effect=getattr(owner, call))
                )
                for owner, call in calls
            }
            if name == "FSDP2":
                model(tokens[:1], labels=tokens[:1]).loss.backward()
            else:
                run.step(lambda x: model(x, labels=x).loss, run.split(tokens), optimizer)
    return {call: spy.call_count for call, spy in spies.items() if spy.called}


def counts():
    for name in ("run.shard", "FSDP2"):
        with Team(2, _IMPORTS, _count, name) as team:
            print(f"A step of GPT-2 with {name}: {team.values[0]}")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("what", choices=["memory", "speed", "counts"])
    parser.add_argument("--lanes-each", type=int, default=1, help="for a process (default: 1)")
    parser.add_argument("--tokens", type=int, default=128, help="in a lane (default: 128)")
    parser.add_argument("--steps", type=int, default=9, help="that are timed (default: 9)")
    options = parser.parse_args()
    if options.what == "memory":
        memory(4 * options.lanes_each, options.tokens)
    elif options.what == "counts":
        counts()
    else:
        speed(2 * options.lanes_each, options.tokens, options.steps)
