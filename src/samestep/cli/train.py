"""`samestep train`."""

import argparse
import importlib.util
from typing import Any

from samestep.base.errors import SamestepError
from samestep.cli import processes
from samestep.cli.config import ConfigParser
from samestep.recipes.images import flags as images
from samestep.recipes.relu import flags as relu
from samestep.recipes.text import flags as text

_RECIPES = {"images": images, "text": text, "relu": relu}
# The modules of the extra `recipes` that the image recipe imports, and their packages.
_PACKAGES = {"PIL": "pillow", "filelock": "filelock", "tqdm": "tqdm", "sklearn": "scikit-learn"}


def add_to(commands: Any) -> None:
    parser = commands.add_parser("train", help="train with a built-in recipe")
    recipes = parser.add_subparsers(required=True, metavar="RECIPE", parser_class=ConfigParser)
    for name, flags in _RECIPES.items():
        recipe = recipes.add_parser(
            name, help=flags.SUMMARY, description=flags.SUMMARY, usage="%(prog)s [OPTIONS]"
        )
        processes.add_flags(recipe)
        launch_flags = len(recipe._actions)
        flags.add_to(recipe)
        # What a run saves of itself leaves out the processes and hosts, which change no bit.
        settings = {action.dest: action.help for action in recipe._actions[launch_flags:]}
        recipe.add_config()
        recipe.set_defaults(command=command, recipe=name, settings={"lanes": "", **settings})


def command(options: argparse.Namespace) -> int:
    _require_packages(options)
    if processes.must_launch(options):
        arguments = ["-m", "samestep", "train", options.recipe, *options.flags]
        return processes.launch(options, arguments)
    importlib.import_module(f"samestep.recipes.{options.recipe}.train").main(options)
    return 0


def _require_packages(options: argparse.Namespace) -> None:
    """Before any process is started, so that it is said once and at once."""
    if options.recipe != "images":
        return
    needed = [name for name in _PACKAGES if name != "sklearn" or options.data is None]
    if missing := [_PACKAGES[name] for name in needed if not importlib.util.find_spec(name)]:
        raise SamestepError(
            f"The image recipe needs the extra 'recipes'. Run: pip install {' '.join(missing)}\n"
            "In a clone of samestep, pip install '.[recipes]' does the same."
        )
