"""The files that carry a call to the launched processes, and its result back."""

import linecache
import marshal
import pickle
import sys
from collections.abc import Callable
from pathlib import Path
from types import CodeType
from typing import IO, Any

import cloudpickle

Call = Callable[[], Any]


class Parcel:
    """Each side makes one on the same folder, which must be private since it holds pickles.

    Classes that went out by value come back as their numbers. Otherwise cloudpickle would replace
    the methods of the caller's classes by copies, which no longer see the caller's globals.
    """

    def __init__(self, folder: Path) -> None:
        self._call, self._result = folder / "call.pickle", folder / "result.pickle"
        self._classes: list[type] = []
        # The caller holds a lock on this file for as long as it waits.
        self.lifeline = folder / "lifeline"

    def write_call(self, call: Call) -> None:
        # A notebook's cells are in no file, and a report quotes their lines.
        cells = {
            name: entry
            for name, entry in list(linecache.cache.items())
            if len(entry) == 4 and entry[1] is None
        }
        with self._call.open("wb") as file:
            pickler = _CallPickler(file)
            pickler.dump(call)
            self._classes = list(pickler.classes)
            pickler.dump((self._classes, cells))

    def read_call(self) -> Call:
        with self._call.open("rb") as file:
            unpickler = pickle.Unpickler(file)
            call: Call = unpickler.load()
            self._classes, cells = unpickler.load()
        linecache.cache.update(cells)
        return call

    def write_result(self, result: object) -> None:
        with self._result.open("wb") as file:
            _ResultPickler(file, self._classes).dump(result)

    def read_result(self) -> Any:
        if not self._result.exists():  # the function left by sys.exit(0)
            return None
        with self._result.open("rb") as file:
            return _ResultUnpickler(file, self._classes).load()


class _CallPickler(cloudpickle.Pickler):  # type: ignore[misc]
    def __init__(self, file: IO[bytes]) -> None:
        super().__init__(file)
        self.classes: list[type] = []

    def reducer_override(self, value: object) -> Any:
        if isinstance(value, CodeType):
            # cloudpickle would drop the file's name, which a report needs.
            return marshal.loads, (marshal.dumps(value),)
        reduced = super().reducer_override(value)
        if isinstance(value, type) and reduced is not NotImplemented:
            self.classes.append(value)
        return reduced


class _ResultPickler(cloudpickle.Pickler):  # type: ignore[misc]
    def __init__(self, file: IO[bytes], classes: list[type]) -> None:
        super().__init__(file)
        self._numbers = {id(each): number for number, each in enumerate(classes)}

    def persistent_id(self, value: object) -> int | None:
        return self._numbers.get(id(value))

    def reducer_override(self, value: Any) -> Any:
        # All of a larger buffer would go with each view of it.
        torch = sys.modules.get("torch")
        dense = torch and type(value) is torch.Tensor and value.layout == torch.strided
        if dense and value.untyped_storage().nbytes() > value.nbytes:
            own = value.detach().clone().requires_grad_(value.requires_grad)
            return own.__reduce_ex__(self.proto)
        return super().reducer_override(value)


class _ResultUnpickler(pickle.Unpickler):
    def __init__(self, file: IO[bytes], classes: list[type]) -> None:
        super().__init__(file)
        self._classes = classes

    def persistent_load(self, number: int) -> type:
        return self._classes[number]
