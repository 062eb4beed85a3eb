"""The device of tests/device: the simulated one, or a GPU with TEST_DEVICE=cuda."""

import contextlib
import os
import warnings
from pathlib import Path

import pytest
import torch

import samestep
from samestep.comm import transfers

KIND = os.environ.get("TEST_DEVICE", "sim")
needs_simulation = pytest.mark.skipif(
    torch.__version__ < "2.13", reason="the simulation needs 2.13"
)
usable = needs_simulation if KIND == "sim" else pytest.mark.skipif(False, reason="")


def prepare(kind=KIND, per_host=None, shared=False):
    """For a process of a `Job`. Unless they are `shared`, each has a device to itself.

    On one GPU that is done by telling NCCL that each process is on another host.
    """
    rank = int(os.environ.get("RANK", 0))
    if per_host:
        os.environ["GROUP_RANK"] = str(rank // per_host)
    if kind == "sim":
        import simulation

        os.environ["SIMULATED_HOST"] = "" if shared else str(rank)
        simulation.install()
    elif shared:
        os.environ["CUDA_VISIBLE_DEVICES"] = os.environ.get("CUDA_VISIBLE_DEVICES", "0").split(",")[
            0
        ]
    elif kind == "cuda" and torch.cuda.device_count() < int(os.environ.get("WORLD_SIZE", 1)):
        os.environ.update(NCCL_HOSTID=f"host{rank}", NCCL_SOCKET_IFNAME="lo", NCCL_IB_DISABLE="1")


def queue_transfers():
    """Makes samestep treat the simulated backend as it does NCCL.

    A simulated wait blocks the host, as if a wait for the whole device followed every transfer.
    """
    transfers.STREAM_ORDERED.add("strict")


def variables(devices):
    """Those with which a command sees so many devices, or on a real machine at most so many."""
    if KIND != "sim":
        visible = os.environ.get("CUDA_VISIBLE_DEVICES") or ",".join(map(str, range(devices)))
        # `make gpu` sets the second for the jobs' server. A user's command must fork without it.
        return {
            "CUDA_VISIBLE_DEVICES": ",".join(visible.split(",")[:devices]),
            "PYTORCH_NVML_BASED_CUDA_CHECK": "0",
        }
    support = Path(__file__).parent
    paths = [support / "simulated", support, os.environ.get("PYTHONPATH", "")]
    return {"SIMULATED_DEVICES": str(devices), "PYTHONPATH": os.pathsep.join(map(str, paths))}


def start(folder=None, kind=KIND, per_host=None, shared=False, **options):
    prepare(kind, per_host, shared)
    return samestep.Run(folder, device=kind, threads=1, progress=False, **options)


@contextlib.contextmanager
def reads():
    """Lists the block's waits for a value or a stream. Those for an event aren't among them."""
    found = []
    if KIND == "sim":
        import simulation

        with simulation.counting() as counts:
            yield found
        found += [each for each in counts.waits if each != "Event.synchronize"]
        return
    torch.cuda.set_sync_debug_mode("warn")
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        yield found
    torch.cuda.set_sync_debug_mode("default")
    found += [f"{w.filename}:{w.lineno}" for w in caught if "synchronizing" in str(w.message)]


def stall():
    """Queues a kernel that outlasts any test."""
    if KIND == "sim":
        import simulation

        simulation.stall()
    else:
        torch.cuda._sleep(10**11)
