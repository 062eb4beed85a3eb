"""The image recipe's data: named sets, archives and folders, decoded once into a shared cache."""

import os
import re
from dataclasses import replace
from pathlib import Path

from .cache import cached
from .digits import read_digits
from .files import fingerprint
from .formats import read_path
from .imageset import DataError, ImageSet, Split
from .named import NAMED, read_named

__all__ = ["DataError", "ImageSet", "Split", "load"]


def load(source: str | None) -> ImageSet:
    """Load the bundled digits (None), a set by its name, or the set at a path.

    Any number of processes may call this at once: one decodes, and all map the same pixels.
    Raises `DataError` for anything that the user can put right.
    """
    if source is None:
        return cached("digits", "", read_digits)
    if source in NAMED:
        return cached(source, " ".join(NAMED[source].md5s.values()), lambda: read_named(source))

    path = Path(os.path.expanduser(source))
    fix = f"Give --data a folder, an archive, or one of {', '.join(NAMED)}."
    try:
        os.stat(path if source else "")  # Path("") would mean the working folder.
    except FileNotFoundError as error:
        raise DataError(f"{source or repr(source)} does not exist. {fix}") from error
    except OSError as error:
        raise DataError(f"{source} can't be opened ({error.strerror}). {fix}") from error
    if not (path.is_dir() or path.is_file()):
        raise DataError(f"{source} is neither a folder nor a regular file. {fix}")
    name = os.path.basename(os.path.abspath(path))
    name = re.sub(r"\.(tar(\.\w+)?|tgz|tbz2?|txz|zip)$", "", name, flags=re.IGNORECASE)
    found = cached(os.path.realpath(path), fingerprint(path), lambda: read_path(path, name))
    # Links to one source share its entry, and each keeps its own name.
    return replace(found, name=name)
