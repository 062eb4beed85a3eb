"""The image recipe's data: named sets, archives and folders, decoded once into a shared cache."""

import os
import re
from contextlib import nullcontext
from functools import partial
from pathlib import Path

from .cache import cached
from .files import fingerprint
from .formats import open_path
from .imageset import DataError, ImageSet, Split
from .named import NAMED, open_named, read_digits

__all__ = ["DataError", "ImageSet", "Split", "load"]


def load(source: str | None) -> ImageSet:
    """Load the bundled digits (None), a set by its name, or the set at a path.

    Any number of processes may call this at once: one decodes, and all map the same pixels.
    The tensors lie in the cache's file; if that is larger than memory, never write to them.
    Raises `DataError` for anything that the user can put right.
    """
    if source is None:
        return cached("digits", "", "digits", lambda _: nullcontext(read_digits()))
    if source in NAMED:
        md5s = " ".join(NAMED[source].md5s.values())
        return cached(source, md5s, source, partial(open_named, source))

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
    return cached(os.path.realpath(path), fingerprint(path), _name(path), partial(open_path, path))


def _name(path: Path) -> str:
    """The last part of the path that says which set it is."""
    path = Path(os.path.abspath(path))
    if in_hub_cache := re.search(r"/datasets--(?:[^/]+--)?([^/]+)", path.as_posix()):
        return in_hub_cache[1]
    name = path.parent.name if path.name == "plain_text" else path.name
    return re.sub(r"\.(tar(\.\w+)?|tgz|tbz2?|txz|zip)$", "", name, flags=re.IGNORECASE)
