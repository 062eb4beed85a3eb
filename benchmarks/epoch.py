"""One epoch of the LeNet recipe against the usual hand-written DDP script, on 2 processes.

The recipe runs from its command line, with 2 lanes and with its default. The script runs with
per-image transforms, and with whole-batch data, which shows the data path's part in the difference.
Each epoch is cut into slices, and the four take turns slice by slice. Only the training loop is
timed: not start-up, reading the files, evaluation or saving.
"""

import argparse
import contextlib
import io
import math
import tempfile
import time
from statistics import fmean

import torch
import torch.distributed as dist
import torch.nn.functional as F
from forks import Team
from measuring import barrier, leave_group_at_exit
from PIL import Image
from rounds import describe, interleave, ratio
from torch.nn.parallel import DistributedDataParallel
from torch.utils.data import DataLoader, DistributedSampler
from transforms import Pictures, normalise, to_tensor

import samestep
from samestep.recipes.images import data
from samestep.recipes.images.models import LeNet

PROCESSES = 2
LR = 0.002
_RECIPE = ("samestep.run", "samestep.cli", "samestep.recipes.images.train")


class Slices:
    """Pauses a training loop at the end of each slice, with its seconds and its mean loss."""

    def __init__(self, pause, ends):
        self._pause, self._ends = pause, ends
        self._steps, self._losses, self._began = 0, [], None

    def begin(self):
        if self._began is None:
            self._wait(None)

    def stepped(self, loss):
        self._steps += 1
        self._losses.append(loss)
        if self._steps in self._ends:
            self._wait((time.perf_counter() - self._began, fmean(self._losses)))

    def _wait(self, value):
        self._pause(value)
        barrier()
        self._losses, self._began = [], time.perf_counter()


def recipe(pause, ends, source, batch_size, *flags):
    from samestep.cli import main

    slices, step = Slices(pause, ends), samestep.Run.step

    def sliced_step(*arguments, **options):
        slices.begin()
        result = step(*arguments, **options)
        slices.stepped(result.loss)
        return result

    samestep.Run.step = sliced_step
    command = ["train", "images", "--model", "lenet", "--epochs", "1", "--device", "cpu"]
    command += ["--data", source, "--batch-size", str(batch_size), "--lr", str(LR), *flags]
    output = io.StringIO()
    with contextlib.redirect_stdout(output), contextlib.redirect_stderr(output):
        main(command)
    # The last slice's pause ends the process, before the recipe evaluates.
    raise RuntimeError(f"The recipe ended early:\n{output.getvalue()}")


def per_image(train, share, workers):
    pixels = train.images.permute(0, 2, 3, 1).contiguous().numpy()
    pictures = Pictures(pixels, train.labels.tolist(), Image.fromarray, to_tensor, normalise)
    return DataLoader(pictures, share, sampler=DistributedSampler(pictures), num_workers=workers)


def whole_batch(train, share, _workers):
    for rows in torch.tensor(list(DistributedSampler(train.labels))).split(share):
        yield train.images[rows].float().div_(127.5).sub_(1), train.labels[rows]


def script(pause, ends, source, batch_size, make_batches, workers):
    torch.set_num_threads(1)
    torch.manual_seed(0)
    dist.init_process_group("gloo")
    leave_group_at_exit()
    found = data.load(source)
    model = DistributedDataParallel(LeNet(*found.train.images.shape[1:], len(found.classes)))
    optimizer = torch.optim.SGD(model.parameters(), lr=LR, momentum=0.9)
    slices = Slices(pause, ends)
    for images, labels in make_batches(found.train, batch_size // PROCESSES, workers):
        slices.begin()
        optimizer.zero_grad()
        loss = F.cross_entropy(model(images), labels)
        loss.backward()
        optimizer.step()
        slices.stepped(loss.item())


def compare(batch_size, samples, options):
    steps = math.ceil(options.part * samples / batch_size)
    ends = {math.ceil(steps * (index + 1) / options.slices) for index in range(options.slices)}
    with contextlib.ExitStack() as stack:
        out = stack.enter_context(tempfile.TemporaryDirectory())

        def start(function, *arguments):
            imports = _RECIPE if function is recipe else ()
            common = ends, options.data, batch_size
            return stack.enter_context(Team(PROCESSES, imports, function, *common, *arguments))

        teams = {
            "usual script": start(script, per_image, options.workers),
            "script with whole batches": start(script, whole_batch, 0),
            "recipe, --lanes 2": start(recipe, "--out", f"{out}/two", "--lanes", "2"),
            "recipe, default lanes": start(recipe, "--out", f"{out}/default"),
        }
        found = interleave(teams, len(ends), lambda name: teams[name].turn())
    seconds = {name: [max(s for s, _ in each) for each in turns] for name, turns in found.items()}
    usual, batched, *_ = seconds.values()
    print(f"batch {batch_size}, {steps:,} steps")
    for name, ours in seconds.items():
        last_loss = fmean(loss for _, loss in found[name][-1])
        print(f"  {name:<26} {sum(ours):6.2f} s, loss {last_loss:.3f} in the last slice")
        if ours is not usual:
            speed, slices = sum(usual) / sum(ours), describe(ratio(usual, ours))
            print(f"    {speed:.2f}× the usual script's speed; median slice {slices}")
        if name.startswith("recipe"):
            path, rest = sum(usual) / sum(batched), sum(batched) / sum(ours)
            print(f"    {path:.2f}× from the data path, and {rest:.2f}× from the rest", flush=True)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    add = parser.add_argument
    add("--data", default="cifar10", help="as for `samestep train images` (default: %(default)s)")
    add("--batch-sizes", type=int, nargs="+", default=[8, 128])
    add("--part", type=float, default=1.0, help="of the epoch, such as 0.2 (default: all)")
    add("--slices", type=int, default=12)
    add("--workers", type=int, default=0, help="of each process in the usual script (default: 0)")
    options = parser.parse_args()
    if not 0 < options.part <= 1:
        parser.error(f"--part needs a number above 0 and up to 1, not {options.part}")
    try:
        samples = len(data.load(options.data).train.labels)
    except data.DataError as error:
        parser.error(str(error))
    for batch_size in options.batch_sizes:
        compare(batch_size, samples, options)


if __name__ == "__main__":
    main()
