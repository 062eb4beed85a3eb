"""The plain DDP script that ranks.py starts under each launcher. It trains when it is told to."""

import sys
import time
from itertools import chain, islice, repeat
from multiprocessing.connection import Client

import torch.distributed as dist
from contestants import with_ddp
from measuring import loss_of
from workloads import WORKLOADS

workload = WORKLOADS[sys.argv[1]]
training = with_ddp(workload)
batches = chain.from_iterable(repeat(training.one_pass()))
first_loss = loss_of(training, workload)

with Client(sys.argv[2]) as benchmark:
    while steps := benchmark.recv():
        dist.barrier()
        began = time.perf_counter()
        for batch in islice(batches, steps):
            training.step(batch)
        dist.barrier()
        rate = steps * workload.batch_size / (time.perf_counter() - began)
        dist.barrier()  # or a rank would work on its loss before another has read the clock
        loss = loss_of(training, workload)
        benchmark.send({"samples_per_s": rate, "first_loss": first_loss, "loss": loss})
