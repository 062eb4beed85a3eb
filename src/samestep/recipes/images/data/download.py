"""Fetch one file, so that it appears whole and verified or not at all."""

import hashlib
import http.client
import time
import urllib.error
import urllib.request
from pathlib import Path
from typing import IO

from .disk import replacing
from .imageset import DataError
from .progress import progress

STALL_TIMEOUT_S = 30.0
TOTAL_TIMEOUT_S = 3600.0
MAX_BYTES = 2**30
_FIX = "Try again, set SAMESTEP_DATA_MIRROR to another server, or give --data a local copy."


def download(url: str, md5: str, target: Path) -> None:
    """Make `target` the file with this checksum. No request is made if it already is."""
    try:
        if target.is_file() and _md5(target.read_bytes()) == md5:
            return
        target.parent.mkdir(parents=True, exist_ok=True)
        with replacing(target) as file:
            found = _copy(url, file, f"Downloading {target.name}")
            if found != md5:
                raise DataError(f"{url} has the checksum {found}, not {md5}. {_FIX}")
    except (OSError, ValueError, http.client.HTTPException) as error:
        cause = error.reason if type(error) is urllib.error.URLError else error
        raise DataError(f"{url} could not be downloaded ({cause}). {_FIX}") from error


def _md5(data: bytes) -> str:
    return hashlib.md5(data, usedforsecurity=False).hexdigest()


def _copy(url: str, file: IO[bytes], task: str) -> str:
    """Write the response to `file`, and return its md5."""
    digest = hashlib.md5(usedforsecurity=False)
    deadline = time.monotonic() + TOTAL_TIMEOUT_S
    with urllib.request.urlopen(url, timeout=STALL_TIMEOUT_S) as response:
        total = int(response.headers.get("Content-Length", 0))
        with progress(task, total or None, "bytes") as bar:
            # read1 returns what has arrived, so a trickle can't outlast the deadline.
            while chunk := response.read1(2**20):
                file.write(chunk)
                digest.update(chunk)
                bar.update(len(chunk))
                if max(total, file.tell()) > MAX_BYTES:
                    raise OSError(f"it is larger than {MAX_BYTES:,} bytes")
                if time.monotonic() > deadline:
                    raise TimeoutError(f"it took more than {TOTAL_TIMEOUT_S:g} s")
    if file.tell() < total:
        raise OSError(f"the connection closed after {file.tell():,} of {total:,} bytes")
    return digest.hexdigest()
