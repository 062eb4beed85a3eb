"""Tells the script's own writes to files from all others, and lets a listener redirect them.

An audit hook could only watch, can't be taken out again, and would slow every call of `id`.
"""

import contextlib
import functools
import io
import os
import shutil
import sys
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import IO, Any, Protocol

from samestep.base import patches, sites

# These write what the script tells them to. Other libraries keep caches and logs of their own.
_WRITERS = (
    *("pathlib", "shutil", "zipfile", "contextlib", "numpy", "pandas", "PIL", "matplotlib"),
    *("torch.serialization", "torch.utils._contextlib", "torchvision.utils", "safetensors"),
    *("transformers.modeling_utils", __name__),
)
_PREFIXES = tuple(f"{name}." for name in _WRITERS)


class Listener(Protocol):
    def is_on_the_way(self) -> bool: ...

    def guards(self, path: str) -> bool:
        """Whether it takes libraries' writes to `path` too."""

    def destination(self, path: Path, appends: bool) -> Path: ...

    def removed(self, path: Path) -> Path: ...

    def hold(self, handle: IO[Any], path: Path) -> None: ...


class _Replacement:
    """Like a built-in function, it is pickled by name, and doesn't bind as a class's attribute."""

    def __init__(self, plain: Any, handler: Callable[..., Any], hooks: "_Hooks") -> None:
        functools.update_wrapper(self, plain)
        self._plain, self._handler, self._hooks = plain, handler, hooks

    def __call__(self, *arguments: Any, **options: Any) -> Any:
        if self._hooks.pid != os.getpid():
            return self._plain(*arguments, **options)
        return self._handler(self._plain, *arguments, **options)

    def __reduce__(self) -> str:
        return str(self._plain.__name__)


class _Hooks:
    def __init__(self, listener: Listener) -> None:
        self._listener = listener
        self.pid: int | None = os.getpid()  # not in a loader's worker, nor after the run's end

    def _file(self, file: object, follow: bool = True) -> Path | None:
        if not isinstance(file, str | bytes | os.PathLike):
            return None
        name = os.path.abspath(os.fsdecode(file))
        is_users = all(f"{each}.".startswith(_PREFIXES) for each in _callers())
        return _plain_file(name, follow) if is_users or self._listener.guards(name) else None

    def open(self, plain: Any, /, file: Any, mode: Any = "r", *others: Any, **options: Any) -> Any:
        letters = set(mode) if isinstance(mode, str) else set()
        # A binary file that is also read may be mapped, and a map can't be pointed elsewhere.
        if letters.isdisjoint("wax") or letters >= {"b", "+"} or "opener" in options:
            return plain(file, mode, *others, **options)
        if not (path := self._file(file)):
            if self._listener.is_on_the_way() and _callers()[:1] == ["logging"]:
                mode = mode.replace("w", "a")
            return plain(file, mode, *others, **options)
        if (target := self._listener.destination(path, "a" in letters)) != path:
            options["opener"] = lambda _, flags: os.open(target, flags, 0o666)
        self._listener.hold(handle := plain(file, mode, *others, **options), path)
        return handle

    def save(self, plain: Any, /, *arguments: Any, **options: Any) -> Any:
        """`torch.save` and safetensors, which open the file in compiled code."""
        file = arguments[1] if len(arguments) > 1 else options.get("f")
        if (path := self._file(file)) and (to := self._listener.destination(path, False)) != path:
            if "f" in options:
                options["f"] = str(to)
            else:
                arguments = (arguments[0], str(to), *arguments[2:])
        return plain(*arguments, **options)

    def rename(self, plain: Any, /, src: Any, dst: Any, **options: Any) -> Any:
        old, new = self._file(src, follow=False), self._file(dst, follow=False)
        if options or not (old and new and os.path.isfile(old)):
            return plain(src, dst, **options)
        source, target = self._listener.removed(old), self._listener.destination(new, False)
        if (source, target) == (old, new):
            return plain(src, dst)
        if source.exists():
            shutil.move(source, target)
        else:
            shutil.copyfile(old, target)
        return None

    def remove(self, plain: Any, /, path: Any, **options: Any) -> Any:
        own = None if options else self._file(path, follow=False)
        if own and (stand_in := self._listener.removed(own)) != own:
            return stand_in.unlink(missing_ok=True)
        return plain(path, **options)


@contextlib.contextmanager
def reported_to(listener: Listener) -> Iterator[None]:
    hooks, made = _Hooks(listener), dict[Any, _Replacement]()
    handlers: dict[str, Callable[..., Any]] = {"open": hooks.open}
    handlers |= dict.fromkeys(["save", "serialize_file"], hooks.save)
    handlers |= dict.fromkeys(["rename", "replace"], hooks.rename)
    handlers |= dict.fromkeys(["remove", "unlink"], hooks.remove)
    with contextlib.ExitStack() as stack:
        stack.callback(setattr, hooks, "pid", None)
        for patch in patches.FILE_WRITERS:
            plain = {name: getattr(patch.owner, name) for name in patch.names}
            for name, each in plain.items():  # `io.open is open` still holds
                made.setdefault(each, _Replacement(each, handlers[name], hooks))
            stack.enter_context(patch.apply(*(made[each] for each in plain.values())))
        yield


def written_by(handle: IO[Any]) -> Path | None:
    """The file that `handle` writes, if it is a plain one that `open` has made from a name."""
    with contextlib.suppress(OSError, ValueError, AttributeError, TypeError):
        raw = getattr(getattr(handle, "buffer", handle), "raw", handle)
        if isinstance(raw, io.FileIO) and raw.writable() and not raw.readable():
            path = Path(os.path.realpath(os.fsdecode(handle.name)))
            if path.is_file() and os.path.samestat(path.stat(), os.fstat(raw.fileno())):
                return path
    return None


def is_printed_to(status: os.stat_result) -> bool:
    for stream in (1, 2, sys.stdout, sys.stderr):
        with contextlib.suppress(OSError, ValueError, AttributeError):
            descriptor = stream if isinstance(stream, int) else stream.fileno()
            if os.path.samestat(status, os.fstat(descriptor)):
                return True
    return False


def _plain_file(name: str, follow: bool) -> Path | None:
    if name.startswith(("/dev/", "/proc/", "/sys/")) and not name.startswith("/dev/shm/"):
        return None
    if (os.path.exists(name) and not os.path.isfile(name)) or (not follow and os.path.islink(name)):
        return None
    return Path(os.path.realpath(name))


def _callers() -> list[str]:
    """The modules between the call of a replacement and the script's own line."""
    frame: Any = sys._getframe()
    while frame.f_code is not _Replacement.__call__.__code__:
        frame = frame.f_back
    names: list[str] = []
    while frame := frame.f_back:
        file = frame.f_code.co_filename
        is_installed = "-packages" in file or file.startswith(sites.PACKAGE)
        # cloudpickle gives that name to a function which `samestep.launch` has sent.
        if file == "<dynamic-code>" or (sites.is_users(file) and not is_installed):
            return names
        names.append(str(frame.f_globals.get("__name__")))
    return [*names, "a library's thread"]
