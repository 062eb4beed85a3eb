"""Runs a script in a process that has imported torch, as `python ARGUMENTS` would in a new one."""

import builtins
import os
import pkgutil
import runpy
import sys
from importlib.machinery import SourceFileLoader
from types import ModuleType
from typing import Any

import torch

from samestep.base import patches
from samestep.base.errors import notice

# The later one counts, as in torch.
_THREADS = ("OMP_NUM_THREADS", "MKL_NUM_THREADS")
_READ_ON_IMPORT = ("OMP_", "KMP_", "MKL_", "TORCH_LOGS", "TORCH_COMPILE_", "TORCHDYNAMO_")


def run(arguments: list[str], speaks: bool) -> None:
    """In the interpreter's own `__main__`, which threads, exit handlers and open files need."""
    main = sys.modules["__main__"]
    vars(main).clear()
    vars(main).update(vars(ModuleType("__main__")), __builtins__=builtins, __annotations__={})
    _catch_up_at_first_import(speaks)
    is_module = arguments[0] == "-m"
    sys.argv[:] = arguments[is_module:]
    path = os.path.abspath(sys.argv[0])
    is_folder = not is_module and pkgutil.get_importer(path)  # or a zip file
    if is_folder or not getattr(sys.flags, "safe_path", False):
        beside = os.getcwd() if is_module else os.path.dirname(os.path.realpath(path))
        sys.path.insert(0, path if is_folder else beside)
    if is_module or is_folder:
        name = sys.argv[0] if is_module else "__main__"
        runpy._run_module_as_main(name, alter_argv=is_module)  # type: ignore[attr-defined]
    else:
        loader = SourceFileLoader("__main__", path)
        vars(main).update(__file__=path, __cached__=None, __loader__=loader)
        exec(compile(loader.get_data(path), path, "exec", dont_inherit=True), vars(main))


def _catch_up_at_first_import(speaks: bool) -> None:
    """With the variables that the script sets for torch to read as it is imported."""
    before, original = dict(os.environ), builtins.__import__

    def watch(name: str, *others: Any, **options: Any) -> Any:
        if name.partition(".")[0] == "torch" and before:
            patch.undo()
            changed = {k: v for k, v in os.environ.items() if before.get(k) != v}
            before.clear()
            for count in (changed.pop(each, "") for each in _THREADS):
                if count.isdecimal() and int(count):
                    torch.set_num_threads(int(count))
            if speaks and (late := [each for each in changed if each.startswith(_READ_ON_IMPORT)]):
                notice(
                    f"torch was imported before the script set {' and '.join(late)}. For that to "
                    "count, export it before you start samestep."
                )
        return original(name, *others, **options)

    patch = patches.IMPORT.apply(watch)
