"""settings.toml in a run's folder: all of a recipe's flags, in the form that `--config` takes."""

import argparse
import json
import os
import re

import samestep

FILE = "settings.toml"
# Control characters, and the stand-ins for a path's bytes that aren't UTF-8.
_UNWRITABLE = re.compile("[\x00-\x1f\x7f\ud800-\udfff]")


def write(run: samestep.Run, options: argparse.Namespace) -> None:
    """The flags as the recipe has resolved them."""
    if run.is_main and run.dir:
        values = {**vars(options), "lanes": run.lanes, "threads": run.threads}
        lines = [
            f"# samestep train {options.recipe} --config {FILE}",
            f"# Relative paths start from {_UNWRITABLE.sub('?', os.getcwd())}",
            *(_line(key, values[key], meaning) for key, meaning in options.settings.items()),
        ]
        unfinished = run.dir / ".settings.partial"
        unfinished.write_text("\n".join(lines) + "\n", encoding="utf-8")
        unfinished.replace(run.dir / FILE)


def _line(key: str, value: object, meaning: str) -> str:
    if value is None:
        return f"# {key} is not set: {meaning}"
    if _UNWRITABLE.search(str(value)):
        return f"# {key} needs its flag: {value!a}"
    return f"{key} = {json.dumps(value, ensure_ascii=False)}"
