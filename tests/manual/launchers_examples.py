"""The checks of docs/launchers.md."""

import argparse
import os
from pathlib import Path
from types import SimpleNamespace

import torch
import torch.distributed as dist
from example_jobs import fit, in_plain_torch

import samestep


def launching(example):
    found = example()
    torch.testing.assert_close(
        found["model"](torch.ones(4)), torch.tensor([3.0]), atol=0.01, rtol=0
    )
    assert Path("runs/notebook/logs/process-1.log").exists()


def the_flag(example):
    parser = example(samestep=samestep, parser=argparse.ArgumentParser())["parser"]
    assert [parser.parse_args([f"--local{c}rank=1"]).local_rank for c in "-_"] == [1, 1]


launching.processes = the_flag.processes = 1


def under_ray(example):
    """With a stand-in that does what Ray's worker does. tests/launching/test_ray.py runs Ray."""
    weights, here = [], Path.cwd()

    def trainer(function, scaling_config):
        def in_a_worker():
            dist.init_process_group("gloo")
            assert dist.get_world_size() == scaling_config.num_workers
            (here / "worker").mkdir(exist_ok=True)
            os.chdir(here / "worker")
            function()
            dist.barrier()

        return SimpleNamespace(fit=in_a_worker)

    stand_ins = {"TorchTrainer": trainer, "ScalingConfig": SimpleNamespace}
    example(os=os, samestep=samestep, fit=lambda run: weights.append(fit(run)), **stand_ins)
    torch.testing.assert_close(weights, [in_plain_torch()[0]])
    assert samestep.load(here / "runs/ray", torch.nn.Linear(4, 1)) == 8
