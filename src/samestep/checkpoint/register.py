"""Who is left after each loss: small files in the run's folder, each of which is written once.

They are never removed, since a host may wake long after it was given up, and must find that out.
"""

import json
import os
import secrets
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import Any

from samestep.base import limits
from samestep.base.errors import SamestepError
from samestep.checkpoint import stores
from samestep.checkpoint.directory import RunDirectory
from samestep.checkpoint.lock import MEMBERS


class Register:
    def __init__(self, store: Path, require_own: Callable[[], object], token: str) -> None:
        """`require_own` raises if the folder has passed to another start of the run."""
        self._folder, self._token, self._require_own = store / MEMBERS, token, require_own

    def _path(self, generation: int) -> Path:
        return self._folder / f"{self._token}-{generation}.json"

    def read(self, generation: int) -> dict[str, Any] | None:
        path = self._path(generation)
        try:
            if stores.is_remote(path):
                stores.file_system(path).invalidate_cache(str(self._folder))
            else:
                os.listdir(self._folder)  # makes NFS look again
            found: dict[str, Any] = limits.parse_json(path.read_bytes(), path.name)
        except FileNotFoundError:
            return None
        return found

    def write_once(self, generation: int, value: dict[str, Any]) -> dict[str, Any] | None:
        """It gives what holds: `value`, or what another process wrote first."""
        path, data = self._path(generation), json.dumps(value).encode()
        if found := self.read(generation):
            return found
        self._require_own()
        with suppress(FileExistsError):
            if stores.is_remote(path):
                stores.file_system(path).pipe_file(str(path), data, mode="create")
            else:
                self._folder.mkdir(exist_ok=True)
                (draft := self._folder / f".{secrets.token_hex(8)}").write_bytes(data)
                try:
                    os.link(draft, path)  # it appears whole, and only one link succeeds, on NFS too
                finally:
                    draft.unlink()
        return self.read(generation)


def register_in(directory: RunDirectory | None, is_one_host: bool) -> Callable[[str], Register]:
    """What makes the register for a start's token. On one host the launcher's folder will do."""
    if directory:
        return partial(Register, directory.store, directory.require_own)
    if is_one_host and (marks := os.environ.get("SAMESTEP_ENDED")):
        return partial(Register, Path(marks), bool)
    raise SamestepError(
        "With --min-processes, hosts agree through the run's folder on who is left. Give Run one "
        "that all hosts share, as in samestep.Run('runs/name')."
    )
