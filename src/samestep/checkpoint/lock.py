"""One run at a time: by a `Lock` in a folder, and by a `Lease` under a URL.

The kernel holds the lock, so a crash can't leave it stuck.

A file server keeps the lock of a dead host for a while. So the holder touches the file, and one on
another host that has stopped doing so is replaced.
"""

import contextlib
import errno
import fcntl
import json
import os
import socket
import threading
import time
from pathlib import Path
from typing import Any

from samestep.base import limits
from samestep.base.errors import SamestepError, notice
from samestep.checkpoint import files, stores
from samestep.comm.connect import host_name
from samestep.comm.placement import is_alive

# A run that was just killed may need a moment to die.
_PATIENCE_S = 1.0
_TOUCH_EVERY_S = 0.5


class Lock:
    def __init__(self, run: Path, timeout_s: float = 60.0, token: str = "") -> None:
        """All processes of one start of the run have the same `token`."""
        self._run, self._path, self._released = run, run / ".lock", threading.Event()
        self._open()
        self._acquire(timeout_s)
        while not self._is_in_place():  # the run that held it has removed it
            self._file.close()
            self._open()
            self._acquire(timeout_s)
        with contextlib.suppress(OSError):  # only for the messages here, and the disk may be full
            self._file.truncate(0)
            self._file.write(f"pid {os.getpid()} on {socket.gethostname()}\n{token}".encode())
        self._thread = threading.Thread(target=self._touch, name="samestep lock", daemon=True)
        self._thread.start()

    def _open(self) -> None:
        try:
            self._run.mkdir(parents=True, exist_ok=True)
            # A forked loader worker would keep the lock alive after its parent.
            self._file = files.closed_in_children(self._path.open("a+b", buffering=0))
        except OSError as error:
            raise SamestepError(
                f"Can't write to the run's folder {self._run}: {error.strerror}. Fix that, or copy "
                "the folder to a place that can be written and use that one."
            ) from None

    def _is_taken(self) -> bool:
        try:
            fcntl.flock(self._file, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except OSError as error:
            if error.errno in (errno.EAGAIN, errno.EACCES):
                return True
            notice(f"{self._run} can't be locked ({error.strerror}); start only one run in it.")
        return False

    def _holder(self) -> tuple[str, int]:
        """Its name, and when it last touched the file. A new open makes NFS look again."""
        with contextlib.suppress(FileNotFoundError), self._path.open("rb") as file:
            name = file.read(200).decode(errors="replace").partition("\n")[0]
            return name, os.fstat(file.fileno()).st_mtime_ns
        return "", 0

    def _is_in_place(self) -> bool:
        try:
            return os.path.samestat(os.fstat(self._file.fileno()), self._path.stat())
        except FileNotFoundError:
            return False

    def _acquire(self, timeout_s: float) -> None:
        began, first, has_said = time.monotonic(), None, False
        while self._is_taken():
            (holder, touched), waited_s = self._holder(), time.monotonic() - began
            first = first or touched
            is_elsewhere = " on " in holder and not holder.endswith(f" on {socket.gethostname()}")
            if waited_s > _PATIENCE_S and (touched != first or not is_elsewhere):
                self._file.close()
                raise SamestepError(
                    f"Another run ({holder}) is using the folder {self._run}. Wait for it, stop "
                    "it, or use another folder."
                )
            if waited_s > _PATIENCE_S and not has_said:
                has_said = True
                notice(f"{holder} has locked {self._run} and is silent; waiting {timeout_s:.0f} s.")
            if waited_s > max(timeout_s, 2 * _PATIENCE_S):
                notice(f"taking over {self._run}, since {holder} seems to be dead.")
                self._file.close()
                self._path.unlink()
                self._open()
                began, first = time.monotonic(), None
            time.sleep(0.05)

    def _touch(self) -> None:
        while not self._released.wait(_TOUCH_EVERY_S):
            with contextlib.suppress(OSError):
                os.utime(self._file.fileno())

    def require_held(self) -> None:
        """A host that was only suspended must not write beside the run that has replaced it."""
        with contextlib.suppress(OSError):
            if not os.path.samestat(os.fstat(self._file.fileno()), self._path.stat()):
                raise SamestepError(
                    f"Another run ({self._holder()[0]}) has taken over the folder {self._run}, so "
                    "this one ends without a save."
                )

    def remove(self) -> None:
        """Just before `release`."""
        with contextlib.suppress(OSError):
            if self._is_in_place():
                self._path.unlink()

    def release(self) -> None:
        self._released.set()
        self._thread.join()
        self._file.close()


def require_start(run: Path, token: str) -> None:
    """Any process may call this. It raises if a later start has locked the folder."""
    with contextlib.suppress(FileNotFoundError):
        if (run / ".lock").read_bytes().partition(b"\n")[2] not in (b"", token.encode()):
            raise SamestepError(f"another start of the run has taken over {run}")


LEASE = ".lease"
# See `register.py`.
MEMBERS = ".members"
_BEAT_EVERY_S = 2.0
_LEASE_BYTES = 1 << 16
# s3fs then sends up to 5 GB in one request. Only that can be conditional, and leaves nothing
# behind after a kill.
_CHUNK_BYTES = 5 << 29


class Lease:
    """An object that its holder rewrites every few seconds. One that stands still is taken over.

    No two clocks are compared: a newcomer watches the object for itself. A holder may be paused
    at any moment, and wake after its successor has begun. So each write names the version that it
    replaces, as that was *before* the lease was last seen to be held, and the store refuses it if
    the object has changed since.
    """

    def __init__(self, file_system: Any, url: str, token: str) -> None:
        """All processes of a run have one `token`. The main one calls `acquire`."""
        self._fs, self._url, self._token = file_system, url.rstrip("/"), token
        self._path = f"{self._url}/{LEASE}"
        self._released, self._beats = threading.Event(), 0
        self._thread: threading.Thread | None = None

    def _condition(self, url: str) -> dict[str, str]:
        """The arguments of a write that replaces only what is there now."""
        self._fs.invalidate_cache(url)
        try:
            found = self._fs.info(url)
        except FileNotFoundError:
            return {"mode": "create"}
        return {"IfMatch": found["ETag"]} if "ETag" in found else {}

    def _holder(self) -> dict[str, Any] | None:
        self._fs.invalidate_cache(self._path)
        try:  # in one request, since the object may change between two
            data = self._fs.cat_file(self._path, start=0, end=_LEASE_BYTES)
            found = limits.parse_json(data, LEASE)
            return {key: found[key] for key in ("token", "beats", "pid", "host", "name")}
        except FileNotFoundError:
            return None
        except (ValueError, TypeError, KeyError, limits.LimitError):
            raise SamestepError(
                f"{self._path} isn't a lease of samestep's. Remove it, or use another name."
            ) from None

    def _text(self) -> bytes:
        self._beats += 1
        own = {"token": self._token, "beats": self._beats, "pid": os.getpid(), "host": host_name()}
        return json.dumps({**own, "name": f"pid {os.getpid()} on {socket.gethostname()}"}).encode()

    def acquire(self, timeout_s: float) -> None:
        """It can be called again after a failed request."""
        if self._thread:
            return
        condition = self._await_silence(max(timeout_s, 2 * _BEAT_EVERY_S))
        try:
            self._fs.pipe_file(self._path, self._text(), **condition)
        except OSError:
            if not (holder := self._holder()):
                raise
            if holder["token"] != self._token:
                raise self._in_use(holder) from None
        self._thread = threading.Thread(target=self._keep, name="samestep lease", daemon=True)
        self._thread.start()

    def _await_silence(self, patience_s: float) -> dict[str, str]:
        """The condition for taking the lease, once nobody who lives holds it."""
        first, began, has_said = None, time.monotonic(), False
        while True:
            condition, now = self._condition(self._path), self._holder()
            if not now or now["token"] == self._token:
                return condition if now else {"mode": "create"}
            if now["host"] == host_name() and not is_alive(now["pid"]):
                return condition
            if now != (first := first or now):
                raise self._in_use(now)
            if (waited_s := time.monotonic() - began) > patience_s:
                notice(f"taking over {self._url}, since {now['name']} seems to be dead.")
                return condition
            if waited_s > 2 * _BEAT_EVERY_S and not has_said:
                has_said = True
                notice(
                    f"{now['name']} holds {self._url} and is silent; waiting {patience_s:.0f} s."
                )
            time.sleep(_BEAT_EVERY_S / 4)

    def _in_use(self, holder: dict[str, Any]) -> SamestepError:
        return SamestepError(
            f"Another run ({holder['name']}) is using {self._url}. Wait for it, stop it, or use "
            "another name."
        )

    def _keep(self) -> None:
        while not self._released.wait(_BEAT_EVERY_S):
            with contextlib.suppress(Exception):  # the next save says what is wrong
                self.put(self._path, self._text())

    def require_held(self) -> None:
        if (holder := self._holder()) is None or holder["token"] != self._token:
            raise SamestepError(
                f"Another run has taken over {self._url}, so this one ends without a save."
            )

    def put(self, url: str, data: bytes | Path) -> None:
        """Writes bytes or a local file, and never over what a successor has written."""
        condition = self._condition(url)
        self.require_held()
        if isinstance(data, Path):
            self._fs.put_file(str(data), url, **condition)
        else:
            at_once = {"chunksize": _CHUNK_BYTES} if "s3" in self._fs.protocol else {}
            self._fs.pipe_file(url, data, **at_once, **condition)

    def release(self) -> None:
        if not self._thread:
            return
        self._released.set()
        self._thread.join()
        self._thread = None
        try:
            self.require_held()
            self._fs.rm_file(self._path)
        except PermissionError as error:
            notice(f"can't remove {self._path} ({stores.describe(error)}); it will expire.")
        except Exception:  # it is another run's by now, or it expires
            return
