"""What a run in an object store has in place of a lock, and of files that grow."""

import contextlib
import json
import os
import secrets
import shutil
import socket
import threading
import time
from pathlib import Path
from typing import Any

from samestep.checkpoint import stores
from samestep.comm.connect import host_name
from samestep.comm.placement import is_alive
from samestep.errors import SamestepError, notice

LEASE = ".lease"
_BEAT_EVERY_S = 2.0
_OWN = "checkpoints/", "constants/", "set-aside/step-"


class Lease:
    """An object that its holder rewrites every few seconds. One that stands still is taken over.

    No two clocks are compared: a newcomer watches the object for itself.
    """

    def __init__(self, store: Path, timeout_s: float) -> None:
        self._store, self._path, self._token = store, store / LEASE, secrets.token_hex(8)
        self._fs = stores.file_system(store)
        self._released, self._beats = threading.Event(), 0
        self._acquire(max(timeout_s, 2 * _BEAT_EVERY_S))
        self._thread = threading.Thread(target=self._keep, name="samestep lease", daemon=True)
        self._thread.start()

    def _read(self) -> dict[str, Any] | None:
        """In one request: a file object makes two, and fails if the object changes in between."""
        try:
            found: dict[str, Any] = json.loads(self._fs.cat_file(str(self._path)))
        except FileNotFoundError:
            return None
        return found

    def _write(self, mode: str = "overwrite") -> None:
        self._beats += 1
        own = {"token": self._token, "beats": self._beats, "pid": os.getpid(), "host": host_name()}
        own["name"] = f"pid {os.getpid()} on {socket.gethostname()}"
        self._fs.pipe_file(str(self._path), json.dumps(own).encode(), mode=mode)

    def _acquire(self, patience_s: float) -> None:
        first, began = self._read(), time.monotonic()
        while first and not (first["host"] == host_name() and not is_alive(first["pid"])):
            if (waited_s := time.monotonic() - began) > patience_s:
                notice(f"taking over {self._store}, since {first['name']} seems to be dead.")
                break
            time.sleep(_BEAT_EVERY_S / 4)
            if (now := self._read()) and now != first:
                raise self._in_use(now)
            if now and waited_s < 2 * _BEAT_EVERY_S < time.monotonic() - began:
                notice(
                    f"{now['name']} holds {self._store} and is silent; waiting {patience_s:.0f} s."
                )
            first = now
        # Of two that create it, the store refuses one. Of two that take over, the later one stays.
        with contextlib.suppress(FileExistsError):
            self._write("overwrite" if first else "create")
        if (holder := self._read()) and holder["token"] != self._token:
            raise self._in_use(holder)

    def _in_use(self, holder: dict[str, Any]) -> SamestepError:
        return SamestepError(
            f"Another run ({holder['name']}) is using {self._store}. Wait for it, stop it, or use "
            "another name."
        )

    def _keep(self) -> None:
        while not self._released.wait(_BEAT_EVERY_S):
            with contextlib.suppress(Exception):  # the next save says what is wrong
                self.require_held()
                self._write()

    def require_held(self) -> None:
        if (holder := self._read()) is None or holder["token"] != self._token:
            raise SamestepError(
                f"Another run has taken over {self._store}, so this one ends without a save."
            )

    def release(self) -> None:
        self._released.set()
        self._thread.join()
        with contextlib.suppress(Exception):  # then it expires
            self.require_held()
            self._path.unlink()


class Mirror:
    """The run's rows, logs and pictures are written to a local folder, and uploaded from there."""

    def __init__(self, store: Path, local: Path) -> None:
        self._store, self._local = store, local
        self._sent: dict[str, tuple[int, int]] = {}

    def _signs(self) -> dict[str, tuple[int, int]]:
        found = {}
        for path in self._local.rglob("*"):
            with contextlib.suppress(FileNotFoundError):
                if path.is_file() and not path.name.startswith(".") and path.suffix != ".partial":
                    status = path.stat()
                    found[path.relative_to(self._local).as_posix()] = (
                        status.st_size,
                        status.st_mtime_ns,
                    )
        return found

    def download(self) -> None:
        shutil.rmtree(self._local, ignore_errors=True)
        self._local.mkdir(parents=True, exist_ok=True)
        for path in stores.files_under(self._store):
            name = str(path)[len(str(self._store)) :].lstrip("/")
            if not name.startswith((*_OWN, LEASE)) and ".." not in name.split("/"):
                (self._local / name).parent.mkdir(parents=True, exist_ok=True)
                stores.file_system(path).get_file(str(path), str(self._local / name))
        self._sent = self._signs()

    def upload(self) -> None:
        """Each file whole or not at all, since an object appears only when it is closed."""
        for name, sign in self._signs().items():
            if self._sent.get(name) != sign:
                with (
                    (self._local / name).open("rb") as source,
                    (self._store / name).open("wb") as target,
                ):
                    shutil.copyfileobj(source, target)
                self._sent[name] = sign
