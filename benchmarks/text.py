"""The text recipe beside an order-2 count model and beside itself without memory; and its cost
on large files.

    python benchmarks/text.py [counts] [default] [no-memory] [sizes] [-n 2]

`sizes` needs Linux, and 1.1 GB in the temporary folder.
"""

import argparse
import itertools
import json
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np

from samestep.recipes.text import corpus

RECIPE = [sys.executable, "-m", "samestep", "train", "text"]


def trigrams(text):
    """Counts, indexed by the two bytes before and the byte itself."""
    text = np.asarray(text, np.int32)
    codes = text[:-2] << 16 | text[1:-1] << 8 | text[2:]
    return np.bincount(codes, minlength=1 << 24).reshape(256, 256, 256)


def count_model_bpb(counts, seen, discounts):
    """Interpolated Kneser-Ney over `counts`, scored on the trigrams `seen` with their numbers."""
    places, numbers = seen
    probability = np.full(len(numbers), 1 / 256)
    for order, (table, discount) in enumerate(zip(counts, discounts, strict=True)):
        context = places[2 - order : 2]
        count, total, kinds = table[0][places[2 - order :]], table[1][context], table[2][context]
        mixed = (np.maximum(count - discount, 0) + discount * kinds * probability) / total.clip(1)
        probability = np.where(total > 0, mixed, probability)
    return -(numbers * np.log2(probability)).sum() / numbers.sum()


def counts(scratch, processes):
    text = corpus.load(None, scratch)
    third = trigrams(text.train)
    second = (third > 0).sum(0)
    tables = [(t, t.sum(-1), (t > 0).sum(-1)) for t in ((second > 0).sum(0), second, third)]
    valid, test = ((t.nonzero(), t[t > 0]) for t in map(trigrams, (text.valid, text.test)))
    grid = itertools.product([0.2, 0.4, 0.6, 0.8, 0.9, 1.0], repeat=3)
    best = min(grid, key=lambda discounts: count_model_bpb(tables, valid, discounts))
    print(
        f"order-2 counts: {count_model_bpb(tables, test, best):.3f} test bits per byte "
        f"(discounts {best}, chosen on the validation text)"
    )


def train(name, scratch, processes, *flags):
    out, start = scratch / name, time.perf_counter()
    command = [*RECIPE, "-n", str(processes), "--out", out, *flags]
    subprocess.run(command, check=True, stdout=sys.stderr)
    last = json.loads((out / "metrics.jsonl").read_text().splitlines()[-1])
    print(f"{name}: {last['test/bpb']:.3f} test bits per byte, {time.perf_counter() - start:.0f} s")


def private_mb(pid):
    """Memory that no file backs. Pages of the mapped text are the system's cache."""
    fields = dict(line.split(":") for line in Path(f"/proc/{pid}/status").read_text().splitlines())
    return int(fields["RssAnon"].split()[0]) / 1024


def sizes(scratch, processes):
    chunk = bytes(corpus.load(None, scratch).train[:1_000_000])
    for megabytes in (100, 1000):
        path, out = scratch / "large.txt", scratch / f"size-{megabytes}"
        with path.open("wb") as file:
            file.writelines(itertools.repeat(chunk, megabytes))
        command = [*RECIPE, "--data", path, "--out", out, "--log-every", "1"]
        start, rows = time.perf_counter(), []
        with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as process:
            for line in process.stdout:
                if "train/loss" in line:
                    rows.append((time.perf_counter() - start, private_mb(process.pid)))
                if len(rows) == 20:
                    process.kill()
                    break
        print(
            f"{megabytes} MB of text: first step done after {rows[0][0]:.1f} s, "
            f"at most {max(mb for _, mb in rows):.0f} MB private after each of {len(rows)} steps"
        )


PARTS = {
    "counts": counts,
    "default": lambda *where: train("default", *where),
    "no-memory": lambda *where: train("no-memory", *where, "--memory", "0"),
    "sizes": sizes,
}

if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__.split("\n\n")[0])
    parser.add_argument("parts", nargs="*", help=f"any of {', '.join(PARTS)} (default: all)")
    parser.add_argument("-n", type=int, default=2, help="processes to train on (default: 2)")
    options = parser.parse_args()
    if unknown := set(options.parts) - set(PARTS):
        parser.error(f"there is no part {unknown.pop()!r}")
    with tempfile.TemporaryDirectory() as folder:
        for part in options.parts or PARTS:
            PARTS[part](Path(folder), options.n)
