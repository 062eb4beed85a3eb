"""`samestep train`."""

import argparse
import importlib
from typing import Any

from samestep.cli import processes
from samestep.errors import SamestepError
from samestep.recipes.images import flags as images
from samestep.recipes.relu import flags as relu
from samestep.recipes.text import flags as text

_RECIPES = {"images": images, "text": text, "relu": relu}
_EXTRA = {"PIL", "sklearn", "tqdm", "filelock"}


def add_to(commands: Any) -> None:
    parser = commands.add_parser("train", help="train with a built-in recipe")
    recipes = parser.add_subparsers(required=True, metavar="RECIPE")
    for name, flags in _RECIPES.items():
        recipe = recipes.add_parser(name, help=flags.SUMMARY, description=flags.SUMMARY)
        processes.add_flags(recipe)
        flags.add_to(recipe)
        recipe.set_defaults(command=command, recipe=name)


def command(options: argparse.Namespace) -> int:
    if processes.must_launch(options):
        return processes.launch(options, ["-m", "samestep", *options.arguments])
    try:
        importlib.import_module(f"samestep.recipes.{options.recipe}.train").main(options)
    except ModuleNotFoundError as error:
        if error.name not in _EXTRA:
            raise
        raise SamestepError(
            f"The recipes need {error.name}. In samestep's folder, run: pip install '.[recipes]'"
        ) from None
    return 0
