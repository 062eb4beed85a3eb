"""`samestep export`."""

import argparse
from pathlib import Path
from typing import Any


def add_to(commands: Any) -> None:
    summary = "write a model's weights for plain load_state_dict"
    parser = commands.add_parser("export", help=summary, description=summary)
    add = parser.add_argument
    add("dir", type=Path, metavar="DIR", help="a run's folder, or one checkpoint")
    add(
        "-o",
        "--out",
        type=Path,
        metavar="FILE",
        help="ends in .safetensors or .pth (default: DIR/model.safetensors)",
    )
    add("--model", metavar="NAME", help="its name in run.track, if there are several")
    add("--best", action="store_true", help="the best checkpoint, and not the newest")
    parser.set_defaults(command=command)


def command(options: argparse.Namespace) -> int:
    from samestep.checkpoint.reading import export

    target = options.out or options.dir / "model.safetensors"
    source, digest = export(options.dir, target, options.model, options.best)
    print(f"wrote {target} from {source.name}, digest {digest}")
    return 0
