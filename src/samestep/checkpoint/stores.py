"""Where checkpoints lie: in a folder, or under a URL in an object store, through fsspec.

fsspec's `rm`, `glob`, `cat`, `get` and `copy` take a name for a pattern, and so do a `UPath`'s
`glob` and `unlink`. So only calls for one file are made, and all listing is in `files_under`.
"""

import errno
import fcntl
import hashlib
import os
import random
import re
import shutil
from collections.abc import Callable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import IO, Any, cast

from samestep.base import patches
from samestep.base.errors import SamestepError

# pathlib makes one slash of two, and `resolve` puts the working folder in front.
_URL = re.compile(r"([a-z][a-z0-9+:]*[a-z0-9])://?(.*)", re.I | re.S)
_RESOLVED_URL = re.compile(r"(.*/(s3[an]?|gc?s|az|abfss?|hdfs|https?):)/", re.I | re.S)
# For a request that stumbles. An outage is for `outage.py`. The other modes' pauses are drawn
# where `patches.STORE_JITTER` doesn't reach.
_RETRIES = {"total_max_attempts": 3, "mode": "legacy"}
_READ_AHEAD_BYTES = 8 << 20

# It opens a checkpoint's file for reading.
Opener = Callable[[Path], IO[bytes]]


class _Inline(ThreadPoolExecutor):
    """The last save comes in an exit handler, when Python's pools refuse to look a host up."""

    def submit(self, fn: Any, /, *arguments: Any, **options: Any) -> "Future[Any]":
        try:
            return super().submit(fn, *arguments, **options)
        except RuntimeError:
            future: Future[Any] = Future()
            future.set_result(fn(*arguments, **options))
            return future


def is_url(given: str | os.PathLike[str]) -> bool:
    return bool(_URL.fullmatch(str(given)))


def place(given: str | os.PathLike[str]) -> Path:
    """For a URL it is a `UPath`, which has `Path`'s methods."""
    if not (url := _URL.fullmatch(str(given))):
        return _folder(given)
    scheme, rest = url[1].lower(), url[2]
    if scheme == "file":
        return _folder("/" + rest.removeprefix("localhost/").lstrip("/"))
    if scheme not in ("s3", "s3a", "s3n"):
        raise SamestepError(
            f"samestep can't use a {url[1]}:// URL. Give a folder, such as a mount of that store, "
            "or s3://bucket/name. For a store that speaks S3, set AWS_ENDPOINT_URL."
        )
    if "@" in rest.partition("/")[0] or not rest.partition("/")[0]:
        raise SamestepError(
            "Write a run's URL as s3://bucket/name. Keys go in AWS_ACCESS_KEY_ID and "
            "AWS_SECRET_ACCESS_KEY, or in AWS's own files, and never in the URL."
        )
    if reserved := re.search(r"::|\?versionId=|(?<=/)\.\.(?=/|$)", rest):
        raise SamestepError(f"A run's URL can't hold {reserved[0]!r}. Choose another name.")
    return _in_a_bucket(rest.rstrip("/"))


def _folder(given: str | os.PathLike[str]) -> Path:
    if not str(given).strip():
        raise SamestepError(
            "The folder's name is empty, as when a shell variable isn't set. Name a folder, or "
            "write '.' for the present one."
        )
    if (url := _RESOLVED_URL.match(str(given))) and not os.path.isdir(url[1]):
        raise SamestepError(
            f"{given} is a {url[2]}:// URL that was made into a local path. Pass the URL as text, "
            "without Path.resolve or os.path.abspath."
        )
    return Path(given).expanduser()


def _in_a_bucket(name: str) -> Path:
    try:
        import s3fs  # noqa: F401
        from upath import UPath
    except ImportError:
        raise SamestepError(
            "A run in an object store needs the extra s3: pip install s3fs universal-pathlib."
        ) from None
    options = {"use_listings_cache": False, "config_kwargs": {"retries": _RETRIES}}
    path = UPath(f"s3://{name}", default_block_size=_READ_AHEAD_BYTES, **options)
    if not isinstance(getattr(path.fs, "samestep_pool", None), _Inline):
        for each in patches.STORE_JITTER:
            each.apply(random.SystemRandom())
        path.fs.samestep_pool, path.fs.retries = _Inline(), 2
        path.fs.loop.set_default_executor(path.fs.samestep_pool)
    return cast(Path, path)


def local_place(given: str | os.PathLike[str], name: str) -> Path:
    """For `name`, which only a disk can serve."""
    if (url := _URL.fullmatch(str(given))) and url[1].lower() != "file":
        raise SamestepError(
            f"{name} can't be a URL ({url[1]}://...). Give a local path, and upload what is "
            "written there."
        )
    return place(given)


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


def files_under(path: Path) -> list[str]:
    """Their names from `path` on. A console's marker for a folder is no file."""
    if not is_remote(path):
        return [each.relative_to(path).as_posix() for each in path.rglob("*") if each.is_file()]
    prefix = cast(Any, path).path.rstrip("/") + "/"
    keys = (key for key in file_system(path).find(prefix) if key.startswith(prefix))
    return [key.removeprefix(prefix) for key in keys if not key.endswith("/")]


def open_file(path: Path) -> IO[bytes]:
    return path.open("rb")


def delete(path: Path) -> None:
    """One file. Unlike a delete of many, it raises if the store denies it."""
    if is_remote(path):
        file_system(path).rm_file(str(path))
    else:
        path.unlink(missing_ok=True)


def download(path: Path, target: Path) -> None:
    try:
        file_system(path).get_file(str(path), str(target))
    except OSError as error:
        if error.errno not in (errno.ENOSPC, errno.EDQUOT):
            raise
        raise SamestepError(
            f"There is no room in {target.parent} for {path}. Free some space, or set "
            "XDG_CACHE_HOME to a folder on a larger disk."
        ) from None


class Downloads:
    """A resume's copies of a checkpoint's files, so that a host fetches each once.

    They are read once to verify them, and again by each process that needs them.
    """

    def __init__(self, folder: Path) -> None:
        self._folder = folder

    def open(self, path: Path) -> IO[bytes]:
        if not is_remote(path):
            return open_file(path)
        copy = self._folder / hashlib.sha256(str(path).encode()).hexdigest()
        self._folder.mkdir(parents=True, exist_ok=True)
        with copy.with_suffix(".lock").open("wb") as lock:
            fcntl.flock(lock, fcntl.LOCK_EX)
            if not copy.exists():
                download(path, unfinished := copy.with_suffix(".partial"))
                unfinished.rename(copy)
            return open_file(copy)

    def clear(self) -> None:
        if self._folder.exists():
            shutil.rmtree(self._folder, ignore_errors=True)

    def clear_earlier(self) -> None:
        """Those that a killed start of the same run has left."""
        with suppress(FileNotFoundError):
            for each in set(self._folder.parent.iterdir()) - {self._folder}:
                shutil.rmtree(each, ignore_errors=True)


def is_failed_request(error: BaseException) -> bool:
    libraries = "botocore", "aiobotocore", "aiohttp", "fsspec", "asyncio"
    return isinstance(error, OSError) or type(error).__module__.startswith(libraries)


def describe(error: BaseException) -> str:
    """The store's own words, and none of the request, which is signed."""
    return f"{type(error).__name__}: {error}".rstrip(". ")


@contextmanager
def explained(store: Path) -> Iterator[None]:
    try:
        yield
    except Exception as error:
        if not (is_remote(store) and is_failed_request(error)):
            raise
        raise SamestepError(
            f"Can't use {store}: {describe(error)}. Check that the bucket exists, the keys and "
            "AWS_ENDPOINT_URL. Earlier checkpoints there are whole."
        ) from None
