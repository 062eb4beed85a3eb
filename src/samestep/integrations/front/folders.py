"""One run at a time in the folders where a framework saves."""

import os
import secrets
from typing import Any

from samestep.base.errors import SamestepError
from samestep.checkpoint import stores
from samestep.checkpoint.lock import Lease, Lock


class Folders:
    """Only the main process holds any."""

    def __init__(self) -> None:
        self._held: dict[str, Lock | Lease] = {}

    def claim(self, folder: str, timeout_s: float, file_system: Any) -> None:
        """For a URL, `file_system` is fsspec's."""
        if file_system is None:
            path = stores.place(folder)
            if (name := os.path.realpath(path)) not in self._held:
                self._held[name] = Lock(path, timeout_s)
        elif (name := folder.rstrip("/")) not in self._held:
            lease = Lease(file_system, name, secrets.token_hex(8))
            try:
                lease.acquire(timeout_s)
            except Exception as error:
                if not stores.is_failed_request(error):
                    raise
                raise SamestepError(
                    f"Can't use {name}: {stores.describe(error)}. Check that the bucket exists, "
                    "the keys and the endpoint."
                ) from None
            self._held[name] = lease

    def lease_for(self, url: str) -> Lease | None:
        found = (each for name, each in self._held.items() if url.startswith(f"{name}/"))
        return next((each for each in found if isinstance(each, Lease)), None)

    def require_held(self) -> None:
        for each in self._held.values():
            each.require_held()

    def release(self) -> None:
        """It leaves no file, since scripts take a folder that isn't empty for a used one."""
        while self._held:
            if isinstance(held := self._held.popitem()[1], Lock):
                held.remove()
            held.release()
