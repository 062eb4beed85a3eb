"""The flags that the recipes have in common. This doesn't import torch."""

import argparse
import math


def whole(text: str) -> int:
    if not text.isdecimal():
        raise argparse.ArgumentTypeError(f"needs a whole number, not {text!r}")
    return int(text)


def positive(text: str) -> int:
    if whole(text) == 0:
        raise argparse.ArgumentTypeError("needs a number above 0")
    return int(text)


def number(text: str) -> float:
    try:
        return float(text)
    except ValueError:
        raise argparse.ArgumentTypeError(f"needs a number such as 0.01, not {text!r}") from None


def rate(text: str) -> float:
    if not 0 <= number(text) < math.inf:
        raise argparse.ArgumentTypeError(f"needs a number of 0 or more, not {text!r}")
    return float(text)


def add_common(parser: argparse.ArgumentParser, recipe: str) -> None:
    add = parser.add_argument
    add("--seed", type=whole, default=0, help="(default: 0)")
    add("--out", default=f"runs/{recipe}", metavar="DIR", help="(default: %(default)s)")
    add("--save-every", type=positive, metavar="STEPS", help="also save this often")
    add("--resume", metavar="PATH", help="start from this checkpoint (images: or .pth file)")
    add("--threads", type=positive, help="for each process; it changes the bits (default: 1)")
    add("--device", choices=["auto", "cpu", "cuda"], default="auto")
    add("--transport", choices=["auto", "shared", "network", "backend"], default="auto")
    add(
        "--precision",
        choices=["fp32", "bf16", "fp16"],
        default="fp32",
        help="bf16 and fp16 run the model under autocast (default: fp32)",
    )
    add("--compress", choices=["bf16"], help="sum and send gradients at half the size")
    add(
        "--on-change",
        choices=["stop", "continue"],
        help="what a resume does if it can't reproduce the run (default: stop)",
    )
    add("--tensorboard", action="store_true", help="also write the metrics as TensorBoard events")
