"""run.loader against DataLoader, on a `__getitem__` dataset with the usual image transforms.

One process reads whole shuffled passes and trains nothing. Workers persist for both loaders. A turn
is a whole pass, so that no worker reads ahead while the other loader is being timed.
"""

import argparse
import contextlib
import io
import time
from statistics import median

import numpy as np
import torch
from contestants import SAMESTEP
from forks import Team
from PIL import Image
from rounds import describe, interleave, ratio
from torch.utils.data import DataLoader, IterableDataset
from transforms import Pictures, decode, flip, normalise, padded_crop, resized_crop, to_tensor

import samestep
from samestep.data.batch import parts_of


def small_images(count=5120):
    pixels = np.random.default_rng(0).integers(256, size=(count, 32, 32, 3), dtype=np.uint8)
    return Pictures(pixels, [0] * count, Image.fromarray, padded_crop, flip, to_tensor, normalise)


def jpegs(count=384, distinct=16):
    """Blurred noise, which is about as large as a JPEG as a photograph of its size."""
    generator, files = np.random.default_rng(0), []
    for _ in range(distinct):
        coarse = Image.fromarray(generator.integers(256, size=(94, 125, 3), dtype=np.uint8))
        coarse.resize((500, 375)).save(file := io.BytesIO(), "JPEG", quality=90)
        files.append(file.getvalue())
    items = [files[index % distinct] for index in range(count)]
    return Pictures(items, [0] * count, decode, resized_crop, flip, to_tensor, normalise)


CASES = {"32×32 from memory": (small_images, 128), "JPEG to 224×224": (jpegs, 32)}


def read(pause, ours, make_data, batch_size, workers, lanes):
    torch.set_num_threads(1)
    data = make_data()
    options = {"shuffle": True, "num_workers": workers, "persistent_workers": workers > 0}
    with contextlib.redirect_stderr(io.StringIO()):  # a run of one process mentions idle cores
        make_loader = samestep.Run(lanes=lanes, device="cpu").loader if ours else DataLoader
    loader = make_loader(data, batch_size, **options)
    while True:
        count, began = 0, time.perf_counter()
        for batch in loader:
            # Without workers, samestep reads a batch's parts only when they are asked for.
            count += sum(len(images) for images, _ in (parts_of(batch) if ours else [batch]))
        seconds = time.perf_counter() - began
        assert count == len(data)
        pause(count / seconds)


def compare(case, workers, options):
    with contextlib.ExitStack() as stack:
        teams = {
            ours: stack.enter_context(Team(1, SAMESTEP, read, ours, *case, workers, options.lanes))
            for ours in (True, False)
        }
        rates = interleave(teams, options.rounds, lambda ours: teams[ours].turn()[0])
    return (
        f"run.loader {median(rates[True]):,.0f} samples/s, DataLoader {median(rates[False]):,.0f}: "
        + describe(ratio(rates[True], rates[False]))
    )


class Shards(IterableDataset):
    """16 shards of JPEG files. Without `split` it serves one lane, and so yields them all."""

    def __init__(self):
        self.pictures = jpegs(768)

    def __iter__(self):
        lane = samestep.lane()
        for shard in range(lane.index, 16, lane.count):
            yield from (self.pictures[index] for index in range(shard, len(self.pictures), 16))


def read_stream(pause, split):
    torch.set_num_threads(1)
    with contextlib.redirect_stderr(io.StringIO()):
        run = samestep.Run(lanes=4, device="cpu")
    loader = run.loader(Shards(), 64, split=split)
    while True:
        began, count = time.perf_counter(), 0
        for batch in loader:
            count += batch.size * bool(parts_of(batch))
        pause(count / (time.perf_counter() - began))


def compare_streams(split, options):
    with contextlib.ExitStack() as stack:
        teams = {n: stack.enter_context(Team(n, SAMESTEP, read_stream, split)) for n in (1, 2)}
        rates = interleave(teams, options.rounds, lambda count: min(teams[count].turn()))
    return describe(ratio(rates[2], rates[1]))


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=9)
    parser.add_argument("--workers", type=int, nargs="+", default=[0, 2])
    parser.add_argument("--lanes", type=int, default=1)
    options = parser.parse_args()
    for title, case in CASES.items():
        print(f"{title}, batch {case[1]}")
        for workers in options.workers:
            print(f"  {workers} workers: {compare(case, workers, options)}", flush=True)
    print("A stream of JPEG files, 2 processes over 1")
    for split in None, "lanes":
        print(f"  split={split!r}: {compare_streams(split, options)}", flush=True)


if __name__ == "__main__":
    main()
