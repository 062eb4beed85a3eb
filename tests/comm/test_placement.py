"""Finding this process's place under each launcher."""

import atexit
import os
from pathlib import Path

import pytest
import test_same_bits
import torch.distributed as dist
from processes import results

from samestep.comm import devices
from samestep.comm.placement import detect, first_host, tasks_on_node

SRUN = {
    "SLURM_JOB_ID": "41",
    "SLURM_STEP_ID": "0",
    "SLURM_PROCID": "6",
    "SLURM_LOCALID": "0",
    "SLURM_NODEID": "3",
    "SLURM_STEP_NUM_TASKS": "7",
    "SLURM_STEP_TASKS_PER_NODE": "2(x3),1",
    "SLURM_STEP_NODELIST": "lx[08,18,32-33]",
}


def test_srun():
    place = detect(SRUN)
    assert (place.rank, place.size, place.local_rank, place.local_size) == (6, 7, 0, 1)
    assert place.address == "lx08"
    assert place.port == detect({**SRUN, "SLURM_PROCID": "0"}).port
    assert place.port != detect({**SRUN, "SLURM_STEP_ID": "1"}).port


def test_sbatch_without_srun_is_one_process():
    assert detect({"SLURM_JOB_ID": "41", "SLURM_NTASKS": "4", "SLURM_PROCID": "0"}).size == 1


def test_torchrun_inside_srun_wins():
    place = detect({**SRUN, "RANK": "9", "WORLD_SIZE": "28", "LOCAL_RANK": "1"})
    assert (place.launcher, place.rank, place.size, place.local_rank) == ("torchrun", 9, 28, 1)


def test_mpich():
    variables = {"PMI_RANK": "1", "PMI_SIZE": "2", "MPI_LOCALRANKID": "1", "MPI_LOCALNRANKS": "2"}
    place = detect(variables)
    assert (place.launcher, place.rank, place.size, place.address) == ("MPICH", 1, 2, "127.0.0.1")


def test_slurm_lists():
    assert first_host("rack[0-63]_blade[07-41],login") == "rack0_blade07"
    assert first_host("a,b[1-2]") == "a"
    assert [tasks_on_node("2(x3),1,4", node) for node in range(5)] == [2, 2, 2, 1, 4]


def test_an_existing_group_is_used_and_left_alive():
    def train():
        os.environ["GLOO_SOCKET_IFNAME"] = "lo"
        dist.init_process_group("gloo")
        digest, _ = test_same_bits.train()
        atexit._run_exitfuncs()
        dist.barrier()
        return digest

    assert results(2, train) == [results(1, test_same_bits.train)[0][0]] * 2


@pytest.mark.parametrize(
    ("line", "files", "expected"),
    [
        ("0::/a/b", {"a/b/cpu.max": "max 100000\n", "a/cpu.max": "150000 100000\n"}, [1.5]),
        ("0::/the/host's/name", {"cpu.max": "400000 100000\n"}, [4]),
        ("3:cpu,cpuacct:/", {"cpu,cpuacct/cpu.cfs_quota_us": "-1\n"}, []),
        (
            "4:cpuset:/\n3:cpu:/job",
            {"cpu/job/cpu.cfs_quota_us": "50000\n", "cpu/job/cpu.cfs_period_us": "100000\n"},
            [0.5],
        ),
    ],
)
def test_a_cgroup_s_cpu_quota_limits_the_cores(line, files, expected, tmp_path, monkeypatch):
    for name, text in {"../../../proc/self/cgroup": line, **files}.items():
        path = Path(os.path.normpath(tmp_path / "sys/fs/cgroup" / name))
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(text)
    assert list(devices.cpu_quotas(tmp_path)) == expected
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: range(64))
    monkeypatch.setattr(devices, "cpu_quotas", lambda: expected)
    assert devices.usable_cores() == (max(1, int(expected[0])) if expected else 64)
