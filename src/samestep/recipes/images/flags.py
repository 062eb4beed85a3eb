"""The flags of `samestep train images`."""

import argparse

from samestep.recipes.flags import add_common, positive, rate

SUMMARY = "train an image classifier"


def add_to(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add(
        "--data",
        help="cifar10, cifar100, mnist, fashion-mnist, or the path of an archive or a folder "
        "(default: scikit-learn's 8×8 digits)",
    )
    add(
        "--model",
        choices=["lenet", "small", "fast", "fast-large"],
        help="(default: lenet; small, which has batch norm, for images under 16×16)",
    )
    add("--epochs", type=positive, help="(default: 10; fast: 12; fast-large: 30)")
    add("--steps", type=positive, help="stop after this many steps")
    add("--batch-size", type=positive, help="for all lanes together (default: by model; lenet: 16)")
    add("--lr", type=rate, help="SGD's learning rate (default: by model; lenet: 0.001)")
    add("--sync-batchnorm", action="store_true", help="batch statistics from all lanes")
    add("--no-flip", action="store_true", help="the fast models mirror no image, as for digits")
    add("--log-every", type=positive, default=100, metavar="STEPS", help="(default: 100)")
    add("--eval-every", type=positive, metavar="STEPS", help="(default: after each epoch)")
    add_common(parser, "images")
