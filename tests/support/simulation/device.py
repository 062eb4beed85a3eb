"""The module `torch.sim`, which mirrors `torch.cuda`, and what the host waits for and launches.

Kernels run at once, so only the host's view is asynchronous: a non-blocking copy to the host is
held back until the host has learnt, as it would have to from CUDA, that the copy is over.
"""

import contextlib
import itertools
import os
import sys
import threading
import types
import uuid
from collections import deque
from dataclasses import dataclass, field

import torch
from torch.utils.backend_registration import _setup_privateuseone_for_python_backend

from . import guard, memory


@dataclass(eq=False)
class Counts:
    waits: list[str] = field(default_factory=list)
    launches: list[str] = field(default_factory=list)
    bytes_to_host: int = 0


class _Current(threading.local):
    # Defaults of the class, so that C++ runs no Python code when it reads `code` in a new thread.
    index, code, streams = 0, guard.code(0), types.MappingProxyType({})


default_generators = []
stalled = threading.Event()
_initialized = True  # Without it, activation checkpointing doesn't restore the generator.
_current = _Current()
_default_streams = []
_lock = threading.RLock()
_counters = []
_ticks = itertools.count(1)
_held_back = deque()


def register():
    count = int(os.environ.get("SIMULATED_DEVICES", "1"))
    default_generators.extend(torch.Generator() for _ in range(count))
    own_guard = guard.Guard()
    _setup_privateuseone_for_python_backend("sim", sys.modules[__name__], device_guard=own_guard)
    own_guard.mend(count, _current)
    _default_streams.extend(Stream(index) for index in range(count))


@contextlib.contextmanager
def counting():
    """Counts what all threads do on the device."""
    counts = Counts()
    with _lock:
        _counters.append(counts)
    try:
        yield counts
    finally:
        with _lock:
            _counters.remove(counts)


def stall():
    """Imitates a kernel that never ends."""
    stalled.set()


def launch(name, bytes_to_host=0):
    with _lock:
        for counts in _counters:
            counts.launches.append(name)
            counts.bytes_to_host += bytes_to_host


def wait(name, until=None):
    """The host waits for all that was launched, or for all that came before the tick `until`."""
    with _lock:
        for counts in _counters:
            counts.waits.append(name)
    if stalled.is_set():
        threading.Event().wait()
    _deliver(next(_ticks) if until is None else until)


def hold_back(destination, source):
    """Starts a non-blocking copy to the host."""
    # `data` has a version counter of its own, and the copy has been counted in the other already.
    destination = destination.data
    values = torch.empty_like(destination).copy_(source)
    with _lock:
        memory.poison(destination)
        _held_back.append((next(_ticks), destination, values))


def _deliver(until):
    with _lock:
        while _held_back and _held_back[0][0] < until:
            _, destination, values = _held_back.popleft()
            with torch.inference_mode():
                destination.copy_(values)


def resolve(where=None):
    """The indexed device for an index, a name, a device or None."""
    index = where if where is None or isinstance(where, int) else torch.device(where).index
    index = _current.index if index is None else index
    if not 0 <= index < device_count():
        raise RuntimeError(f"invalid device ordinal {index}: SIMULATED_DEVICES={device_count()}")
    return torch.device("sim", index)


# The rest has the names and meanings of torch.cuda.


def is_available():
    return True


def is_initialized():
    return True


def init():
    pass


def _is_in_bad_fork():
    return False


def get_amp_supported_dtype():
    return [torch.float16, torch.bfloat16]


def device_count():
    return len(default_generators)


def current_device():
    return _current.index


def set_device(device):
    _current.index = resolve(device).index
    _current.code = guard.code(_current.index)


@contextlib.contextmanager
def device(device):
    before = _current.index
    set_device(device)
    try:
        yield
    finally:
        set_device(before)


def get_device_name(device=None):
    return "Simulated device"


def get_device_properties(device=None):
    place = f"{os.environ.get('SIMULATED_HOST', '')}/{resolve(device).index}"
    return types.SimpleNamespace(name=get_device_name(), uuid=uuid.uuid5(uuid.NAMESPACE_OID, place))


def manual_seed(seed):
    default_generators[_current.index].manual_seed(seed)


def manual_seed_all(seed):
    for generator in default_generators:
        generator.manual_seed(seed)


def get_rng_state(device="sim"):
    return default_generators[resolve(device).index].get_state()


def set_rng_state(new_state, device="sim"):
    default_generators[resolve(device).index].set_state(new_state)


def memory_reserved(device=None):
    return 0


def max_memory_allocated(device=None):
    return 0


def reset_peak_memory_stats(device=None):
    pass


def synchronize(device=None):
    wait("synchronize")


class Event:
    def __init__(self, enable_timing=False, blocking=False):
        self._tick, self._stuck = 0, False

    def record(self, stream=None):
        self._tick, self._stuck = next(_ticks), stalled.is_set()

    def wait(self, stream=None):
        pass

    def query(self):
        if not self._stuck:
            _deliver(self._tick)
        return not self._stuck

    def synchronize(self):
        wait("Event.synchronize", self._tick)


class Stream:
    def __init__(self, device=None, priority=0):
        self.device = resolve(device)

    def wait_stream(self, stream):
        pass

    def wait_event(self, event):
        pass

    def record_event(self, event=None):
        event = event or Event()
        event.record(self)
        return event

    def query(self):
        return self.record_event().query()

    def synchronize(self):
        wait("Stream.synchronize")


def default_stream(device=None):
    return _default_streams[resolve(device).index]


def current_stream(device=None):
    return _current.streams.get(resolve(device), default_stream(device))


@contextlib.contextmanager
def stream(stream):
    if stream is None:
        yield
        return
    before = _current.streams
    _current.streams = {**before, stream.device: stream}
    try:
        with device(stream.device):
            yield
    finally:
        _current.streams = before
