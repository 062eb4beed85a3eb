"""Mends the C++ device guard that torch gives to a device written in Python.

Python can override only the guard's `type`, so other methods are replaced in a copy of its
virtual table. Unmended, it counts one device, takes "sim" for "sim:0" in `Tensor.to`, and aborts
the process when a backward hook raises, by calling Python while the exception is pending.
"""

import ctypes
import functools
import re
from pathlib import Path

import torch

_TYPE = torch._C._autograd.DeviceType.PrivateUse1
_TORCH = Path(torch.__file__).parent
_HEADER = "include/c10/core/impl/DeviceGuardImplInterface.h"
_WORDS = ctypes.POINTER(ctypes.c_void_p)
_PREFIX_SLOTS = 2  # The offset to the top and the type's information.


class Guard(torch._C._acc.DeviceGuard):
    # No Python function: a signal handler could raise in it, and C++ calls it from `noexcept`.
    type_ = staticmethod(functools.partial(getattr, type(_TYPE), _TYPE.name))

    def mend(self, count, current):
        """Call it once torch has the guard. `current.code` is the thread's device, as `code`."""
        # conda has the libraries and their headers in its prefix, and links to the former.
        library = next(_TORCH.glob("lib/libc10.*")).resolve()
        header = (library.parents[1] / _HEADER).read_text()
        methods = re.findall(r"^  virtual [^(]*?([~\w]+)\(", header, re.MULTILINE)
        c10 = ctypes.CDLL(str(library))
        registry = "_ZN3c104impl26device_guard_impl_registryE"
        guards = (ctypes.POINTER(_WORDS) * (int(_TYPE) + 1)).in_dll(c10, registry)
        own, cpu = guards[int(_TYPE)], guards[0]
        slots = own[0][-_PREFIX_SLOTS : len(methods) + 1]  # The destructor takes two.
        self._callbacks = {
            "deviceCount": ctypes.CFUNCTYPE(ctypes.c_int8)(functools.partial(int, count)),
            "getDevice": ctypes.CFUNCTYPE(ctypes.c_uint16)(
                functools.partial(getattr, current, "code")
            ),
        }
        for name, callback in self._callbacks.items():
            slots[_PREFIX_SLOTS + methods.index(name)] = ctypes.cast(callback, ctypes.c_void_p)
        # This is the one that runs during unwinding. The CPU's does nothing, and needs no Python.
        exchange = methods.index("exchangeStream")
        slots[_PREFIX_SLOTS + exchange] = cpu[0][exchange]
        self._table = (ctypes.c_void_p * len(slots))(*slots)
        start = ctypes.addressof(self._table) + _PREFIX_SLOTS * ctypes.sizeof(ctypes.c_void_p)
        own[0] = ctypes.cast(start, _WORDS)


def code(index):
    """The two bytes of a `c10::Device`."""
    return index << 8 | int(_TYPE)
