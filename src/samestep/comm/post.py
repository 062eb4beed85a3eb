"""Letters between any two processes, which never make the sender wait.

A letter goes over a stream socket: a Unix one within a host, and TCP between hosts. Within a host,
large data lies in shared memory, once for all its readers, and the letter says where.
"""

import contextlib
import mmap
import os
import secrets
import selectors
import socket
import struct
import time
from collections import defaultdict, deque
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from samestep.comm.barrier import Semaphore
from samestep.comm.shared import Arena

Bytes = NDArray[np.uint8]
# A channel, the number of a call on it, and a step of that call.
Key = tuple[int, int, int]

_HEADER = struct.Struct("<QQQQQq")
_IN_THE_STREAM = -1
_LARGEST_INLINE_BYTES = 1 << 14
# The part of the arena in which one process places its buffers.
_SHARE_BYTES = 1 << 42
_KEPT_S = 10.0
_CONNECT_LIMIT_S = 60.0


class Addresses(NamedTuple):
    """Where each rank listens. A caller has to show the token."""

    token: str
    # The ranks of each host.
    hosts: list[range]
    # By rank, an IP address and a port. One host has none.
    remote: list[tuple[str, int]]
    # By rank on this host, the name of a Unix socket.
    local: dict[int, bytes]


class Letter(NamedTuple):
    key: Key
    note: bytes
    # A letter's only reader may write to it.
    data: Bytes
    # To be called once the data is needed no more.
    release: Callable[[], object] | None


class _Buffer:
    """A page with a semaphore, to which each reader posts when it has done, and then the data."""

    def __init__(self, arena: Arena, offset: int, capacity: int) -> None:
        self.offset, self.readers, self.used_at = offset, 0, 0.0
        self.memory = arena.map(offset, mmap.PAGESIZE + capacity)
        self.data = np.frombuffer(self.memory, np.uint8, offset=mmap.PAGESIZE)
        self.returns = Semaphore(self.memory)

    def is_free(self) -> bool:
        while self.readers and not self.returns.try_wait():
            self.readers -= 1
        return not self.readers


def _capacity(size: int) -> int:
    return max(mmap.PAGESIZE, 1 << (size - 1).bit_length())


class _Buffers:
    """This process's buffers, which are used again, and its views of the others'."""

    def __init__(self, arena: Arena, local_rank: int) -> None:
        self._arena, self._next_offset = arena, local_rank * _SHARE_BYTES
        self._own: defaultdict[int, list[_Buffer]] = defaultdict(list)
        self._theirs: dict[int, _Buffer] = {}

    def place(self, data: Bytes, readers: int) -> int:
        capacity = _capacity(len(data))
        buffer = next(filter(_Buffer.is_free, self._own[capacity]), None)
        if buffer is None:
            buffer = _Buffer(self._arena, self._next_offset, capacity)
            buffer.returns.create()
            self._next_offset += len(buffer.memory)
            self._own[capacity].append(buffer)
        buffer.readers, buffer.used_at = readers, time.monotonic()
        buffer.data[: len(data)] = data
        return buffer.offset

    def find(self, offset: int, size: int) -> _Buffer:
        if offset not in self._theirs:
            self._theirs[offset] = _Buffer(self._arena, offset, _capacity(size))
        return self._theirs[offset]

    def trim(self) -> None:
        """Frees the pages of those that lie idle, as after the broadcast of a whole model."""
        for each in (each for buffers in self._own.values() for each in buffers):
            if 0 < each.used_at < time.monotonic() - _KEPT_S and each.is_free():
                each.used_at = 0.0
                each.memory.madvise(mmap.MADV_REMOVE, mmap.PAGESIZE)


class _Outgoing:
    def __init__(self, connection: socket.socket) -> None:
        self.connection, self.error = connection, ""
        self.queue: deque[memoryview] = deque()
        self.queued_bytes = self.sent_bytes = 0
        self.is_selected = False


class Receipt(NamedTuple):
    """For a letter that hasn't left yet. Until it has, its data must stay as it is."""

    line: _Outgoing
    end: int

    def has_left(self) -> bool:
        return self.line.sent_bytes >= self.end or bool(self.line.error)


class Post:
    """One thread uses it. Any other may `wake` that one."""

    def __init__(
        self, rank: int, addresses: Addresses, listeners: Sequence[socket.socket], arena: Arena
    ) -> None:
        self._addresses, self._token = addresses, addresses.token.encode()
        self._buffers = _Buffers(arena, sorted(addresses.local).index(rank))
        self.trim = self._buffers.trim
        self.moved_bytes = 0
        self._lines: dict[int, _Outgoing] = {}
        self._arrived: list[Letter] = []
        self._selector = selectors.DefaultSelector()
        for each in listeners:
            self._selector.register(each, selectors.EVENT_READ, partial(self._accept, each))
        bell, self._bell = os.pipe()
        os.set_blocking(self._bell, False)
        self._selector.register(bell, selectors.EVENT_READ, partial(os.read, bell, 4096))

    def wake(self) -> None:
        with contextlib.suppress(BlockingIOError):  # it has been rung often enough
            os.write(self._bell, b".")

    def failures(self) -> list[str]:
        """Letters to a process that can't be reached are dropped. The watchdog says why."""
        return [f"rank {rank}: {e.error}" for rank, e in list(self._lines.items()) if e.error]

    def send(self, ranks: Sequence[int], key: Key, note: bytes, data: Bytes) -> list[Receipt]:
        local = self._addresses.local
        readers = len(data) > _LARGEST_INLINE_BYTES and sum(each in local for each in ranks)
        shared = self._buffers.place(data, readers) if readers else _IN_THE_STREAM
        receipts = []
        for rank in ranks:
            offset = shared if rank in local else _IN_THE_STREAM
            header = _HEADER.pack(*key, len(note), len(data), offset)
            line = self._lines.get(rank) or self._connect(rank)
            if offset == _IN_THE_STREAM and len(data) > _LARGEST_INLINE_BYTES:
                self._queue(line, header, data.data, note)
            else:
                self._queue(line, b"".join((header, data.data if offset < 0 else b"", note)))
            if line.queue:
                receipts.append(Receipt(line, line.queued_bytes))
        return receipts

    def poll(self, limit_s: float) -> list[Letter]:
        """Waits for anything to happen, and gives the letters that have come whole."""
        for key, _ in self._selector.select(limit_s):
            key.data()
        arrived, self._arrived = self._arrived, []
        return arrived

    def _connect(self, rank: int) -> _Outgoing:
        name = self._addresses.local.get(rank)
        connection = socket.socket(socket.AF_UNIX if name else socket.AF_INET)
        line = self._lines[rank] = _Outgoing(connection)
        try:
            connection.settimeout(_CONNECT_LIMIT_S)
            connection.connect(name or self._addresses.remote[rank])
            connection.setblocking(False)
            if not name:
                connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        except OSError as error:
            line.error = str(error)
        self._queue(line, self._token)
        return line

    def _queue(self, line: _Outgoing, *pieces: bytes | memoryview) -> None:
        if not line.error:
            line.queue.extend(map(memoryview, pieces))
            line.queued_bytes += sum(map(len, pieces))
            self._write(line)

    def _write(self, line: _Outgoing) -> None:
        try:
            while line.queue:
                sent = line.connection.send(line.queue[0], socket.MSG_NOSIGNAL)
                line.sent_bytes += sent
                self.moved_bytes += sent
                if rest := line.queue.popleft()[sent:]:
                    line.queue.appendleft(rest)
                    break
        except BlockingIOError:
            pass  # the selector says when there is room
        except OSError as error:
            line.error = str(error)
            line.queue.clear()
        if line.queue and not line.is_selected:
            resume = partial(self._write, line)
            self._selector.register(line.connection, selectors.EVENT_WRITE, resume)
        elif line.is_selected and not line.queue:
            self._selector.unregister(line.connection)
        line.is_selected = bool(line.queue)

    def _accept(self, listener: socket.socket) -> None:
        with contextlib.suppress(ConnectionError):
            connection, _ = listener.accept()
            connection.setblocking(False)
            resume = partial(next, self._read(connection), None)
            self._selector.register(connection, selectors.EVENT_READ, resume)

    def _read(self, connection: socket.socket) -> Iterator[None]:
        """It yields whenever the socket has to bring more."""
        token, header = bytearray(len(self._token)), bytearray(_HEADER.size)
        with contextlib.suppress(ConnectionError, TimeoutError):
            yield from self._fill(connection, memoryview(token))
            while secrets.compare_digest(token, self._token):
                yield from self._fill(connection, memoryview(header))
                channel, number, step, noted, size, offset = _HEADER.unpack(header)
                inline = size if offset == _IN_THE_STREAM else 0
                body = np.empty(inline + noted, np.uint8)
                yield from self._fill(connection, body.data)
                data, release = body[:inline], None
                if offset != _IN_THE_STREAM:
                    buffer = self._buffers.find(offset, size)
                    data, release = buffer.data[:size], buffer.returns.post
                note = body[inline:].tobytes()
                self._arrived.append(Letter((channel, number, step), note, data, release))
                del body, data
                yield
        self._selector.unregister(connection)
        connection.close()

    def _fill(self, connection: socket.socket, rest: memoryview) -> Iterator[None]:
        while rest:
            try:
                count = connection.recv_into(rest)
            except BlockingIOError:
                yield
                continue
            if not count:
                raise ConnectionResetError
            self.moved_bytes += count
            rest = rest[count:]
