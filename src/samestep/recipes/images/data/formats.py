"""Tell which kind of set a path holds, and read it."""

from pathlib import Path

from .cifar import read_cifar
from .files import open_files
from .folders import read_folders
from .idx import read_idx
from .imageset import DataError, ImageSet


def read_path(path: Path, name: str) -> ImageSet:
    with open_files(path) as files:
        for read in (read_cifar, read_idx, read_folders):
            if (found := read(files, name)) is not None:
                return found
        seen = f"it holds {files.names[0]}" if files.names else "it holds no files"
    raise DataError(
        f"{path} is not a set of images ({seen}). Give --data a folder or an archive that "
        "directly holds CIFAR's files, the four IDX files, or train/CLASS/ and test/CLASS/."
    )
