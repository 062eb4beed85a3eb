"""Where checkpoints lie: in a folder, or under a URL in an object store, through fsspec."""

import hashlib
import os
import re
from collections.abc import Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import contextmanager
from pathlib import Path
from typing import Any, cast

from samestep.errors import SamestepError

# pathlib makes one slash of two.
_URL = re.compile(r"(s3)://?(.*)", re.S)
# botocore waits longer after each failure: about a minute in all.
_RETRIES = {"max_attempts": 8, "mode": "standard"}


class _Inline(ThreadPoolExecutor):
    """The last save comes in an exit handler, when Python's pools refuse to look a host up."""

    def submit(self, fn: Any, /, *arguments: Any, **options: Any) -> "Future[Any]":
        try:
            return super().submit(fn, *arguments, **options)
        except RuntimeError:
            future: Future[Any] = Future()
            future.set_result(fn(*arguments, **options))
            return future


def place(given: str | os.PathLike[str]) -> Path:
    """For a URL it is a `UPath`, which has `Path`'s methods."""
    if not (url := _URL.fullmatch(given if isinstance(given, str) else str(given))):
        return Path(given).expanduser()
    if "@" in url[2].partition("/")[0] or not url[2].strip("/"):
        raise SamestepError(
            "Write a run's URL as s3://bucket/name. Keys go in AWS_ACCESS_KEY_ID and "
            "AWS_SECRET_ACCESS_KEY, or in AWS's own files, and never in the URL."
        )
    try:
        import s3fs  # noqa: F401
        from upath import UPath
    except ImportError:
        raise SamestepError(
            "A run in an object store needs the extra s3: pip install s3fs universal-pathlib."
        ) from None
    options = {"use_listings_cache": False, "config_kwargs": {"retries": _RETRIES}}
    path = UPath(f"s3://{url[2].rstrip('/')}", **options)
    if not isinstance(getattr(path.fs, "samestep_pool", None), _Inline):
        path.fs.samestep_pool = _Inline()
        path.fs.loop.set_default_executor(path.fs.samestep_pool)
    return cast(Path, path)


def is_remote(path: Path) -> bool:
    return bool(getattr(path, "protocol", ""))


def local_copy_of(store: Path) -> Path:
    """Where a run in an object store keeps its rows, logs and pictures between the uploads."""
    cache = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache")
    name = f"{os.environ.get('AWS_ENDPOINT_URL')} {store}"
    return cache / "samestep" / "runs" / hashlib.sha256(name.encode()).hexdigest()[:16] / store.name


def file_system(path: Path) -> Any:
    """fsspec's, for a path in an object store."""
    return cast(Any, path).fs


def remove(path: Path) -> None:
    """All that lies under a path in an object store."""
    if found := files_under(path):
        file_system(path).rm([str(each) for each in found])


def files_under(path: Path) -> list[Path]:
    remote: Any = path
    return [
        path / name[len(remote.path) :].lstrip("/") for name in remote.fs.find(remote.path + "/")
    ]


@contextmanager
def explained(store: Path) -> Iterator[None]:
    """Its message has the store's own words, and none of the request, which is signed."""
    try:
        yield
    except Exception as error:
        is_the_store_s = type(error).__module__.startswith(
            ("botocore", "aiobotocore", "aiohttp", "fsspec")
        )
        if not (is_remote(store) and (is_the_store_s or isinstance(error, OSError))):
            raise
        raise SamestepError(
            f"Can't use {store}: {type(error).__name__}: {error}. Check that the bucket exists, "
            "the keys and AWS_ENDPOINT_URL. Earlier checkpoints there are whole."
        ) from None
