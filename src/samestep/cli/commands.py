"""The commands, apart from `train`. Each imports what it needs when it runs."""

import argparse
import ast
import difflib
import glob
import json
import os
import re
import shutil
import tempfile
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import Any

from samestep.base import errors, statuses
from samestep.base.errors import SamestepError
from samestep.cli import processes, ranks, train
from samestep.cli.parser import Parser

_ORDER = "Give the options first, then the script and its arguments."
_LARGEST_COMMAND_BYTES = 1 << 24
_FOLDER = "a run's folder or s3:// URL, or one checkpoint"


def add_to(commands: Any) -> None:
    def command(function: Callable[[argparse.Namespace], int], summary: str) -> Any:
        parser = commands.add_parser(function.__name__, help=summary, description=summary)
        parser.set_defaults(command=function)
        return parser

    parser = command(run, "run a script on several processes")
    processes.add_flags(parser, default=None)
    ranks.add_flags(parser)
    _add_script(parser)

    summary = "test that a script gives the same bits on several processes and after a resume"
    add = (parser := command(check, summary)).add_argument
    add("-n", type=processes.whole, default=3, help="processes, up to the lanes (default: 3)")
    add(
        "--ranks",
        type=processes.whole,
        metavar="R",
        help="test a torchrun script on R ranks; {run} in ARGS stands for 1 and then 2",
    )
    add("--steps", type=processes.whole, help="how many (default: past an epoch and an evaluation)")
    add("--lanes", type=processes.whole, help="if the script sets none (default: 4)")
    _add_script(parser)

    train.add_to(commands)

    add = command(diff, "name the first step at which two runs part, and why").add_argument
    add("runs", nargs=2, metavar="RUN", help="a run's folder or s3:// URL")

    parser = command(replay, "make one step of a run again, without writing to the run")
    parser.add_argument("run", metavar="RUN", help="a run's folder or s3:// URL")
    parser.add_argument("words", nargs=argparse.REMAINDER, help=argparse.SUPPRESS)
    _add_replay_flags(parser, are_required=False)

    add = command(inspect, "list and verify a run's checkpoints").add_argument
    add("dir", metavar="DIR", help=_FOLDER)
    add("--json", action="store_true", help="print a JSON list")

    add = command(export, "write a model's weights for plain load_state_dict").add_argument
    add("dir", metavar="DIR", help=_FOLDER)
    default = (
        "a .safetensors or .pth file, or a Hugging Face folder (default: DIR/model.safetensors)"
    )
    add("-o", "--out", metavar="PATH", help=default)
    add("--model", metavar="NAME", help="its name in run.track, if there are several")
    add("--best", action="store_true", help="the best checkpoint, and not the newest")

    add = command(report, "write one HTML page about finished or running runs").add_argument
    add("dirs", nargs="+", metavar="DIR", help="a run's folder; several are overlaid")
    default = "(default: DIR/report.html, and ./report.html for several)"
    add("-o", "--out", metavar="FILE", help=default)

    summary = "show the launcher, hosts, devices and transport, and measure the links"
    parser = command(doctor, summary)
    parser.usage = "%(prog)s [OPTIONS]"
    processes.add_flags(parser, default=2)
    parser.add_argument("--transport", choices=["auto", "shared", "network"], default="auto")
    parser.add_argument("--device", choices=["auto", "cpu", "cuda"], default="auto")


def _add_replay_flags(parser: argparse.ArgumentParser, are_required: bool) -> None:
    add = parser.add_argument
    add("--step", type=processes.whole, required=are_required, metavar="N")
    add("--lane", type=partial(processes.whole, minimum=0), help="stop there in the debugger")
    _add_script(parser)
    parser.usage = "samestep replay RUN --step N [--lane LANE] SCRIPT [ARGS]"


def _add_script(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("-m", "--module", action="store_true", help="SCRIPT is a module's name")
    parser.add_argument(
        "--no-python",
        "--no_python",
        action="store_true",
        help="SCRIPT is a console script on the PATH",
    )
    # One argument for both, or argparse would swallow a `--` that follows the script.
    parser.add_argument("script", nargs=argparse.REMAINDER, metavar="SCRIPT [ARGS]")
    parser.usage = "%(prog)s [OPTIONS] SCRIPT [ARGS]"


def _python_arguments(options: argparse.Namespace) -> list[str]:
    words: list[str] = options.script[options.script[:1] == ["--"] :]
    if not words:
        raise SamestepError(f"The script is missing. {_ORDER}")
    if options.module:
        return ["-m", *words]
    name, is_there = words[0], os.path.exists(words[0])
    may_be_a_command = not _is_a_launcher(Path(name)) and (options.no_python or not is_there)
    if may_be_a_command and (command := shutil.which(name)):
        _require_python(command)
        return [command, *words[1:]]
    if not is_there:
        raise SamestepError(f"There is no script {name!r}. {_advice(Path(name))}")
    return words


def _is_a_launcher(script: Path) -> bool:
    return bool(re.fullmatch(r"python[\d.]*|torchrun", script.name))


def _require_python(command: str) -> None:
    try:
        with open(command, "rb") as file:
            ast.parse(file.read(_LARGEST_COMMAND_BYTES))
    except (SyntaxError, ValueError, OSError):
        raise SamestepError(
            f"{command} is no Python script, and samestep starts Python itself. Let that command "
            "call `samestep run` in place of `python`."
        ) from None


def _advice(script: Path) -> str:
    if _is_a_launcher(script):
        return f"Leave {script.name} out, since samestep starts Python itself."
    neighbours = map(Path, glob.glob(os.path.join(glob.escape(str(script.parent)), "*.py")))
    by_stem = {each.stem: str(each) for each in neighbours}
    close = difflib.get_close_matches(script.stem, by_stem, n=1)
    return f"Did you mean {by_stem[close[0]]}?" if close else _ORDER


def run(options: argparse.Namespace) -> int:
    if options.ranks:
        return ranks.launch(options, _python_arguments(options))
    ranks.refuse_flags(options)
    return processes.launch(options, _python_arguments(options))


def check(options: argparse.Namespace) -> int:
    arguments = _python_arguments(options)
    if not options.ranks:
        from samestep.check import verdict

        return verdict.check(arguments, options.n, options.steps, options.lanes or 4)
    if options.steps or options.lanes:
        raise SamestepError(
            "--steps and --lanes are for a script with a samestep.Run. With --ranks the script "
            "runs to its end, so give it its own flags for a short run."
        )
    from samestep.check.ranks import check_ranks

    return check_ranks(arguments, options.ranks, options.n)


def diff(options: argparse.Namespace) -> int:
    from samestep.check.diff import diff

    try:
        with _local(options.runs) as folders:
            return diff(folders, options.runs)
    except SamestepError as error:  # 1 says that they differ
        errors.report(error)
        return statuses.BAD_USAGE


def replay(options: argparse.Namespace) -> int:
    # argparse gives all that follows RUN to the script, so the flags there are read apart.
    _add_replay_flags(parser := Parser(prog="samestep replay"), are_required=not options.step)
    parser.parse_args(options.words, options)
    arguments = _python_arguments(options)
    from samestep.check import diff, replay
    from samestep.checkpoint import stores

    with _local([options.run]) as [folder]:
        reader = diff.TraceReader(folder, options.run)
        asked = replay.StepReplay(stores.place(options.run), reader, options.step, options.lane)
    replay.replay(asked, arguments)


@contextmanager
def _local(given: list[str]) -> Iterator[list[Path]]:
    """The runs' folders. Of one in a bucket it is a copy, without the checkpoints."""
    from samestep.checkpoint import stores

    runs = list(map(stores.place, given))
    with tempfile.TemporaryDirectory() as scratch:
        for index, run in enumerate(runs):
            if stores.is_remote(run):
                from samestep.checkpoint.mirror import Mirror

                runs[index] = Path(scratch, *run.parts)
                with stores.explained(run):
                    Mirror(run, runs[index]).download()
        yield runs


def inspect(options: argparse.Namespace) -> int:
    from samestep.checkpoint import reading, stores

    rows = reading.inspect(stores.place(options.dir))
    print(json.dumps(rows, indent=2) if options.json else "\n".join(_lines(rows)))
    return 0 if all(row["ok"] for row in rows) else statuses.FAILED


def _lines(rows: list[dict[str, Any]]) -> list[str]:
    lines, settings = [], {}
    for row in rows:
        if not row["ok"]:
            lines.append(f"{row['name']:<17} DAMAGED: {row['problem']}")
            continue
        settings = {k: v for k, v in row["settings"].items() if k != "arithmetic"}
        digests = "  ".join(f"{name} {value}" for name, value in row["digests"].items())
        lines.append(
            f"{row['name']:<17} ok  {row['epochs']} epochs  {row['bytes'] / 1e6:.1f} MB  "
            f"{row['saved_at']}  {digests}{'  (best)' * row['best']}"
            f"{'  (a resume passes over it)' * (not row['resumable'])}"
        )
    if settings:
        lines.append(", ".join(f"{k} {v}" for k, v in settings.items() if v is not None))
    return lines


def export(options: argparse.Namespace) -> int:
    from samestep.checkpoint import reading, stores

    run = stores.place(options.dir)
    beside = (Path() if stores.is_remote(run) else run) / "model.safetensors"
    target = beside if options.out is None else stores.local_place(options.out, "-o")
    source, digest = reading.export(run, target, options.model, options.best)
    print(f"wrote {target} from {source.name}, digest {digest}")
    return 0


def report(options: argparse.Namespace) -> int:
    from samestep.checkpoint import stores
    from samestep.report import page

    runs = list(map(stores.place, options.dirs))
    home = runs[0] if len(runs) == 1 and not stores.is_remote(runs[0]) else Path()
    target = home / "report.html" if options.out is None else stores.local_place(options.out, "-o")
    with _local(options.dirs) as folders:
        page.write(folders, target)
    print(f"wrote {target}")
    return 0


def doctor(options: argparse.Namespace) -> int:
    if processes.must_launch(options):
        return processes.launch(options, ["-m", "samestep", *options.arguments])
    from samestep.check.doctor import examine

    examine(options.device, options.transport)
    return 0
