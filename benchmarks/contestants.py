"""The ways to train a workload. All take the same global batches in the same order.

Each takes the workload. A peer is imported only where it is used.
"""

import os
import tempfile
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import NamedTuple

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.algorithms.ddp_comm_hooks import default_hooks
from torch.nn.parallel import DistributedDataParallel
from torch.utils.data import DataLoader, DistributedSampler, TensorDataset
from workloads import loss

import samestep

MANY_LANES = 8


class Training(NamedTuple):
    model: nn.Module
    data: TensorDataset
    one_pass: Callable
    step: Callable


def _processes():
    return int(os.environ["WORLD_SIZE"])


def _shares(workload, data):
    """What yields this process's share of each batch, indexed at once."""
    batches = torch.arange(len(data)).split(workload.batch_size)
    shares = [rows.tensor_split(_processes())[dist.get_rank()] for rows in batches]
    return lambda: (data[rows] for rows in shares)


def _usual_step(model, optimizer, backward=torch.Tensor.backward):
    def step(batch):
        optimizer.zero_grad()
        backward(loss(model, batch))
        optimizer.step()

    return step


def with_samestep(workload, lanes=None, ignored=(), **options):
    """With the trace of a run that has a folder, and without its checkpoints."""
    run = samestep.Run(lanes=lanes or _processes(), threads=1, device="cpu", **options)
    folder = run.cleanup.enter_context(tempfile.TemporaryDirectory())
    run.new_trace(Path(folder, "trace.jsonl"))
    run.ignore(*ignored)
    model, data = workload.build()
    optimizer = workload.optimizer(model.parameters())
    loader = run.loader(data, workload.batch_size)
    run.track(model=model, optimizer=optimizer, loader=loader)

    def step(batch):
        run.step(lambda part: loss(model, part), batch, optimizer)

    return Training(model, data, lambda: loader, step)


def with_ddp(workload):
    dist.init_process_group("gloo")
    model, data = workload.build()
    wrapped, optimizer = DistributedDataParallel(model), workload.optimizer(model.parameters())
    sampler = DistributedSampler(data, shuffle=False)
    loader = DataLoader(data, workload.batch_size // _processes(), sampler=sampler)
    return Training(model, data, lambda: loader, _usual_step(wrapped, optimizer))


def _bf16_hook(group, bucket):
    """torch's own, under another name: DDP refuses that one's name without NCCL."""
    return default_hooks.bf16_compress_hook(group, bucket)


def with_tuned_ddp(workload, compresses=False):
    dist.init_process_group("gloo")
    model, data = workload.build()
    wrapped = DistributedDataParallel(model, static_graph=True, gradient_as_bucket_view=True)
    if compresses:
        wrapped.register_comm_hook(None, _bf16_hook)
    optimizer = workload.optimizer(model.parameters(), fused=True)
    return Training(model, data, _shares(workload, data), _usual_step(wrapped, optimizer))


def with_accelerate(workload):
    from accelerate import Accelerator

    accelerator = Accelerator(cpu=True)
    model, data = workload.build()
    wrapped, optimizer, loader = accelerator.prepare(
        model,
        workload.optimizer(model.parameters()),
        DataLoader(data, workload.batch_size // accelerator.num_processes),
    )
    step = _usual_step(wrapped, optimizer, accelerator.backward)
    return Training(model, data, lambda: loader, step)


def with_fabric(workload):
    import logging

    from lightning_fabric import Fabric

    logging.getLogger("lightning_fabric").setLevel(logging.WARNING)
    local = int(os.environ["LOCAL_WORLD_SIZE"])
    hosts = _processes() // local
    fabric = Fabric(accelerator="cpu", strategy="ddp", devices=local, num_nodes=hosts)
    fabric.launch()
    model, data = workload.build()
    wrapped, optimizer = fabric.setup(model, workload.optimizer(model.parameters()))
    loader = fabric.setup_dataloaders(DataLoader(data, workload.batch_size // fabric.world_size))
    return Training(model, data, lambda: loader, _usual_step(wrapped, optimizer, fabric.backward))


def one_process(workload):
    torch.set_num_threads(len(os.sched_getaffinity(0)))
    model, data = workload.build()
    loader = DataLoader(data, workload.batch_size)
    step = _usual_step(model, workload.optimizer(model.parameters()))
    return Training(model, data, lambda: loader, step)


def limit(workload, parts=1):
    """Forward and backward alone, on each process's share, with samestep's settings for malloc."""
    from samestep.comm.devices import keep_freed_memory

    keep_freed_memory()
    dist.init_process_group("gloo")
    model, data = workload.build()
    parameters = list(model.parameters())

    def step(batch):
        for part in zip(*(each.chunk(parts) for each in batch), strict=True):
            torch.autograd.grad(loss(model, part), parameters)

    return Training(model, data, _shares(workload, data), step)


class Contestant(NamedTuple):
    title: str
    # "ours", "peer" (distributed), "alone" (one process) or "limit" (it doesn't train).
    kind: str
    prepare: Callable
    imports: tuple[str, ...] = ()


SAMESTEP = ("samestep.run",)
CONTESTANTS = {
    "samestep": Contestant("samestep", "ours", with_samestep, SAMESTEP),
    "lanes": Contestant("8 lanes", "ours", partial(with_samestep, lanes=MANY_LANES), SAMESTEP),
    "ddp": Contestant("DDP", "peer", with_ddp),
    "tuned": Contestant("Tuned DDP", "peer", with_tuned_ddp),
    "accelerate": Contestant("Accelerate", "peer", with_accelerate, ("accelerate",)),
    "fabric": Contestant("Fabric", "peer", with_fabric, ("lightning_fabric",)),
    "single": Contestant("One process", "alone", one_process),
    "limit": Contestant("Limit", "limit", limit),
    "lanes-limit": Contestant("8 lanes' limit", "limit", partial(limit, parts=MANY_LANES // 2)),
}
# These take part only over a link.
COMPRESSING = {
    "bf16": Contestant("samestep, bf16", "ours", partial(with_samestep, compress="bf16"), SAMESTEP),
    "tuned-bf16": Contestant("DDP, bf16 hook", "peer", partial(with_tuned_ddp, compresses=True)),
}
ON_ONE_HOST = list(CONTESTANTS)
CONTESTANTS |= COMPRESSING
