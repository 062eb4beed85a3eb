"""Tell which kind of set a path holds, and open it."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from .cifar import read_cifar
from .files import open_files
from .folders import read_folders
from .idx import read_idx
from .imageset import Contents, DataError
from .parquet import read_parquet


@contextmanager
def open_path(path: Path, scratch: Path) -> Iterator[Contents]:
    with open_files(path, scratch) as files:
        for read in (read_cifar, read_idx, read_parquet, read_folders):
            if (found := read(files)) is not None:
                yield found
                return
        seen = f"it holds {files.names[0]}" if files.names else "it holds no files"
    raise DataError(
        f"{path} is not a set of images ({seen}). Give --data a folder or an archive that holds "
        "CIFAR's files, the four IDX files, train-*.parquet and test-*.parquet, or train/CLASS/ "
        "and test/CLASS/."
    )
