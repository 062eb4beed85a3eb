"""Read pickles of plain values and integer arrays, and run nothing that they name.

Even numpy's constructors are kept out of a pickle's reach, since they can make an array of
object pointers from raw bytes. Stand-ins take their arguments instead.
"""

import io
import pickle
import re
from typing import Any

import numpy as np
import numpy.typing as npt


def unpickle(data: bytes) -> dict[str, Any]:
    """Read a pickled dict. Malformed input can raise nearly any exception, as in `pickle`."""
    content = _Unpickler(io.BytesIO(data), encoding="latin1").load()
    return {
        as_text(key): value.array if isinstance(value, _Array) else value
        for key, value in content.items()
    }


def as_text(value: str | bytes) -> str:
    """Python 2's strings come back as either type, once someone has saved them again."""
    return value.decode("latin1") if isinstance(value, bytes) else str(value)


class _Dtype:
    def __init__(self, code: str, *_: object) -> None:
        if not re.fullmatch("[iu][1248]", code):
            raise pickle.UnpicklingError(f"it holds an array of {code!r}, not of integers")
        self.dtype = np.dtype(code)

    def __setstate__(self, state: tuple[Any, ...]) -> None:
        self.dtype = self.dtype.newbyteorder(state[1])


class _Array:
    array: npt.NDArray[Any]

    def __init__(self, *_: object) -> None:
        pass

    def __setstate__(self, state: tuple[Any, ...]) -> None:
        _, shape, kind, is_fortran, raw = state
        flat = np.frombuffer(_as_bytes(raw), kind.dtype)
        self.array = flat.reshape(shape, order="F" if is_fortran else "C")


def _from_buffer(raw: bytes, kind: _Dtype, shape: tuple[int, ...], order: str) -> _Array:
    result = _Array()
    result.__setstate__((1, shape, kind, order == "F", raw))
    return result


def _as_bytes(value: str | bytes, *_: object) -> bytes:
    return value.encode("latin1") if isinstance(value, str) else value


_ALLOWED = {
    "_codecs.encode": _as_bytes,
    "numpy.dtype": _Dtype,
    "numpy.ndarray": _Array,
    "numpy.core.multiarray._reconstruct": _Array,
    "numpy.core.numeric._frombuffer": _from_buffer,
}


class _Unpickler(pickle.Unpickler):
    def find_class(self, module: str, name: str) -> Any:
        # numpy 2 renamed its core.
        allowed = _ALLOWED.get(f"{module.replace('numpy._core', 'numpy.core')}.{name}")
        if allowed is None:
            raise pickle.UnpicklingError(f"it asks for {module}.{name}, which is not allowed")
        return allowed
