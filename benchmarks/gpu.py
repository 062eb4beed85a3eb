"""samestep beside DDP on GPT-2 and ResNet-50 in bf16, with one process for each GPU.

The contestants take short turns in a rotating order, on the same batches, and must reach the same
losses. The exit status is 1 if they don't, or if one fails. A missed target is only reported.
"""

import argparse
import contextlib
import itertools
import json
import math
import os
import sys
import time
from datetime import timedelta
from functools import partial
from pathlib import Path
from statistics import fmean, median

import gpu_models
import torch
import torch.distributed as dist
from forks import Team
from rounds import describe, interleave, ratio
from torch.nn.parallel import DistributedDataParallel

import samestep

sys.path.append(str(Path(__file__).parents[1] / "tests/support"))

# samestep's least speed, as a share of deterministic DDP's.
TARGET = 0.97
# After every turn, the contestants' losses must agree to this share of the loss's whole fall.
_TOLERANCE = 0.05
# Before each timed stretch: they refill the allocator's cache and bring the processes into step.
_UNTIMED_STEPS = 2


def device_module(device_type):
    if device_type == "sim":
        import simulation

        simulation.install()
    return torch.get_device_module(device_type)


def call_if_offered(module, name):
    """torch.cpu has no allocator of its own to ask, and no name."""
    return getattr(module, name)() if hasattr(module, name) else None


def with_samestep(workload, device_type, processes):
    run = samestep.Run(lanes=processes, device=device_type, precision="bf16")
    model, batches = workload.build(run.device, processes)
    optimizer = workload.optimizer(model)
    run.track(model=model, optimizer=optimizer)
    loss = partial(gpu_models.loss, model)

    def step(batch):
        return run.step(loss, run.split(batch), optimizer, clip=workload.clip)

    return step, batches


def with_ddp(workload, device_type, processes, deterministic):
    if deterministic:
        # Older releases of torch refuse a deterministic matmul without it.
        os.environ.setdefault("CUBLAS_WORKSPACE_CONFIG", ":4096:8")
        torch.use_deterministic_algorithms(True)
        torch.utils.deterministic.fill_uninitialized_memory = False
    torch.backends.cudnn.benchmark = not deterministic
    rank = int(os.environ["LOCAL_RANK"])
    torch.get_device_module(device_type).set_device(rank)
    backend = dist.Backend.default_device_backend_map[device_type]
    dist.init_process_group(backend, timeout=timedelta(seconds=60))
    model, batches = workload.build(torch.device(device_type, rank), processes)
    wrapped = DistributedDataParallel(model, gradient_as_bucket_view=True)
    optimizer = workload.optimizer(model, fused=True)

    def step(share):
        optimizer.zero_grad()
        with torch.autocast(device_type, torch.bfloat16):
            loss = gpu_models.loss(wrapped, share)
        loss.backward()
        if workload.clip:
            torch.nn.utils.clip_grad_norm_(model.parameters(), workload.clip)
        optimizer.step()
        return loss.detach()

    return step, [[each.chunk(processes)[rank] for each in batch] for batch in batches]


CONTESTANTS = {
    "samestep": with_samestep,
    "ddp": partial(with_ddp, deterministic=False),
    "deterministic_ddp": partial(with_ddp, deterministic=True),
}


def train(pause, prepare, workload, options):
    """One process of a contestant. It pauses after the first step, and then after each turn."""
    module = device_module(options.device)
    torch.set_num_threads(1)
    # This also makes the contestant's device the current one.
    step, batches = prepare(workload, options.device, options.processes)
    batches = itertools.cycle(batches)

    def take(steps):
        for _ in range(steps):
            outcome = step(next(batches))
        module.synchronize()
        return outcome

    found = {"loss": float(take(1)), "hardware": call_if_offered(module, "get_device_name")}
    while True:
        # Three contestants' cached activations wouldn't fit on a 24 GB card.
        call_if_offered(module, "empty_cache")
        pause(found)
        take(_UNTIMED_STEPS)
        # Or the peak would be that of cuDNN's search for the fastest kernels.
        call_if_offered(module, "reset_peak_memory_stats")
        began = time.perf_counter()
        outcome = take(options.steps)
        found = {
            "seconds": time.perf_counter() - began,
            "loss": float(outcome),
            "peak_bytes": call_if_offered(module, "max_memory_allocated"),
        }


def summarise(start, turns, samples):
    """`start`, and each of `turns`, holds what every process found."""
    rates = [samples / max(each["seconds"] for each in turn) for turn in turns]
    peak_bytes = max(each["peak_bytes"] or 0 for turn in turns for each in turn)
    return {
        "samples_per_s": median(rates),
        "turns": rates,
        "peak_mb": peak_bytes / 1e6 or None,
        # A process of DDP knows only its own share's loss, and the shares are equal in size.
        "losses": [fmean(each["loss"] for each in found) for found in (start, *turns)],
    }


def race(workload, options):
    """The device's name, the figures of the contestants that finished, and the others' errors."""
    teams, errors = {}, {}

    @contextlib.contextmanager
    def noting_failure(name):
        try:
            yield
        # A Team raises SystemExit with its process's traceback.
        except (SystemExit, Exception) as error:
            errors[name] = f"{type(error).__name__}: {error}"

    def turn(name):
        if name not in errors:
            with noting_failure(name):
                return teams[name].turn()
        return None

    with contextlib.ExitStack() as stack:
        for name, prepare in CONTESTANTS.items():
            with noting_failure(name):
                team = Team(options.processes, (), train, prepare, workload, options)
                teams[name] = stack.enter_context(team)
        starts = {name: team.values for name, team in teams.items()}
        turns = interleave(CONTESTANTS, options.turns, turn)
    samples = options.steps * options.processes * workload.samples_per_process
    rows = {n: summarise(starts[n], turns[n], samples) for n in CONTESTANTS if n not in errors}
    return next((start[0]["hardware"] for start in starts.values()), None), rows, errors


def loss_error(rows):
    """What is wrong with the contestants' losses, or None."""
    losses = {name: row["losses"] for name, row in rows.items()}
    if not all(map(math.isfinite, itertools.chain(*losses.values()))):
        return f"A loss isn't finite: {losses}"
    fall = min((each[0] - each[-1] for each in losses.values()), default=math.inf)
    if fall <= 0:
        return f"Training didn't lower the loss: {losses}"
    if any(max(at) - min(at) > _TOLERANCE * fall for at in zip(*losses.values(), strict=True)):
        return f"The losses differ after the same steps: {losses}"
    return None


def compare(workload, options):
    hardware, rows, errors = race(workload, options)
    if error := loss_error(rows):
        errors["losses"] = error
    ratios = {
        name: ratio(rows["samestep"]["turns"], row["turns"])
        for name, row in rows.items()
        if "samestep" in rows and name != "samestep"
    }
    # Speed counts only if the same work was done.
    judged = "deterministic_ddp" in ratios and "losses" not in errors
    return hardware, {
        "title": workload.title,
        "samples_per_process": workload.samples_per_process,
        "contestants": rows,
        "samestep_over": ratios,
        "target_met": ratios["deterministic_ddp"]["by_round"] >= TARGET if judged else None,
        "errors": errors,
    }


def show(found):
    print(f"{found['title']:<20} samples/s  peak MB     loss  samestep over it")
    for name, row in found["contestants"].items():
        peak = f"{row['peak_mb']:,.0f}" if row["peak_mb"] else "-"
        over = describe(found["samestep_over"][name]) if name in found["samestep_over"] else ""
        print(f"  {name:<18}{row['samples_per_s']:10,.1f}{peak:>9}{row['losses'][-1]:9.4f}  {over}")
    for name, error in found["errors"].items():
        print(f"  FAILED, {name}: {error}")
    verdict = {True: "met", False: "missed", None: "not judged"}[found["target_met"]]
    print(f"  Target, {TARGET}× deterministic DDP by round: {verdict}\n", flush=True)


def parse():
    parser = argparse.ArgumentParser(description=__doc__)
    add = parser.add_argument
    add(
        "--device",
        choices=["cuda", "cpu", "sim"],
        default="cuda",
        help="sim: tests/support/simulation",
    )
    add("--processes", type=int, metavar="N", help="(default: one for each device)")
    add("--small", action="store_true", help="tiny models and a few steps, to try the script")
    add("--out", type=Path, default=Path("runs/bench/gpu.json"), metavar="FILE")
    options = parser.parse_args()
    # Should this start CUDA, no harm is done: a Team's processes aren't forks of this one.
    devices = device_module(options.device).device_count()
    if not devices:
        parser.error(f"torch sees no {options.device} device. Try --device cpu --small.")
    if options.processes is None:
        options.processes = devices
    if options.processes < 1:
        parser.error(f"--processes must be at least 1, not {options.processes}.")
    if options.device == "cuda" and options.processes > devices:
        parser.error(f"--processes {options.processes} needs a GPU each; torch sees {devices}.")
    # In a multiple of 3 turns, each contestant leads equally often.
    options.turns, options.steps = (3, 2) if options.small else (6, 10)
    return options


def main():
    options = parse()
    report = {
        "hardware": options.device,
        "torch": torch.__version__,
        "processes": options.processes,
        "steps_per_turn": options.steps,
        "target": TARGET,
        "models": {},
    }
    options.out.parent.mkdir(parents=True, exist_ok=True)
    for name, workload in (gpu_models.SMALL if options.small else gpu_models.FULL).items():
        hardware, report["models"][name] = compare(workload, options)
        report["hardware"] = hardware or report["hardware"]
        # After each model, so that a run that is cut short keeps what it has measured.
        options.out.write_text(json.dumps(report, indent=2) + "\n")
        show(report["models"][name])
    print(f"{options.processes} × {report['hardware']}. Written: {options.out}")
    return int(any(found["errors"] for found in report["models"].values()))


if __name__ == "__main__":
    sys.exit(main())
