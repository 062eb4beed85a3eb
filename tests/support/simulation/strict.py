"""A process group that raises where NCCL would hang or compute garbage.

A call is one exchange with each peer, over a private gloo group: first a header, which both
sides check, then bytes. Each peer has a thread, so no exchange holds up one with another peer.
"""

import atexit
import collections
import contextlib
import functools
import json
import os
import queue
import threading
import time
import uuid
from concurrent import futures
from dataclasses import asdict, dataclass
from datetime import timedelta

import torch
import torch.distributed as dist

from . import device, memory

_DTYPES = {
    *(torch.bool, torch.uint8, torch.int8, torch.int32, torch.int64),
    *(torch.float16, torch.bfloat16, torch.float32, torch.float64),
    *(torch.float8_e4m3fn, torch.float8_e5m2),
}
_REDUCTIONS = {
    "SUM": torch.add,
    "AVG": torch.add,
    "PRODUCT": torch.mul,
    "MIN": torch.minimum,
    "MAX": torch.maximum,
}
_HEADER_BYTES = 4096
_CALL_TAG, _DESTROY_TAG, _UNUSED_TAG = range(3)
_FOREVER = timedelta(days=1)
_SUSPECT_AFTER_S = 0.5

_lock = threading.RLock()
_links = []
_sent = collections.Counter()
_failures = []
_stalled = threading.Event()


def register():
    # From 2.16 on torch attaches its flight recorder to a group's C++ backend, and this has none.
    os.environ["TORCH_FR_BUFFER_SIZE"] = "0"
    dist.Backend.register_backend("strict", StrictGroup, extended_api=True, devices=["sim"])
    atexit.register(_close_links)


def sent_bytes():
    """The payload that this process has sent so far, by global rank of the destination."""
    with _lock:
        return collections.Counter(_sent)


def fail_transfers(message):
    _failures.append(message)


def stall_transfers():
    _stalled.set()


def _close_links():
    for link in _links:
        link.close()


def _bytes(tensor):
    """A buffer's memory, as the bytes of a CPU tensor."""
    if tensor.device.type != "sim":
        raise ValueError(f"strict takes only sim tensors, but got one on {tensor.device}")
    if not tensor.is_contiguous():
        raise ValueError("Tensors must be contiguous")
    if tensor.dtype not in _DTYPES:
        raise TypeError(f"Input tensor data type is not supported for NCCL: {tensor.dtype}")
    flat = memory.on_host(tensor).as_strided([tensor.numel()], [1])
    return flat.view(torch.uint8)


def _empty(size=0):
    return torch.zeros(size, dtype=torch.uint8, device="cpu")


@dataclass
class _Header:
    """One process's side of an exchange. `calls` counts the pair's calls in each live group."""

    rank: int
    kind: str
    dtype: str
    sends: int
    receives: int
    uuid: str
    calls: dict[str, int]

    def __str__(self):
        return (
            f"rank {self.rank} called {self.kind} on {self.dtype}, sending {self.sends} bytes "
            f"and receiving {self.receives}"
        )

    def check_order(self, other):
        """Of two moments in one order of calls, one is ahead in no group."""
        leads = [count - other.calls.get(group, count) for group, count in self.calls.items()]
        if min(leads) < 0 < max(leads):
            raise dist.DistBackendError(
                f"Calls on shared groups came in a different order: {self}, while {other}"
            )

    def check(self, other, group):
        if any(count != other.calls.get(each, count) for each, count in self.calls.items()):
            raise dist.DistBackendError(
                f"Calls on shared groups came in a different order: {self}, and {other}, "
                "after different calls on another group"
            )
        kind = {"send": "recv", "recv": "send"}.get(self.kind, self.kind)
        expected = kind, self.dtype, self.receives, self.sends
        if (other.kind, other.dtype, other.sends, other.receives) != expected:
            raise dist.DistBackendError(
                f"Mismatch in call {self.calls[group]} of a group: {self}, but {other}"
            )


class _Link:
    """One group's connection to one peer. Only its thread waits inside gloo."""

    def __init__(self, gloo, group, peer, global_rank):
        self.group, self.global_rank, self.calls, self.live = group, global_rank, 0, True
        self._gloo, self._peer = gloo, peer
        self._jobs, self._busy = queue.SimpleQueue(), threading.Lock()
        threading.Thread(target=self._serve, name="strict", daemon=True).start()

    def submit(self, future, job, *arguments):
        self._jobs.put((future, functools.partial(job, *arguments)))

    def _serve(self):
        while True:
            future, job = self._jobs.get()
            with self._busy:
                try:
                    future.set_result(job())
                except RuntimeError as error:
                    future.set_exception(error)

    def swap(self, outgoing, size, tag=_CALL_TAG):
        incoming = _empty(size)
        works = [self._gloo.recv([incoming], self._peer, tag)] if size else []
        works += [self._gloo.send([outgoing], self._peer, tag)] if len(outgoing) else []
        for work in works:
            work.wait(_FOREVER)
        return incoming

    def exchange(self, header, payload):
        text = bytearray(json.dumps(asdict(header)).encode().ljust(_HEADER_BYTES))
        answer = self.swap(torch.frombuffer(text, dtype=torch.uint8), _HEADER_BYTES)
        other = _Header(**json.loads(answer.numpy().tobytes()))
        header.check(other, self.group)
        return other, self.swap(payload, header.receives)

    def close(self):
        """Parks the thread: one that leaves gloo while Python is finalizing aborts the process."""
        while not self._busy.acquire(timeout=0.01):
            # Gloo has no abort, but a timeout closes its connections.
            with contextlib.suppress(RuntimeError):
                work = self._gloo.recv([_empty(1)], self._peer, _UNUSED_TAG)
                work.wait(timedelta(milliseconds=1))


class _Work(dist.Work):
    def __init__(self, group, exchanges, finish, tensors, failure):
        super().__init__()
        self._group, self._exchanges, self._finish = group, exchanges, finish
        self._tensors, self._failure = tensors, failure
        self._started_s = time.monotonic()

    def _poll(self, timeout_s):
        """Whether the call is over. Raises if it has failed."""
        if self._failure is not None:
            raise dist.DistBackendError(self._failure)
        done, pending = futures.wait(self._exchanges, timeout_s, futures.FIRST_EXCEPTION)
        for future in done:
            if error := future.exception():
                raise dist.DistBackendError(str(error)) from error
        if pending and self._group.aborted.is_set():
            raise dist.DistBackendError("The communicator was aborted")
        if time.monotonic() - self._started_s > _SUSPECT_AFTER_S:
            for future in pending:
                self._group.check_deadlock(*self._exchanges[future])
        return not pending

    def is_completed(self):
        try:
            return self._poll(0)
        except dist.DistBackendError:
            return True  # `wait` raises it.

    def wait(self, timeout=None):
        limit_s = (timeout or self._group.timeout).total_seconds()
        deadline_s = time.monotonic() + limit_s
        while not self._poll(max(0, min(0.05, deadline_s - time.monotonic()))):
            if time.monotonic() >= deadline_s:
                raise RuntimeError(f"The call timed out after {limit_s} s")
        if self._finish:
            self._finish()
            self._finish = None
        return True

    def result(self):
        return self._tensors

    def get_future(self):
        # NCCL's future is complete at once too, and what follows it waits on the stream.
        self.wait()
        future = torch.futures.Future()
        future.set_result(self._tensors)
        return future


class StrictGroup(dist.ProcessGroup):
    def __init__(self, options, backend_options):
        rank, size, store = options.group_rank, options.group_size, options.store
        super().__init__(rank, size)
        self.timeout, self.aborted = options.timeout, threading.Event()
        self._ranks = options.global_ranks_in_group or list(range(size))
        self._store = store
        while isinstance(self._store, dist.PrefixStore):
            self._store = self._store.underlying_store
        # Torch's names for groups start again with each default group.
        self._id = store.compare_set("id", "", uuid.uuid4().hex[:8]).decode()
        gloo = dist.ProcessGroupGloo(store, rank, size, self.timeout)
        self._links = {
            peer: _Link(gloo, self._id, peer, self._ranks[peer])
            for peer in range(size)
            if peer != rank
        }
        with _lock:
            _links.extend(self._links.values())

    def getBackendName(self):
        return "strict"

    # C++ keeps a group's name and description in its backends, and this group has none.

    def setGroupName(self, name):
        self._name = name

    def getGroupName(self):
        return self._name

    def setGroupDesc(self, description):
        self._description = description

    def getGroupDesc(self):
        return self._description

    @property
    def _device_types(self):
        return [torch.device("sim")]

    def _call(self, kind, tensors, sends, receives, combine=None):
        """Issues a call. `sends` and `receives` give bytes by rank, this process's included.

        `combine` takes what each rank sent, and by default each part goes to its buffer.
        """
        me = self.rank()
        if self.aborted.is_set():
            raise dist.DistBackendError("The communicator was aborted")
        if len({(each.dtype, each.device) for each in tensors}) > 1:
            raise TypeError(f"The tensors of {kind} must have one dtype and one device")
        if me in sends and len(sends[me]) != len(receives[me]):
            raise ValueError(f"{kind} sends to its own rank another size than it receives")
        dtype, where = (str(tensors[0].dtype), tensors[0].device) if tensors else ("nothing", None)
        own_uuid = str(device.get_device_properties(where).uuid)
        device.launch(kind.partition("(")[0])
        payloads = {peer: buffer.clone() for peer, buffer in sends.items()}
        for buffer in receives.values():
            memory.poison(buffer)
        # Taken after the poison, since a call in place sends from the buffer that it receives in.
        untouched = {peer: buffer.clone() for peer, buffer in sends.items()}
        failure = _failures[-1] if _failures else None
        stuck = _stalled.is_set() or device.stalled.is_set()
        # A call that is stuck needs something to wait for even if it has no peer.
        exchanges, answers = {futures.Future(): (None, None)} if stuck else {}, {}
        with _lock:
            for peer in sorted({*sends, *receives} - {me}):
                link, payload = self._links[peer], payloads.get(peer, _empty())
                link.calls += 1
                shared = [each for each in _links if each.global_rank == link.global_rank]
                calls = {each.group: each.calls for each in shared if each.live}
                sizes = len(payload), len(receives.get(peer, ()))
                header = _Header(self._ranks[me], kind, dtype, *sizes, own_uuid, calls)
                if not stuck and failure is None:
                    answers[peer] = futures.Future()
                    exchanges[answers[peer]] = header, link.global_rank
                    link.submit(answers[peer], link.exchange, header, payload)
                    _sent.update({link.global_rank: len(payload)} if len(payload) else {})

        def finish():
            owners, parts = {own_uuid: self._ranks[me]}, {me: payloads.get(me)}
            for peer, answer in answers.items():
                other, parts[peer] = answer.result()
                if owners.setdefault(other.uuid, other.rank) != other.rank:
                    raise dist.DistBackendError(
                        f"Duplicate GPU detected: rank {owners[other.uuid]} and rank "
                        f"{other.rank} are both on device {other.uuid}"
                    )
            if not all(torch.equal(sends[peer], untouched[peer]) for peer in sends):
                raise dist.DistBackendError(f"The send buffer of {kind} changed before wait()")
            with torch.inference_mode():
                if combine:
                    combine([parts[peer] for peer in sorted(parts)])
                else:
                    for peer, buffer in receives.items():
                        buffer.copy_(parts[peer])

        return _Work(self, exchanges, finish, tensors, failure)

    def check_deadlock(self, header, peer):
        """Two processes that wait in different groups see no header, so they meet in the store."""
        if header is None or len(header.calls) < 2:
            return
        self._store.set(f"strict/{header.rank}/{peer}", json.dumps(asdict(header)))
        if self._store.check([key := f"strict/{peer}/{header.rank}"]):
            header.check_order(_Header(**json.loads(self._store.get(key))))

    def _everyone(self, buffer):
        return dict.fromkeys(range(self.size()), buffer)

    def _split(self, tensor, sizes):
        if not sizes and len(tensor) % self.size():
            raise ValueError("Tensor's dim 0 does not divide equally across group size")
        sizes = sizes or [len(tensor) // self.size()] * self.size()
        if len(sizes) != self.size() or sum(sizes) != len(tensor):
            raise ValueError(f"Split sizes {sizes} don't match the group and dim 0, {len(tensor)}")
        row_bytes = tensor.shape[1:].numel() * tensor.element_size()
        return dict(enumerate(_bytes(tensor).split([size * row_bytes for size in sizes])))

    def all_to_all_single(self, output, input, output_sizes, input_sizes, opts=None):
        sends, receives = self._split(input, input_sizes), self._split(output, output_sizes)
        return self._call("all_to_all_single", [output, input], sends, receives)

    alltoall_base = all_to_all_single

    def alltoall(self, outputs, inputs, opts=None):
        sends, receives = (dict(enumerate(map(_bytes, each))) for each in (inputs, outputs))
        return self._call("all_to_all", [*outputs, *inputs], sends, receives)

    def broadcast(self, tensors, opts):
        buffer, root = _bytes(tensors[0]), opts.rootRank
        sends, receives = self._everyone(_empty()), {root: buffer}
        if self.rank() == root:
            sends, receives = self._everyone(buffer), {}
        del sends[self.rank()]
        return self._call(f"broadcast(root={root})", tensors, sends, receives)

    def allreduce(self, tensors, opts=None):
        name = opts.reduceOp.op.name if opts else "SUM"
        if name not in _REDUCTIONS:
            raise ValueError(f"Cannot use ReduceOp.{name} with NCCL")
        buffer, dtype = _bytes(tensors[0]), tensors[0].dtype

        def combine(parts):
            if len(buffer):
                total = functools.reduce(_REDUCTIONS[name], [part.view(dtype) for part in parts])
                buffer.view(dtype).copy_(total / len(parts) if name == "AVG" else total)

        buffers = self._everyone(buffer)
        return self._call(f"all_reduce({name})", tensors, buffers, buffers, combine)

    def allgather(self, outputs, inputs, opts=None):
        if len(outputs[0]) != self.size():
            raise ValueError(f"all_gather needs {self.size()} outputs, but got {len(outputs[0])}")
        sends, receives = (
            self._everyone(_bytes(inputs[0])),
            dict(enumerate(map(_bytes, outputs[0]))),
        )
        return self._call("all_gather", [*outputs[0], *inputs], sends, receives)

    def all_gather_single(self, output, input, opts=None):
        sends, receives = self._everyone(_bytes(input)), self._split(output.view(-1), None)
        return self._call("all_gather_single", [output, input], sends, receives)

    _allgather_base = all_gather_single

    def barrier(self, opts=None):
        return self._call("barrier", [], self._everyone(_empty()), self._everyone(_empty()))

    def send(self, tensors, destination, tag):
        return self._call("send", tensors, {destination: _bytes(tensors[0])}, {})

    def recv(self, tensors, source, tag):
        return self._call("recv", tensors, {}, {source: _bytes(tensors[0])})

    def shutdown(self):
        answers = [futures.Future() for _ in self._links]
        for answer, link in zip(answers, self._links.values(), strict=True):
            link.submit(answer, link.swap, _empty(1), 1, _DESTROY_TAG)
        # A member that has died never destroys the group, so this then waits for ever.
        while not all(each.done() and not each.exception() for each in answers):
            if self.aborted.wait(0.005):
                break
        self.abort()

    def abort(self):
        # The connections stay open until exit: NCCL doesn't promise that peers notice an abort.
        self.aborted.set()
        for link in self._links.values():
            link.live = False
