"""The flags of `samestep train text`."""

import argparse

from samestep.recipes.flags import add_common, number, positive, rate, whole

SUMMARY = "train a byte-level language model with memory"
STEPS = 1200


def _probability(text: str) -> float:
    if not 0 <= number(text) < 1:
        raise argparse.ArgumentTypeError(f"needs a number from 0 to below 1, not {text!r}")
    return float(text)


def add_to(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add(
        "--data",
        help="a file, a folder with train, valid and test files, or a folder of text "
        "(default: the source of Python's standard library)",
    )
    add("--model", choices=["transformer", "lstm"], default="transformer")
    length = parser.add_mutually_exclusive_group()
    length.add_argument("--steps", type=positive, help=f"(default: {STEPS})")
    length.add_argument("--epochs", type=positive, help="passes over the training text")
    add("--batch-size", type=positive, default=32, help="rows in all lanes (default: 32)")
    add("--test-batch-size", type=positive, default=64, help="rows to evaluate in (default: 64)")
    add("--block", type=positive, default=48, help="bytes of a row in a step (default: 48)")
    add(
        "--memory",
        type=whole,
        default=48,
        help="earlier bytes that a layer sees; 0 also stops the LSTM's carry (default: 48)",
    )
    add("--layers", type=positive, default=2, help="(default: 2)")
    add("--width", type=positive, default=128, help="a multiple of 32 (default: 128)")
    add("--layer-drop", type=_probability, default=0.0, help="chance that a step skips a layer")
    add("--lr", type=rate, default=0.004, help="AdamW's peak rate (default: 0.004)")
    add("--warmup", type=positive, default=100, metavar="STEPS", help="(default: 100)")
    add("--clip", type=rate, default=1.0, help="largest gradient norm; 0 for none (default: 1)")
    add("--shard", action="store_true", help="spread the model over the processes; same bits")
    add("--log-every", type=positive, default=100, metavar="STEPS", help="(default: 100)")
    add("--eval-every", type=positive, default=600, metavar="STEPS", help="(default: 600)")
    add(
        "--eval-bytes",
        type=positive,
        help="score only this much of the validation and test texts (default: all)",
    )
    add_common(parser, "text")
