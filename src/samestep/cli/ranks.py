"""`samestep run --ranks`: its flags, and the job that they describe."""

import argparse
import ast
import contextlib
import json
import os
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from samestep.base.errors import SamestepError
from samestep.cli import processes

_DEFAULTS: dict[str, Any] = {"seed": 0, "deterministic": "on", "timeout": 60}


def add_flags(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument_group("an unedited torchrun script").add_argument
    add(
        "--ranks",
        type=processes.whole,
        metavar="R",
        help="the world size. The result depends on it; -n then says how many of a host's ranks "
        "compute at a time (default: auto)",
    )
    add(
        "--seed",
        type=lambda text: processes.whole(text, 0),
        help="for the generators that the script doesn't seed (default: 0)",
    )
    add("--deterministic", choices=["on", "warn", "off"], help="GPU kernels (default: on)")
    add(
        "--timeout",
        type=processes.whole,
        metavar="SECONDS",
        help="how long a rank may be frozen or cut off (default: 60)",
    )
    add("--trace", metavar="DIR", help="list each rank's collectives there, for samestep diff")


def refuse_flags(options: argparse.Namespace) -> None:
    """Where there is no --ranks."""
    if options.trace:
        raise SamestepError("--trace needs --ranks. A samestep.Run leaves a trace in its folder.")
    for name in _DEFAULTS:
        if getattr(options, name) is not None:
            raise SamestepError(f"--{name} needs --ranks. A samestep.Run takes it as an argument.")


def launch(options: argparse.Namespace, arguments: list[str]) -> int:
    _require_sense(options)
    # torchrun sets it only for several processes a host, and the bits depend on it.
    os.environ.setdefault("OMP_NUM_THREADS", "1")
    os.environ.setdefault("MKL_DYNAMIC", "FALSE")
    if arguments[0] != "-m":
        for name, value, overrides in _variables_above_imports(Path(arguments[0])):
            os.environ[name] = value if overrides else os.environ.get(name, value)
    processes.import_agent(options)
    import torch

    from samestep.comm import devices
    from samestep.ranks.job import SAVE_S, Job

    os.environ.setdefault(*devices.CUBLAS_WORKSPACE)
    _, count = devices.accelerator()
    at_once = options.processes
    if at_once in (None, "auto"):
        at_once = count or max(1, devices.usable_cores() // torch.get_num_threads())
    seed, deterministic, timeout_s = (getattr(options, k) or v for k, v in _DEFAULTS.items())
    trace = _trace_folder(options.trace) if options.trace else ""
    used = min(count, at_once)
    job = Job(options.ranks, at_once, used, arguments, seed, deterministic, timeout_s, trace)
    options.processes = 1
    return processes.launch(options, ["-m", "samestep.ranks", json.dumps(job)], SAVE_S)


def _trace_folder(given: str) -> str:
    folder = Path(given).absolute()
    try:
        folder.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        raise SamestepError(
            f"Can't make {folder}: {error.strerror}. Give --trace a folder."
        ) from None
    if any(folder.glob("rank-*.jsonl")):
        raise SamestepError(f"{folder} holds a trace already. Give --trace another folder.")
    return str(folder)


def _require_sense(options: argparse.Namespace) -> None:
    if sys.platform != "linux":
        raise SamestepError("--ranks needs Linux. Use a container, or lanes (samestep.Run).")
    if options.lanes:
        raise SamestepError(
            "Give --ranks for an unedited torchrun script, or --lanes for one with a samestep.Run, "
            "and not both."
        )
    if options.min_processes:
        raise SamestepError(
            "--min-processes needs lanes, which share a model. Each of --ranks has its own, so a "
            "lost host means a restart on the others: use --nnodes MIN:MAX."
        )
    if options.nnodes[1] > options.ranks and not options.standalone:
        raise SamestepError(
            f"--ranks {options.ranks} can't fill {options.nnodes[1]} hosts. It counts the ranks of "
            "all hosts together."
        )


def _variables_above_imports(script: Path) -> Iterator[tuple[str, str, bool]]:
    """The constants that a script puts in os.environ before it imports any other package.

    It does so because torch reads them as it is imported, and a rank has imported it already.
    Each comes with whether it overrides a value that is there.
    """
    statements: list[ast.stmt] = []
    with contextlib.suppress(OSError, SyntaxError, ValueError):  # Python will say what is wrong
        statements = ast.parse(script.read_bytes()).body
    for statement in statements:
        match statement:
            case ast.Import(names) if all(_is_standard(each.name) for each in names):
                pass
            case ast.ImportFrom(str(module)) if _is_standard(module):
                pass
            case ast.Import() | ast.ImportFrom():
                return
            case ast.Assign([ast.Subscript(table, ast.Constant(str(name)))], ast.Constant(str(to))):
                if _is_environ(table):
                    yield name, to, True
            case ast.Expr(
                ast.Call(
                    ast.Attribute(table, "setdefault"),
                    [ast.Constant(str(name)), ast.Constant(str(to))],
                )
            ) if _is_environ(table):
                yield name, to, False


def _is_standard(module: str) -> bool:
    return module.partition(".")[0] in sys.stdlib_module_names


def _is_environ(node: ast.expr) -> bool:
    return ast.unparse(node) in ("os.environ", "environ")
