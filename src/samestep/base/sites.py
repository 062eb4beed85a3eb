"""Finds the user's own line in a stack, for error messages."""

import os
import sys
from collections.abc import Iterable
from types import FrameType, FunctionType

import torch

Site = tuple[str, int]

PACKAGE = os.path.dirname(os.path.dirname(__file__)) + os.sep
_RECIPES = PACKAGE + "recipes"
_LIBRARIES = (PACKAGE, os.path.dirname(torch.__file__) + os.sep, "<")
# The file of any function that cloudpickle has sent.
_SENT = "<dynamic-code>"
_PYTHON = os.path.dirname(os.__file__) + os.sep


def is_users(filename: str) -> bool:
    if filename.startswith(_LIBRARIES):
        return filename.startswith((_RECIPES, "<st", "<ipy"))
    return not filename.startswith(_PYTHON) or "-packages" in filename


def is_script(filename: str) -> bool:
    """Whether it is the script or a module beside it, and not an installed package's."""
    return is_users(filename) and "-packages" not in filename


def is_user_defined(kind: type | FunctionType) -> bool:
    """Whether the script or a module beside it defines `kind`, and not an installed package."""
    file = str(getattr(sys.modules.get(kind.__module__), "__file__", None) or "<")
    return kind.__module__ == "__main__" or is_script(file)


def find(frame: FrameType | None = None) -> Site | None:
    """The innermost line, from `frame` or the caller outwards, that isn't a library's."""
    frame = frame or sys._getframe(1)
    while frame and not is_users(frame.f_code.co_filename):
        frame = frame.f_back
    return (frame.f_code.co_filename, frame.f_lineno) if frame else None


def users_frames(frame: FrameType | None) -> list[FrameType]:
    """Those that aren't a library's, from the outermost in to `frame`."""
    found = []
    while frame:
        file = frame.f_code.co_filename
        found += [frame] * (is_users(file) or file == _SENT)
        frame = frame.f_back
    return found[::-1]


def is_ours(frame: FrameType) -> bool:
    return (file := frame.f_code.co_filename).startswith(PACKAGE) and not is_users(file)


def describe(site: Site | None) -> str:
    return f"{site[0]}:{site[1]}" if site else "the end of the script"


def describe_stack(stack: Iterable[tuple[FrameType, int]]) -> str:
    """The first line of the user's. If an installed package has that, also the script's own."""
    first = None
    for frame, line in stack:
        if is_users(filename := frame.f_code.co_filename):
            if "-packages" not in filename:
                return describe((filename, line)) + (f" (in {describe(first)})" if first else "")
            first = first or (filename, line)
    return describe(first)
