"""Trains under Ray Train, on a Ray of its own: python ray_program.py FOLDER."""

import sys
from pathlib import Path

import ray
from ray.train import RunConfig, ScalingConfig
from ray.train.torch import TorchTrainer

folder = Path(sys.argv[1])


def work():
    import launched_script
    import torch
    import torch.distributed as dist

    from samestep.comm.placement import detect

    digest = launched_script.train()
    total = torch.ones(())
    dist.all_reduce(total)
    (folder / f"{dist.get_rank()}.txt").write_text(f"{detect().launcher}, {int(total)}, {digest}")


ray.init(
    address="local",
    num_cpus=2,
    num_gpus=0,
    include_dashboard=False,
    object_store_memory=100 << 20,
    _temp_dir=str(folder),
)
TorchTrainer(
    work,
    scaling_config=ScalingConfig(num_workers=2),
    run_config=RunConfig(storage_path=str(folder)),
).fit()
ray.shutdown()
