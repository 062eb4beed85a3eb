"""Times a contestant in its processes, and checks that the contestants did the same work."""

import atexit
import os
import sys
import time
from pathlib import Path

import torch
import torch.distributed as dist
from forks import Team
from memory import Peak
from workloads import loss

sys.path.append(str(Path(__file__).parents[1] / "tests/support"))
import namespaces

# Training must lower the loss by this share of it, and all must agree to this share of the fall.
_LEAST_FALL = 0.01
_TOLERANCE = 0.02


def barrier():
    """Waits until every process has finished its work so far."""
    if dist.is_initialized() and dist.get_world_size() > 1:
        dist.barrier()


def leave_group_at_exit():
    """A process that exits with a live gloo group may abort. Call it before making a `Run`."""
    atexit.register(lambda: dist.is_initialized() and dist.destroy_process_group())


def _forever(one_pass):
    while True:
        yield from one_pass()


def loss_of(training, workload):
    # In small pieces, so that this doesn't set the memory's peak.
    pieces = torch.arange(max(16, workload.batch_size)).split(workload.batch_size // 8)
    with torch.no_grad():
        losses = [float(loss(training.model, training.data[rows])) for rows in pieces]
    return sum(losses) / len(losses)


def _train(pause, prepare, workload, steps, hosts):
    if hosts:
        namespaces.enter(hosts, (1, 1))
        os.environ.update(GLOO_SOCKET_IFNAME="wire", GROUP_RANK=os.environ["RANK"])
    torch.set_num_threads(1)
    leave_group_at_exit()
    peak, training = Peak(), prepare(workload)
    first_loss, batches = loss_of(training, workload), _forever(training.one_pass)
    peak.note()

    def seconds_for(count):
        barrier()
        began = time.perf_counter()
        for _ in range(count):
            training.step(next(batches))
        barrier()
        seconds = time.perf_counter() - began
        peak.note()
        return seconds

    seconds_for(workload.warm_steps)
    pause()
    while True:
        rate = steps * workload.batch_size / seconds_for(steps)
        pause(
            {
                "samples_per_s": rate,
                **vars(peak),
                "first_loss": first_loss,
                "loss": loss_of(training, workload),
            }
        )


def start(contestant, workload, steps, hosts=None):
    """The contestant's processes, warmed up. Each `stretch` of theirs trains `steps` steps."""
    processes, hosts = (1, None) if contestant.kind == "alone" else (2, hosts)
    arguments = contestant.prepare, workload, steps, hosts
    return Team(processes, contestant.imports, _train, *arguments)


def stretch(team):
    """The slowest process's rate, the largest one's memory, and every process's loss."""
    found = team.turn()
    return {
        "samples_per_s": min(each["samples_per_s"] for each in found),
        "resident_mb": max(each["resident_mb"] for each in found),
        "counted_once_mb": max(each["counted_once_mb"] for each in found),
        "first_loss": found[0]["first_loss"],
        "losses": [each["loss"] for each in found],
    }


def check_losses(stretches):
    """Takes, by name, stretches that ended at the same step."""
    reference = next(iter(stretches.values()))
    first, last = reference["first_loss"], reference["losses"][0]
    if not first - last > _LEAST_FALL * first:
        raise SystemExit(f"Training hardly moved the loss: from {first} to {last}.")
    losses = {name: each["losses"] for name, each in stretches.items()}
    for each in losses.values():
        agrees = abs(each[0] - last) <= _TOLERANCE * (first - last)
        # Processes that exchange gradients hold the very same weights.
        if not agrees or len(set(each)) > 1:
            raise SystemExit(f"From a loss of {first}, the processes reached {losses}.")
