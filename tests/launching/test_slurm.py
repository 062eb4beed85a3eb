"""srun and sbatch, on a real cluster of one node."""

from pathlib import Path

import pytest
from launcher_checks import DOCTOR, SCRIPT, last_line, wait_until
from private_slurm import cluster

BATCH_FILE = Path(__file__).parents[2] / "examples" / "train.sbatch"
ENDED = ("COMPLETED", "FAILED")


@pytest.fixture(scope="module")
def slurm(tmp_path_factory):
    with cluster(tmp_path_factory.mktemp("slurm")) as started:
        yield started


def submit(slurm, folder, *arguments):
    flags = ["--parsable", "--ntasks=2", "--output=job.txt"]
    return slurm("sbatch", *flags, *arguments, cwd=folder).strip()


def finish(slurm, folder, job):
    wait_until(lambda: slurm.state(job) in ENDED, slurm.logs)
    output = (folder / "job.txt").read_text()
    assert slurm.state(job) == "COMPLETED", output
    return output


def test_srun_gives_the_same_digest(slurm):
    assert last_line(2) in slurm("srun", "-n", 2, "python", SCRIPT)


def test_doctor_names_srun(slurm):
    assert "launcher: srun\nprocesses: 2\n" in slurm("srun", "-n", 2, *DOCTOR)


def test_sbatch_without_srun_is_one_process_with_the_same_digest(slurm, tmp_path):
    job = submit(slurm, tmp_path, "--wrap", f"python '{SCRIPT}'")
    assert last_line(1) in finish(slurm, tmp_path, job)


def test_the_batch_file_saves_on_a_warning_and_is_requeued_to_the_same_digest(slurm, tmp_path):
    job = submit(slurm, tmp_path, BATCH_FILE, SCRIPT, "run")
    log = tmp_path / "job.txt"
    wait_until(lambda: (log.exists() and "waiting" in log.read_text()) or slurm.state(job) in ENDED)
    # This signals the job's steps as --signal does, whose timer Slurm reads only every 30 s.
    slurm("scancel", "--signal=USR1", job)
    output = finish(slurm, tmp_path, job)
    assert "Restarts=1" in slurm("scontrol", "show", "job", job)
    assert last_line(2, first_step=4) in output
