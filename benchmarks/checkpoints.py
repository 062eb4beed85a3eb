"""What a save and a resume cost. It needs Linux, and 2 GB free in the folder for temporary files.

    python benchmarks/checkpoints.py [stall] [resume] [restart] [scale]

stall: training's pause for a save of 400 MB, and torch.save plus fsync of as much, in turns.
resume: from `Run()` to the end of the first step, at step 100 and at step 100,000.
restart: from a SIGKILL to the end of the next step, and from a cold start to that of the first.
scale: time and peak memory of a save, a resume and an export, at 400 MB and at 4 GB. It needs 12 GB
    of memory and 6 GB of disk.

All but restart fork their processes from a server that has imported torch, as the tests do.
"""

import os
import re
import shutil
import signal
import subprocess
import sys
import tempfile
import time
from contextlib import ExitStack, contextmanager
from pathlib import Path
from statistics import median

import torch
from torch import nn

import samestep
from samestep.cli import main

sys.path.append(str(Path(__file__).parents[1] / "tests/support"))
from processes import results

WIDTH, LAYERS = 2040, 8  # with AdamW's two moments, 400 MB


def memory_mb(field):
    return int(re.search(rf"{field}:\s*(\d+)", Path("/proc/self/status").read_text())[1]) * 1024e-6


def plain_save_s(state, path):
    began = time.perf_counter()
    with path.open("wb") as file:
        torch.save(state, file)
        file.flush()
        os.fsync(file.fileno())
    took = time.perf_counter() - began
    path.unlink()
    return took


def measure_saves(folder):
    with samestep.Run(folder, lanes=2, threads=1, save_every=2, keep=1) as run:
        model = nn.Sequential(*(nn.Linear(WIDTH, WIDTH) for _ in range(LAYERS)))
        optimizer = torch.optim.AdamW(model.parameters())
        run.track(model=model, optimizer=optimizer)
        copies = [p.detach().clone() for p in model.parameters() for _ in range(3 * run.is_main)]
        stalls, plain, growth, before_mb, ended = [], [], [], 0.0, 0.0
        for step in run.range(7):
            if step and step % 2 == 0:
                stalls.append(time.perf_counter() - ended)
                # The write is over before the other contender starts.
                while [p.name for p in folder.glob("checkpoints/*")] != [f"step-{step:09d}"]:
                    time.sleep(0.01)
                growth.append(memory_mb("VmHWM") - before_mb)
                if run.is_main:
                    plain.append(plain_save_s(copies, folder / "plain.pth"))
            run.step(
                lambda x: model(x).square().mean(), run.split(torch.randn(2, WIDTH)), optimizer
            )
            Path("/proc/self/clear_refs").write_text("5")  # the peak starts anew
            before_mb = memory_mb("VmRSS")
            run.gather(None)  # so that the stall holds no wait for a slower process
            ended = time.perf_counter()
    # The first save's buffer stays, so what a later save needs comes on top of it.
    return stalls, plain, growth[0] + max(growth[1:])


def stall(root):
    for count in (1, 2):
        first, later, plain, growth = [], [], [], []
        for _ in range(3):
            found = results(count, measure_saves, root / "stall")
            shutil.rmtree(root / "stall")
            slowest = [max(each) for each in zip(*(process[0] for process in found), strict=True)]
            first, later, plain = [*first, slowest[0]], later + slowest[1:], plain + found[0][1]
            growth.append(sum(process[2] for process in found))
        print(f"{count} process(es): torch.save and fsync {median(plain) * 1e3:.0f} ms")
        for name, times in [("first save", first), ("later saves", later)]:
            share = median(times) / median(plain)
            print(f"  stall, {name}: {median(times) * 1e3:.0f} ms, {share:.2f} of that (aim: 0.25)")
        print(f"  peak memory, all processes: +{max(growth):.0f} MB (aim: 400)")


@contextmanager
def measured(found, name):
    """The seconds, and the peak of memory in MB."""
    Path("/proc/self/clear_refs").write_text("5")
    began = time.perf_counter()
    yield
    found[name] = time.perf_counter() - began, memory_mb("VmHWM")


def step_twice(folder, layers, is_resumed):
    found = {}
    with ExitStack() as stack:
        with measured(
            found, "resume to the first step" if is_resumed else "start to the first step"
        ):
            run = stack.enter_context(samestep.Run(folder, lanes=2, threads=1, keep=1))
            model = nn.Sequential(*(nn.Linear(WIDTH, WIDTH) for _ in range(layers)))
            optimizer = torch.optim.AdamW(model.parameters())
            run.track(model=model, optimizer=optimizer)
            steps, batch = iter(run.range(2)), run.split(torch.randn(2, WIDTH))
            next(steps)
            run.step(lambda x: model(x).square().mean(), batch, optimizer)
        if not is_resumed:
            with measured(found, "run.save()"):
                run.save()
    return found


def export(folder):
    found, before_mb = {}, memory_mb("VmRSS")
    with measured(found, "export"):
        main(["export", str(folder)])
    return found["export"][0], found["export"][1] - before_mb


def scale(root):
    for layers in (LAYERS, 10 * LAYERS):
        print(f"{layers * WIDTH**2 * 12e-6:.0f} MB of state, on 2 processes")
        for is_resumed in (False, True):
            found = results(2, step_twice, root / "scale", layers, is_resumed)
            for name in found[0]:
                took_s, peak_mb = map(max, zip(*(each[name] for each in found), strict=True))
                print(f"  {name}: {took_s:.2f} s, {peak_mb:.0f} MB a process")
        print("  export: {:.2f} s, +{:.0f} MB".format(*results(1, export, root / "scale")[0]))
        shutil.rmtree(root / "scale")


def train_to(folder, steps, on_step=None):
    """Returns the seconds from `Run()` to the end of this process's first step."""
    data = torch.utils.data.TensorDataset(torch.ones(1_000_000, 1))
    began, first_s = time.perf_counter(), None
    with samestep.Run(folder, default_lanes=1, threads=1, save_every=on_step and 10) as run:
        model = nn.Linear(1, 1)
        optimizer = torch.optim.SGD(model.parameters(), lr=0.01, momentum=0.9)
        loader = run.loader(data, 8, shuffle=True)
        run.track(model=model, optimizer=optimizer, loader=loader)
        batches = loader.forever()
        for _ in run.range(steps):
            run.step(lambda part: model(part[0]).square().mean(), next(batches), optimizer)
            first_s = first_s or time.perf_counter() - began
            if on_step:
                on_step(run)
    return first_s


def resume(root):
    times = {100: [], 100_000: []}
    for step in times:
        results(1, train_to, root / f"at {step}", step)
    for _ in range(15):
        for step, found in times.items():
            copy = shutil.copytree(root / f"at {step}", root / "copy")
            found += results(1, train_to, copy, step + 1)
            shutil.rmtree(copy)
    for step, found in times.items():
        spread = f"{min(found) * 1e3:.0f} to {max(found) * 1e3:.0f}"
        print(f"resume at step {step:,}: {median(found) * 1e3:.0f} ms ({spread})")


def crash_once(run):
    """Prints the time of each step, and kills process 1 after the first attempt's step 25."""
    attempt = os.environ["TORCHELASTIC_RESTART_COUNT"]
    run.print(f"attempt {attempt}: {time.time():.3f}")
    if run.steps == 25 and run.rank == 1 and attempt == "0":
        print(f"killed: {time.time():.3f}", flush=True)
        os.kill(os.getpid(), signal.SIGKILL)


def restart(root):
    cold, again = [], []
    for turn in range(3):
        command = [sys.executable, "-m", "samestep", "run", "-n", "2", "--lanes", "2"]
        command += ["--max-restarts", "1", __file__, "--crash-once", root / f"restart {turn}"]
        began = time.time()
        output = subprocess.run(command, capture_output=True, text=True, check=True).stdout
        first, killed, second = (
            float(re.search(rf"{event}: (\d+\.\d{{3}})", output)[1])
            for event in ("attempt 0", "killed", "attempt 1")
        )
        cold.append(first - began)
        again.append(second - killed)
    ratio = median(again) / median(cold)
    print(f"cold start to the first step: {median(cold):.2f} s")
    print(f"kill to the next step: {median(again):.2f} s, {ratio:.2f} of that (aim: 1.5)")


if __name__ == "__main__":
    if sys.argv[1:2] == ["--crash-once"]:
        train_to(sys.argv[2], 30, crash_once)
    else:
        parts = {each.__name__: each for each in (stall, resume, restart, scale)}
        if unknown := set(sys.argv[1:]) - parts.keys():
            sys.exit(f"There is no part {unknown.pop()!r}.\n\n{__doc__}")
        with tempfile.TemporaryDirectory() as folder:
            for name in sys.argv[1:] or ("stall", "resume", "restart"):
                parts[name](Path(folder))
