"""Tar and zip archives.

No name in an archive is ever used as a path, so none can make us write anywhere.
"""

import lzma
import posixpath
import tarfile
import tempfile
import zipfile
import zlib
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import IO, Any, NamedTuple, cast

from . import disk, limits
from .imageset import DataError
from .progress import progress

# zipfile raises RuntimeError for a password or a compression that it lacks.
_DAMAGE = (EOFError, OSError, RuntimeError, ValueError, lzma.LZMAError, zlib.error)
READ_ERRORS = (*_DAMAGE, tarfile.TarError, zipfile.BadZipFile)
_CHUNK_BYTES = 2**20
_EXTENDED_HEADERS = (b"K", b"L", b"X", b"g", b"x")

OpenFile = Callable[[str], tuple[IO[bytes], int]]
"""Opens a file by its name, and gives its size too."""


class _Span(NamedTuple):
    """Where a tar member's bytes lie. A whole `TarInfo` for each would take much more memory."""

    start: int
    size: int
    sparse: Any = None


@contextmanager
def open_archive(path: Path, scratch: Path) -> Iterator[tuple[Iterable[str], OpenFile]]:
    """Yield the names inside (a folder's ends with a slash), and a function that opens one."""
    with open(path, "rb") as file:
        if file.read(4) in (b"PK\x03\x04", b"PK\x05\x06"):
            with _reading_archive(path):
                archive = zipfile.ZipFile(file)
            members = _list_zip(path, archive)
            yield members, lambda name: (archive.open(members[name]), members[name].file_size)
        else:
            file.seek(0)
            with _reading_archive(path):
                tar = tarfile.open(fileobj=file, tarinfo=_Header)  # noqa: SIM115
            with tar, tempfile.TemporaryFile(dir=scratch) as temporary:
                is_compressed = cast(IO[bytes], tar.fileobj) is not file
                spool = _Spool(temporary, scratch, path) if is_compressed else None
                with _reading_archive(path):
                    spans = _list_tar(path, tar, spool)
                tar.fileobj = temporary if spool else file
                yield spans, lambda name: (_open_span(tar, spans[name]), spans[name].size)


def _open_span(tar: tarfile.TarFile, span: _Span) -> IO[bytes]:
    member = tarfile.TarInfo()
    member.offset_data, member.size, member.sparse = span
    return cast(IO[bytes], tar.extractfile(member))


@contextmanager
def _reading_archive(path: Path) -> Iterator[None]:
    try:
        yield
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
    limits.check_count(len(archive.infolist()), limits.MAX_FILES, "files", str(path))
    size = sum(info.file_size for info in archive.infolist())
    limits.check_unpacked(size, path, path.stat().st_size)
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


class _Header(tarfile.TarInfo):
    def _proc_member(self, tar: tarfile.TarFile) -> Any:
        """tarfile's hook for subclasses. It goes on to read a long name whole, however long."""
        if self.type in _EXTENDED_HEADERS and self.size > _CHUNK_BYTES:
            raise tarfile.TarError(f"it has a header of {self.size:,} bytes")
        return super()._proc_member(tar)  # type: ignore[misc]


class _Spool:
    """One nameless file for a compressed tar's members: to seek back in that is to start again."""

    def __init__(self, file: IO[bytes], folder: Path, archive: Path) -> None:
        self._file, self._folder, self._what = file, folder, f"Unpacked, {archive}"
        disk.check_room(folder, archive.stat().st_size, self._what)  # It will hardly shrink.

    def add(self, member: IO[bytes], size: int) -> _Span:
        disk.check_room(self._folder, size, self._what)
        start = self._file.tell()
        while chunk := member.read(_CHUNK_BYTES):
            with disk.writing(self._folder):
                self._file.write(chunk)
                self._file.flush()
        return _Span(start, size)


def _list_tar(path: Path, tar: tarfile.TarFile, spool: _Spool | None) -> dict[str, _Span]:
    spans: dict[str, _Span] = {}
    links: dict[str, str] = {}
    size, packed_size = 0, path.stat().st_size
    with progress(f"Reading {path.name}", None, "files") as bar:
        for count, member in enumerate(iter(tar.next, None), 1):
            tar.members.clear()  # type: ignore[attr-defined]  # It would keep every header.
            bar.update()
            size += member.size
            limits.check_count(count, limits.MAX_FILES, "files", str(path))
            limits.check_unpacked(size, path, packed_size)
            if not (name := _entry_name(path, member.name, member.isdir())):
                continue
            if member.isfile() and spool:
                spans[name] = spool.add(cast(IO[bytes], tar.extractfile(member)), member.size)
            elif member.isfile() or member.isdir():
                spans[name] = _Span(member.offset_data, member.size, member.sparse)
            elif member.islnk() or member.issym():
                base = posixpath.dirname(name) if member.issym() else ""
                links[name] = posixpath.normpath(posixpath.join(base, member.linkname))
    _check_tar_end(path, tar, packed_size)
    for name, target in links.items():
        if target not in spans:
            raise DataError(
                f"{path}/{name} is a link to {target}, which is not a file in the archive. "
                "Pack it again with `tar --dereference`."
            )
        spans[name] = spans[target]
    return spans


def _check_tar_end(path: Path, tar: tarfile.TarFile, packed_size: int) -> None:
    """Check that only zeros follow the last member.

    tarfile takes a missing or garbled header for the end, which would silently drop images.
    Reading on also makes the decompressor verify its checksum.
    """
    stream = cast(IO[bytes], tar.fileobj)
    if stream.tell() < tar.offset + tarfile.BLOCKSIZE:
        raise tarfile.ReadError("it stops before its end mark")
    while chunk := stream.read(_CHUNK_BYTES):
        limits.check_unpacked(stream.tell(), path, packed_size)
        if chunk.count(0) != len(chunk):
            raise tarfile.ReadError(f"no valid header at byte {tar.offset:,}")
