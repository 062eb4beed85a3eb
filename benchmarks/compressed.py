"""A recipe's last test figure with --compress bf16, beside its spread over seeds without.

The arguments are those of `samestep train`, as in: compression.py test/bpb text
"""

import argparse
import json
import subprocess
import sys
import tempfile
from pathlib import Path


def figure(name, arguments, *flags):
    with tempfile.TemporaryDirectory() as out:
        command = [sys.executable, "-m", "samestep", "train", *arguments, *flags, "--out", out]
        subprocess.run(command, check=True, capture_output=True)
        rows = map(json.loads, Path(out, "metrics.jsonl").read_text().splitlines())
        return [row[name] for row in rows if name in row][-1]


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seeds", type=int, default=3, help="without compression (default: 3)")
    parser.add_argument("figure")
    parser.add_argument("arguments", nargs=argparse.REMAINDER)
    options = parser.parse_args()
    given = options.figure, options.arguments
    print(f"seed 0, compressed: {figure(*given, '--compress', 'bf16'):.4f}", flush=True)
    for seed in range(options.seeds):
        print(f"seed {seed}: {figure(*given, '--seed', str(seed)):.4f}", flush=True)
