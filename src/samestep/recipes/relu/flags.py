"""The flags of `samestep train relu`."""

import argparse

from samestep.recipes.flags import add_common, positive, rate

SUMMARY = "train a small network whose ReLU sums across lanes"


def add_to(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("--steps", type=positive, default=200, help="(default: 200)")
    add("--batch-size", type=positive, help="for all lanes together (default: 20 for each)")
    add("--lr", type=rate, default=0.001, help="(default: 0.001)")
    add(
        "--first-sum",
        choices=["used", "shown"],
        default="used",
        help="'shown' only prints the first sum, and feeds on the lane's own activations",
    )
    add("--inputs", choices=["random", "ones"], default="random")
    add("--log-every", type=positive, default=50, metavar="STEPS", help="(default: 50)")
    add_common(parser, "relu")
