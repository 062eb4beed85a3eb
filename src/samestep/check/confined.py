"""A script's `Run` in any trial: in a scratch folder, with short passes and an early end."""

import functools
import json
import os
import sys
from pathlib import Path
from typing import Any, NoReturn

from torch import nn

from samestep.base import errors, patches
from samestep.base.digests import digest, entries_of
from samestep.check.trials import Orders
from samestep.comm.communicator import END
from samestep.position.loader import Loader, shorten
from samestep.run import Run


def read_orders() -> Orders:
    return Orders(*json.loads(os.environ["SAMESTEP_CHECK"]))


# A script may make several runs, one after the other.
_runs: list["ConfinedRun"] = []
_folders: dict[str, int] = {}


class ConfinedRun(Run):
    def __init__(self, dir: str | os.PathLike[str] | None = None, **options: Any) -> None:
        self._orders = orders = read_orders()
        options["lanes"] = orders.lanes or options.get("lanes")
        options["default_lanes"] = options.get("default_lanes") or orders.default_lanes
        options["resume"] = None
        if dir is not None:
            number = _folders.setdefault(os.path.abspath(dir), len(_folders))
            dir = Path(orders.folder, f"run {number}")
        super().__init__(dir, **options)
        _spare_saved_weights(Path(orders.folder))
        self._first_call = _runs[-1]._call if _runs else 0
        _runs.append(self)
        self.cleanup.callback(self._write_notices)
        self._write(kind="start", call=self._call, lanes=self.lanes, has_folder=dir is not None)

    @property
    def _call(self) -> int:
        return self._first_call + self.position.calls

    def loader(self, dataset: Any, batch_size: int | None = None, **options: Any) -> Loader:
        return self._shortened(super().loader(dataset, batch_size, **options))

    def stream(self, tokens: Any, rows: int, block: int) -> Loader:
        return self._shortened(super().stream(tokens, rows, block))

    def hand_over(self, lanes: int | None) -> tuple[int, Path | None, int | None]:
        super().hand_over(lanes)
        orders = self._orders
        self._write(kind="framework")
        self._write(kind="loader", is_shortened=orders.batches is not None)
        return (
            lanes or orders.default_lanes,
            Path(orders.folder, f"run {len(_runs)}"),
            orders.batches,
        )

    def _shortened(self, loader: Loader) -> Loader:
        self._write(kind="loader", is_shortened=shorten(loader, self._orders.batches))
        return loader

    def _write(self, **row: Any) -> None:
        name = f"{self.engine.comm.rank}-{os.getpid()}.jsonl"
        with Path(self._orders.folder, name).open("a") as file:
            file.write(json.dumps(row) + "\n")

    def _write_notices(self) -> None:
        for topic, text in errors.notices.items():
            self._write(kind="notice", topic=topic, text=text)

    def _models(self) -> dict[str, nn.Module]:
        return {k: v for k, v in self.engine.tracked.objects.items() if isinstance(v, nn.Module)}

    def _weights(self) -> dict[str, str]:
        return {
            f"{name}.{key}": digest({"": tensor})
            for name, model in self._models().items()
            for key, tensor in entries_of(model).items()
        }

    def _end_script(self) -> NoReturn:
        """Here none of its own code can write a file."""
        self.engine.comm.all_gather(END)
        self.cleanup.close()
        sys.stdout.flush()
        os._exit(0)


@functools.cache
def _spare_saved_weights(scratch: Path) -> None:
    """At an epoch's end many scripts save a model, which must not replace a trained one, or pass
    for one. A new file is written all the same, since the script may load it."""

    def diverted(save: Any) -> Any:
        def save_elsewhere(content: Any, f: Any, *others: Any, **options: Any) -> Any:
            path = Path(f).resolve() if isinstance(f, str | os.PathLike) else None
            if not path or path.is_relative_to(scratch.resolve()):
                return save(content, f, *others, **options)
            if path.is_file():
                return save(content, str(scratch / "spared"), *others, **options)
            found = save(content, f, *others, **options)
            if _runs and _runs[-1]._call and path.is_file():  # not a cache from above the loop
                _runs[-1]._write(kind="saved", path=str(path), at=path.stat().st_mtime_ns)
            return found

        return save_elsewhere

    for patch in (patches.TORCH_SAVE, patches.SAFETENSORS_SAVE):
        patch.apply(diverted(patch.original()))
