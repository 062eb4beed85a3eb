"""Open MPI's mpirun, and the variables of MPICH's mpiexec."""

import os
import sys

import launched_script
import pytest
from launcher_checks import (
    DOCTOR,
    SCRIPT,
    last_line,
    output_of,
    plain_digest,
    private_loopback,
    require,
)
from processes import results

from samestep.comm.placement import detect


@pytest.fixture
def mpirun():
    require("mpirun", "ompi_info")
    flags = ["--allow-run-as-root", "--oversubscribe", "--mca", "oob_tcp_if_include", "lo"]
    with private_loopback() as enter:
        yield [*enter, "mpirun", *flags, "-n", 2]


def test_mpirun_gives_the_same_digest(mpirun):
    assert last_line(2) in output_of(*mpirun, sys.executable, SCRIPT)


def test_doctor_names_open_mpi(mpirun):
    assert "launcher: Open MPI\nprocesses: 2\n" in output_of(*mpirun, *DOCTOR)


def test_the_variables_of_mpich_give_the_same_digest():
    def train():
        rank = os.environ["RANK"]
        for name in ("RANK", "WORLD_SIZE", "LOCAL_RANK", "LOCAL_WORLD_SIZE"):
            del os.environ[name]
        for name in ("MASTER_ADDR", "MASTER_PORT", "TORCHELASTIC_USE_AGENT_STORE"):
            del os.environ[name]
        os.environ.update(PMI_RANK=rank, PMI_SIZE="2", MPI_LOCALRANKID=rank, MPI_LOCALNRANKS="2")
        return detect().launcher, detect().size, launched_script.train()

    assert results(2, train) == [("MPICH", 2, plain_digest())] * 2
