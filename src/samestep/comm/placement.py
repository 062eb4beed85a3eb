"""This process and its launcher: the place that it was given, and their ties."""

import contextlib
import ctypes
import functools
import json
import os
import re
import signal
import sys
import threading
import time
import zlib
from collections.abc import Mapping
from dataclasses import dataclass, replace
from pathlib import Path

import torch.distributed as dist

from samestep.base.errors import SamestepError

Environment = Mapping[str, str]

# Each launcher's variables for the rank, the size, the local rank and the local size. The order
# matters: torchrun and mpirun may run inside a Slurm job, whose variables they inherit. Plain
# sbatch sets SLURM_NTASKS for a single process, so only a step's task count means srun.
_LAUNCHERS = {
    "torchrun": ("RANK", "WORLD_SIZE", "LOCAL_RANK", "LOCAL_WORLD_SIZE"),
    "Open MPI": (
        "OMPI_COMM_WORLD_RANK",
        "OMPI_COMM_WORLD_SIZE",
        "OMPI_COMM_WORLD_LOCAL_RANK",
        "OMPI_COMM_WORLD_LOCAL_SIZE",
    ),
    "MPICH": ("PMI_RANK", "PMI_SIZE", "MPI_LOCALRANKID", "MPI_LOCALNRANKS"),
    "srun": ("SLURM_PROCID", "SLURM_STEP_NUM_TASKS", "SLURM_LOCALID", "SLURM_STEP_TASKS_PER_NODE"),
}
# Variables that all processes of one job share, and two jobs don't.
_JOB_NAMES = ("SLURM_JOB_ID", "SLURM_STEP_ID", "PMIX_NAMESPACE", "OMPI_MCA_ess_base_jobid")
_STORE_NAMES = ("MASTER_ADDR", "MASTER_PORT", "TORCHELASTIC_RUN_ID")
# Which processes have taken which places, as "FINGERPRINT:PID ...". Children inherit it together
# with the launcher's variables, and so know that those aren't meant for them.
TAKEN = "SAMESTEP_TAKEN"
# What `samestep run` gives its own processes alone.
LEAST = "SAMESTEP_MIN_PROCESSES"
_LAUNCHERS_OWN = "SAMESTEP_LAUNCHER", "SAMESTEP_ENDED", "SAMESTEP_REPORTED", "SAMESTEP_AUTO", LEAST
_PR_SET_PDEATHSIG = 1
_LOOK_EVERY_S = 0.2


@dataclass(frozen=True)
class Placement:
    launcher: str = "none"
    rank: int = 0
    size: int = 1
    local_rank: int = 0
    local_size: int = 1
    # Where process 0, or the launcher's agent, serves the store.
    address: str = ""
    port: int = 0

    @property
    def one_host(self) -> bool:
        return self.local_size == self.size


def detect(environ: Environment = os.environ) -> Placement:
    found = _from_variables(environ)
    if dist.is_initialized() and dist.group.WORLD not in _forked_with:
        rank, size = dist.get_rank(), dist.get_world_size()
        return replace(found, launcher="an existing process group", rank=rank, size=size)
    return found


def _offered(environ: Environment) -> dict[str, str]:
    """By launcher, a fingerprint of the place that it gives. A nested launch changes that."""
    places = {}
    for launcher, names in _LAUNCHERS.items():
        # srun's own PMI plugin sets PMI_RANK too, without MPICH's local variables.
        if all(name in environ for name in names[: 3 if launcher == "MPICH" else 2]):
            job = _STORE_NAMES if launcher == "torchrun" else _JOB_NAMES
            values = [launcher, *(environ.get(name) for name in (*names[:2], *job))]
            places[launcher] = f"{zlib.crc32(ascii(values).encode()):08x}"
    return places


def _owners(environ: Environment) -> dict[str, str]:
    return dict(entry.partition(":")[::2] for entry in environ.get(TAKEN, "").split())


def _own_launchers(environ: Environment) -> list[str]:
    """Those whose place no ancestor has taken."""
    owners, pid = _owners(environ), str(os.getpid())
    return [name for name, place in _offered(environ).items() if owners.get(place, pid) == pid]


def take_place() -> None:
    """From now on, a `Run` in a child of this process runs alone, unless it is launched anew.

    This outlasts the run, as the launcher's variables do: scripts start children after training.
    """
    _note_forks()
    owners, pid = _owners(os.environ), str(os.getpid())
    if set(owners.values()) - {pid}:
        for name in _LAUNCHERS_OWN:
            os.environ.pop(name, None)
    if "torchrun" in _own_launchers(os.environ):
        die_with_launcher()
    if owners := dict.fromkeys(_offered(os.environ).values(), pid) | owners:
        os.environ[TAKEN] = " ".join(map(":".join, owners.items()))


# The process's id, if `samestep run --ranks` has made it a rank.
_as_rank: list[int] = []


def take_place_as_rank() -> None:
    _as_rank.append(os.getpid())
    os.environ["SAMESTEP_LAUNCHER"] = str(os.getppid())
    take_place()


def refuse_in_a_rank(what: str) -> None:
    """For what works between lanes, and would leave a rank's neighbours out."""
    if _as_rank and _as_rank[0] == os.getpid():
        raise SamestepError(
            f"{what} is for lanes, which take the place of --ranks. Start this script with "
            f"`samestep run -n N --lanes {os.environ.get('WORLD_SIZE')}`, and without --ranks."
        )


def refuse_below_a_replay() -> None:
    """A process that a replayed script starts would train in the run's own folder."""
    if os.environ.get("SAMESTEP_REPLAY", str(os.getpid())) != str(os.getpid()):
        raise SamestepError(
            "samestep replay needs one process, and the script has started others. Give it the "
            "flags that make it train in its own."
        )


# The default groups that came with a fork. They are the parent's.
_forked_with: list[object] = []


@functools.cache
def _note_forks() -> None:
    os.register_at_fork(after_in_child=lambda: _forked_with.append(dist.group.WORLD))


def _from_variables(environ: Environment) -> Placement:
    if not (launchers := _own_launchers(environ)):
        return Placement()
    launcher, names = launchers[0], _LAUNCHERS[launchers[0]]
    rank, size, local_rank = (number(environ, name, 0) for name in names[:3])
    if not 0 <= rank < size:
        raise SamestepError(
            f"{names[0]} is {rank} but {names[1]} is {size}. Unset both to run alone, or start the "
            "script with `samestep run -n N`."
        )
    address, port = environ.get("MASTER_ADDR", ""), number(environ, "MASTER_PORT", 0)
    if launcher == "srun":
        local_size = tasks_on_node(environ.get(names[3], "1"), number(environ, "SLURM_NODEID", 0))
    else:
        local_size = number(environ, names[3], 1)
    if launcher == "torchrun":
        launcher = "samestep run" if "SAMESTEP_LAUNCHER" in environ else launcher
    else:
        # These launchers name no address for the store, so every process derives the same one.
        nodes = environ.get("SLURM_STEP_NODELIST") or environ.get("SLURM_JOB_NODELIST", "")
        address = address or ("127.0.0.1" if local_size == size else first_host(nodes))
        job = " ".join(environ.get(name, "") for name in _JOB_NAMES)
        port = port or 20000 + zlib.crc32(job.encode()) % 10000
    return Placement(launcher, rank, size, local_rank, local_size, address, port)


def first_host(nodes: str) -> str:
    """The first of a Slurm node list, such as `rack[0-3]_blade[08-41],login`."""
    return re.sub(r"\[(\d+)[^\]]*\]", r"\1", nodes).partition(",")[0]


def tasks_on_node(counts: str, node: int) -> int:
    """Reads a Slurm list of task counts, such as `2(x3),1`."""
    for count, repeats in re.findall(r"(\d+)(?:\(x(\d+)\))?", counts):
        node -= int(repeats or 1)
        if node < 0:
            return int(count)
    return 1


def number(environ: Environment, name: str, default: int) -> int:
    text = environ.get(name)
    try:
        return int(text) if text else default
    except ValueError:
        raise SamestepError(f"The variable {name} must be a whole number, not {text!r}.") from None


def mark(name: str, data: object = None) -> None:
    """Tells `samestep run` something, through a file that appears whole."""
    if folder := os.environ.get("SAMESTEP_ENDED"):
        with contextlib.suppress(OSError):
            (draft := Path(folder, f".{os.getpid()}")).write_text(json.dumps(data))
            draft.replace(Path(folder, name))


def unmark(name: str) -> None:
    if folder := os.environ.get("SAMESTEP_ENDED"):
        with contextlib.suppress(OSError):
            Path(folder, name).unlink()


def least_processes() -> int:
    """What `--min-processes` has said, or 0."""
    return number(os.environ, LEAST, 0)


def identity() -> tuple[int, int]:
    """This process's id, and its launcher's place among the hosts."""
    return os.getpid(), number(os.environ, "GROUP_RANK", 0)


def die_with_launcher() -> None:
    """Even if that is killed."""
    if "TORCHELASTIC_RUN_ID" not in os.environ:
        return
    if not signal_at_parents_death(signal.SIGKILL):
        _start_following(os.getppid())
    launcher = os.environ.get("SAMESTEP_LAUNCHER")
    # Either a wrapper stands between us, or the launcher died while this process started.
    if launcher and os.getppid() != int(launcher) and not is_alive(int(launcher)):
        os.kill(os.getpid(), signal.SIGKILL)


def signal_at_parents_death(number: int) -> bool:
    """Returns whether this system can send one."""
    return sys.platform == "linux" and not ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, number)


@functools.cache
def _start_following(parent: int) -> None:
    threading.Thread(target=_die_with, args=(parent,), daemon=True).start()


def _die_with(parent: int) -> None:
    while os.getppid() == parent:
        time.sleep(_LOOK_EVERY_S)
    os.kill(os.getpid(), signal.SIGKILL)


def is_alive(pid: int) -> bool:
    # Only /proc tells a process that has ended and isn't yet collected from a live one.
    with contextlib.suppress(OSError), open(f"/proc/{pid}/stat", "rb") as file:
        return file.read().rpartition(b")")[2].split()[0] not in (b"Z", b"X")
    try:
        os.kill(pid, 0)
    except OSError as error:
        return isinstance(error, PermissionError)
    return True
