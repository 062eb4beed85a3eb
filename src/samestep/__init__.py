"""Data-parallel PyTorch training with the same bits on any number of processes."""

import importlib
import os
import sys
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from samestep import nn
    from samestep.base.digests import digest
    from samestep.base.errors import SamestepError
    from samestep.checkpoint.reading import load
    from samestep.data.batch import Batch
    from samestep.engine.result import Result
    from samestep.lanes.collectives import (
        all_gather,
        all_reduce,
        all_to_all,
        broadcast,
        reduce_scatter,
    )
    from samestep.lanes.lane import lane
    from samestep.launching.flags import add_launcher_flags
    from samestep.launching.function import launch
    from samestep.metrics import Cat, Max, Mean, Min, Sum
    from samestep.position.loader import Loader
    from samestep.run import Run

__all__ = [
    "Batch",
    "Cat",
    "Loader",
    "Max",
    "Mean",
    "Min",
    "Result",
    "Run",
    "SamestepError",
    "Sum",
    "add_launcher_flags",
    "all_gather",
    "all_reduce",
    "all_to_all",
    "broadcast",
    "digest",
    "lane",
    "launch",
    "load",
    "nn",
    "reduce_scatter",
]

# Names are imported on first use, so that the command line starts without torch.
_HOMES = {
    "checkpoint.reading": ["load"],
    "data.batch": ["Batch"],
    "position.loader": ["Loader"],
    "base.digests": ["digest"],
    "engine.result": ["Result"],
    "base.errors": ["SamestepError"],
    "lanes.collectives": ["all_gather", "all_reduce", "all_to_all", "broadcast", "reduce_scatter"],
    "lanes.lane": ["lane"],
    "launching.flags": ["add_launcher_flags"],
    "launching.function": ["launch"],
    "metrics": ["Cat", "Max", "Mean", "Min", "Sum"],
    "run": ["Run"],
}


def _require_posix() -> None:
    if sys.platform == "win32":
        from samestep.base.errors import SamestepError

        raise SamestepError(
            "samestep needs POSIX signals and file locks, which Windows doesn't have. Run it "
            "under WSL 2 or in a Linux container."
        )


def __getattr__(name: str) -> Any:
    if name == "__version__":
        return importlib.import_module("importlib.metadata").version("samestep")
    if name in ("nn", "hf", "lightning"):
        return importlib.import_module(f"samestep.{name}")
    if name == "Run" and os.environ.get("SAMESTEP_CHECK"):
        return importlib.import_module("samestep.check.observer").run_class()
    for home, names in _HOMES.items():
        if name in names:
            if home != "base.errors":
                _require_posix()
            globals()[name] = getattr(importlib.import_module(f"samestep.{home}"), name)
            return globals()[name]
    raise AttributeError(f"module 'samestep' has no attribute {name!r}")


def __dir__() -> list[str]:
    return __all__
