"""Tar and zip archives, read in place.

Nothing is ever extracted, so no name in an archive can make us write anywhere.
"""

import lzma
import posixpath
import tarfile
import zipfile
import zlib
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import IO, cast

from . import limits
from .imageset import DataError

# zipfile raises RuntimeError for a password or a compression that it lacks.
_DAMAGE = (EOFError, OSError, RuntimeError, ValueError, lzma.LZMAError, zlib.error)
READ_ERRORS = (*_DAMAGE, tarfile.TarError, zipfile.BadZipFile)


@contextmanager
def open_archive(path: Path) -> Iterator[tuple[Iterable[str], Callable[[str], bytes]]]:
    """Yield the names inside (a folder's ends with a slash), and a function that reads one."""
    with _reading_archive(path), open(path, "rb") as file:
        is_zip = file.read(4) in (b"PK\x03\x04", b"PK\x05\x06")
    if is_zip:
        with _reading_archive(path):
            archive = zipfile.ZipFile(path)
        with archive:
            members = _list_zip(path, archive)
            yield members, lambda name: archive.read(members[name])
    else:
        with _reading_archive(path):
            contents = _read_tar(path)
        yield contents, contents.__getitem__


@contextmanager
def _reading_archive(path: Path) -> Iterator[None]:
    try:
        yield
    except PermissionError as error:
        raise DataError(f"{path} can't be read. Check its permissions.") from error
    except READ_ERRORS as error:
        # For a file of no known kind, tarfile adds a line for each kind that it tried.
        cause = str(error).partition("\n")[0].rstrip(":")
        raise DataError(
            f"{path} is truncated, damaged, or not a tar or zip archive ({cause}). "
            "Fetch it again, or give --data the folder that holds the set."
        ) from error


def _entry_name(archive: Path, name: str, is_folder: bool) -> str:
    parts = [part for part in name.split("/") if part not in ("", ".")]
    if ".." in parts:
        raise DataError(
            f"{archive} holds {name!r}, which points outside the archive. "
            "Pack it again from inside the set's folder."
        )
    return "/".join(parts) + ("/" if is_folder and parts else "")


def _list_zip(path: Path, archive: zipfile.ZipFile) -> dict[str, zipfile.ZipInfo]:
    limits.check_files(len(archive.infolist()), str(path))
    limits.check_bytes(sum(info.file_size for info in archive.infolist()), f"Unpacked, {path}")
    members = {}
    for info in archive.infolist():
        name = info.filename.replace("\\", "/")
        if not info.flag_bits & 0x800:
            # Many packers write UTF-8 and leave its flag unset, so zipfile took it for cp437.
            as_utf8 = name.encode("cp437", "replace").decode(errors="replace")
            name = name if "\ufffd" in as_utf8 else as_utf8
        if name := _entry_name(path, name, name.endswith("/")):
            members[name] = info
    return members


def _read_tar(path: Path) -> dict[str, bytes]:
    """Read everything in one pass: to seek back in a compressed tar is to start it again."""
    contents: dict[str, bytes] = {}
    links: dict[str, str] = {}
    size = 0
    with tarfile.open(path) as tar:
        for count, member in enumerate(tar, 1):
            size += member.size
            limits.check_files(count, str(path))
            limits.check_bytes(size, f"Unpacked, {path}")
            if not (name := _entry_name(path, member.name, member.isdir())):
                continue
            if member.isdir():
                contents[name] = b""
            elif member.isfile():
                contents[name] = cast(IO[bytes], tar.extractfile(member)).read()
            elif member.islnk() or member.issym():
                base = posixpath.dirname(name) if member.issym() else ""
                links[name] = posixpath.normpath(posixpath.join(base, member.linkname))
        _check_tar_end(path, tar)
    for name, target in links.items():
        if target not in contents:
            raise DataError(
                f"{path}/{name} is a link to {target}, which is not a file in the archive. "
                "Pack it again with `tar --dereference`."
            )
        contents[name] = contents[target]
    return contents


def _check_tar_end(path: Path, tar: tarfile.TarFile) -> None:
    """Check that only zeros follow the last member.

    tarfile takes a missing or garbled header for the end, which would silently drop images.
    Reading on also makes the decompressor verify its checksum.
    """
    stream = cast(IO[bytes], tar.fileobj)
    if stream.tell() < tar.offset + tarfile.BLOCKSIZE:
        raise tarfile.ReadError("it stops before its end mark")
    while chunk := stream.read(2**20):
        limits.check_bytes(stream.tell(), f"Unpacked, {path}")
        if chunk.count(0) != len(chunk):
            raise tarfile.ReadError(f"no valid header at byte {tar.offset:,}")
