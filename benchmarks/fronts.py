"""Each front beside its stock counterpart on DDP: 2 processes with a lane and a thread each.

python benchmarks/fronts.py [ROUNDS [WORKLOADS]]
"""

import logging
import os
import sys
import tempfile
import time
import warnings
from datetime import timedelta
from functools import partial
from pathlib import Path
from statistics import median

import torch
import torch.distributed as dist
from rounds import describe, interleave, ratio
from torch import nn
from torch.utils.data import DataLoader, DistributedSampler
from workloads import WORKLOADS, loss

import samestep

sys.path.append(str(Path(__file__).parents[1] / "tests/support"))
from processes import Job

WARM_STEPS = 5


class Watch:
    """It is called after each step."""

    def __init__(self, workload):
        self.steps, self.times = WARM_STEPS + max(8, workload.timed_steps // 3), []

    def __call__(self, *_, **__):
        self.times.append(time.perf_counter())

    def steps_a_second(self):
        assert len(self.times) == self.steps
        return (self.steps - WARM_STEPS) / (self.times[-1] - self.times[WARM_STEPS - 1])


def plain(workload, watch, is_ours):
    model, data = workload.build()
    optimizer = workload.optimizer(model.parameters())
    if is_ours:
        run = samestep.Run(lanes=2, threads=1)
        run.track(model=model, optimizer=optimizer)
        loader, parts = run.loader(data, workload.batch_size, shuffle=True), run.parts
    else:
        model, parts = nn.parallel.DistributedDataParallel(model), lambda batch: [batch]
        loader = DataLoader(data, workload.batch_size // 2, sampler=DistributedSampler(data))
    while True:
        for batch in loader:
            for part in parts(batch):
                loss(model, part).backward()
            nn.utils.clip_grad_norm_(model.parameters(), 1.0)
            optimizer.step()
            optimizer.zero_grad()
            watch()
            if len(watch.times) == watch.steps:
                return


def trainer(workload, watch, is_ours):
    import transformers

    class Model(nn.Module):
        def __init__(self, net):
            super().__init__()
            self.net = net

        def forward(self, inputs, labels):
            return {"loss": loss(self.net, (inputs, labels))}

    def collate(samples):
        return dict(
            zip(("inputs", "labels"), torch.utils.data.default_collate(samples), strict=True)
        )

    net, data = workload.build()
    callback = transformers.TrainerCallback()
    callback.on_step_end = watch
    args = transformers.TrainingArguments(
        tempfile.gettempdir(),
        per_device_train_batch_size=workload.batch_size // 2,
        max_steps=watch.steps,
        save_strategy="no",
        disable_tqdm=True,
        use_cpu=True,
        ddp_find_unused_parameters=False,
    )
    kind = partial(samestep.hf.Trainer, lanes=2) if is_ours else transformers.Trainer
    kind(Model(net), args, collate, data, callbacks=[callback]).train()


def lightning(workload, watch, is_ours):
    import lightning as L
    from lightning.pytorch.plugins.environments import TorchElasticEnvironment

    logging.getLogger("lightning.pytorch").setLevel(logging.ERROR)
    net, data = workload.build()

    class Module(L.LightningModule):
        def __init__(self):
            super().__init__()
            self.net = net

        def training_step(self, batch):
            self.log("loss", value := loss(self.net, batch))
            return value

        def configure_optimizers(self):
            return workload.optimizer(self.parameters())

    L.Trainer(
        strategy=samestep.lightning.Strategy(lanes=2) if is_ours else "ddp",
        plugins=[TorchElasticEnvironment()],
        devices=2,
        max_steps=watch.steps,
        callbacks=[L.pytorch.callbacks.LambdaCallback(on_train_batch_end=watch)],
        **dict.fromkeys(["logger", "enable_checkpointing", "enable_progress_bar"], False),
        enable_model_summary=False,
    ).fit(Module(), DataLoader(data, workload.batch_size // 2, shuffle=True))


def compare(front, name, rounds):
    warnings.simplefilter("ignore")
    torch.set_num_threads(1)
    dist.init_process_group("gloo", timeout=timedelta(minutes=5))

    def measure(is_ours):
        front(WORKLOADS[name], watch := Watch(WORKLOADS[name]), is_ours)
        with samestep.Run(lanes=2, threads=1):  # ends that run, so the stock code has nothing of it
            return watch.steps_a_second() * WORKLOADS[name].batch_size

    return interleave([True, False], rounds, measure)


def main(rounds="7", names="ABCD"):
    os.environ["OMP_NUM_THREADS"] = "1"
    for front in (plain, trainer, lightning):
        for name in names:
            outcome = Job(2, compare, front, name, int(rounds)).wait(1800)[0]
            assert outcome.value, outcome.error or outcome.output
            ours, stock = outcome.value[True], outcome.value[False]
            rates = f"{median(ours):,.0f} against {median(stock):,.0f} samples a second"
            print(f"{front.__name__}, {name}: {rates}, {describe(ratio(ours, stock))}", flush=True)


if __name__ == "__main__":
    main(*sys.argv[1:])
