"""The sets that can be asked for by name, and the digits, which need no network."""

import hashlib
import http.client
import os
import random
import time
import urllib.error
import urllib.request
from contextlib import AbstractContextManager
from dataclasses import dataclass
from pathlib import Path
from typing import IO

import numpy as np

from .disk import replacing
from .formats import open_path
from .imageset import Contents, DataError
from .progress import progress


@dataclass(frozen=True)
class Remote:
    base_url: str
    md5s: dict[str, str]
    """By file name. A lone file is an archive of the set; several are the set itself."""


NAMED = {
    "cifar10": Remote(
        "https://www.cs.toronto.edu/~kriz",
        {"cifar-10-python.tar.gz": "c58f30108f718f92721af3b95e74349a"},
    ),
    "cifar100": Remote(
        "https://www.cs.toronto.edu/~kriz",
        {"cifar-100-python.tar.gz": "eb9058c3a382ffc7106e4002c42a8d85"},
    ),
    "mnist": Remote(
        "https://ossci-datasets.s3.amazonaws.com/mnist",
        {
            "train-images-idx3-ubyte.gz": "f68b3c2dcbeaaa9fbdd348bbdeb94873",
            "train-labels-idx1-ubyte.gz": "d53e105ee54ea40749a09fcbcd1e9432",
            "t10k-images-idx3-ubyte.gz": "9fb629c4189551a2d022fa330f9573f3",
            "t10k-labels-idx1-ubyte.gz": "ec29112dd5afa0611ce80d1b7f02629c",
        },
    ),
    "fashion-mnist": Remote(
        "http://fashion-mnist.s3-website.eu-central-1.amazonaws.com",
        {
            "train-images-idx3-ubyte.gz": "8d4fb7e6c68d591d4c3dfef9ec88bf0d",
            "train-labels-idx1-ubyte.gz": "25c81989df183df01b3e8a0aad5dffbe",
            "t10k-images-idx3-ubyte.gz": "bef4ecab320f06d8554ea6380940ec79",
            "t10k-labels-idx1-ubyte.gz": "bb300cfdad3c16e7a12a480ee83cd310",
        },
    ),
}


def open_named(name: str, cache: Path) -> AbstractContextManager[Contents]:
    remote, folder = NAMED[name], cache / "downloads" / name
    base_url = (os.environ.get("SAMESTEP_DATA_MIRROR") or remote.base_url).rstrip("/")
    for file_name, md5 in remote.md5s.items():
        download(f"{base_url}/{file_name}", md5, folder / file_name)
    first, *others = remote.md5s
    return open_path(folder if others else folder / first, cache)


def read_digits() -> Contents:
    state = random.getstate()
    from sklearn.datasets import load_digits  # Slow to import, and a cached load doesn't need it.

    random.setstate(state)  # The import may draw, and only the process that fills the cache would.
    digits = load_digits()
    images = np.rint(digits.images * (255 / 16)).astype(np.uint8)[:, None]
    # Unlike numpy's newer generators, RandomState gives the same stream in every release.
    order = np.random.RandomState(0).permutation(len(images))
    train, test = np.split(digits.target[order], [len(order) * 4 // 5])
    return Contents(tuple("0123456789"), train, test, images.shape[1:], [images[order]])


# Fetch one file, so that it appears whole and verified or not at all.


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
