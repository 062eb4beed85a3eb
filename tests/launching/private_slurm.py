"""A one-node Slurm cluster with its own key, settings and network, all in one folder."""

import contextlib
import os
import secrets
import socket
import subprocess

import pytest
from launcher_checks import PATH, output_of, private_loopback, require, wait_until

# A requeued job waits until its old credential has expired, hence the short cred_expire.
SETTINGS = """
ClusterName=samestep
SlurmctldHost={host}(127.0.0.1)
SlurmUser=root
AuthType=auth/munge
AuthInfo=socket={folder}/munge.socket,cred_expire=5
StateSaveLocation={folder}/state
SlurmdSpoolDir={folder}/spool
SlurmctldPidFile={folder}/slurmctld.pid
SlurmdPidFile={folder}/slurmd.pid
MailProg=/bin/true
MpiDefault=none
ProctrackType=proctrack/linuxproc
TaskPlugin=task/none
SelectType=select/cons_tres
SelectTypeParameters=CR_CPU
SchedulerParameters=sched_interval=1,batch_sched_delay=0,sched_min_interval=0
SlurmdParameters=config_overrides
ReturnToService=2
NodeName={host} NodeAddr=127.0.0.1 CPUs=4
PartitionName=all Nodes=ALL Default=YES State=UP
"""


class Slurm:
    def __init__(self, folder, enter):
        self._folder, self._enter = folder, enter
        self._variables = {"SLURM_CONF": str(folder / "slurm.conf")}

    def __call__(self, *command, cwd=None):
        return output_of(*self._enter, *command, cwd=cwd or self._folder, **self._variables)

    def state(self, job):
        return self("squeue", "--noheader", "--states=all", "--format=%T", "--job", job).strip()

    def logs(self):
        return "\n".join(path.read_text() for path in self._folder.glob("*.log"))

    @contextlib.contextmanager
    def daemon(self, *command):
        with (self._folder / f"{command[0]}.log").open("w") as log:
            process = subprocess.Popen(
                [*self._enter, *command],
                env={"PATH": PATH, **self._variables},
                stdin=subprocess.DEVNULL,
                stdout=log,
                stderr=log,
            )
        try:
            yield
        finally:
            process.kill()
            process.wait()


@contextlib.contextmanager
def cluster(folder):
    require("munged", "slurmctld", "slurmd", "srun", "sbatch")
    if os.geteuid() != 0:
        pytest.skip("slurmd needs root to start tasks")
    host = socket.gethostname().partition(".")[0]
    (folder / "slurm.conf").write_text(SETTINGS.format(host=host, folder=folder))
    for name in ("state", "spool"):
        (folder / name).mkdir()
    (folder / "munge.key").touch(0o600)
    (folder / "munge.key").write_bytes(secrets.token_bytes(128))
    files = [f"--{kind}-file={folder}/munge.{kind}" for kind in ("key", "pid", "seed")]

    with contextlib.ExitStack() as stack:
        slurm = Slurm(folder, stack.enter_context(private_loopback()))
        # Without --force, munged insists on a socket that every user can reach.
        munged = ["munged", "--foreground", "--force", f"--socket={folder}/munge.socket", *files]
        stack.enter_context(slurm.daemon(*munged))
        wait_until((folder / "munge.socket").exists, slurm.logs)
        stack.enter_context(slurm.daemon("slurmctld", "-D"))
        stack.enter_context(slurm.daemon("slurmd", "-D"))
        wait_until(lambda: slurm("sinfo", "--noheader", "--format=%t") == "idle\n", slurm.logs)
        try:
            yield slurm
        finally:
            slurm("scancel", "--partition=all")
            wait_until(lambda: not slurm("squeue", "--noheader"), slurm.logs)
