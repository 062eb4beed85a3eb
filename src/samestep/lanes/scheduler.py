"""Runs a process's lanes, one at a time.

Lanes run one after the other on the caller's thread until one meets a collective. That lane then
has to wait with its stack intact, so the next gets a thread, and the turn is passed between them.
"""

import contextvars
import functools
import queue
import threading
from collections import deque
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager
from typing import Any, NoReturn, TypeVar

import torch

from samestep.base import compat, seeds
from samestep.base.errors import SamestepError
from samestep.lanes.lane import Running
from samestep.lanes.rounds import Rounds

L = TypeVar("L", bound=Running)


def refuse_to_wait(running: Running) -> NoReturn:
    assert running.request
    call, running.request = running.request.call, None
    raise SamestepError(
        f"{call} was called in a run.parts loop, where a process's lanes run one after the other "
        "and can't wait for each other. SyncBatchNorm calls it too. Make the body a function:\n"
        "    def loss(part):\n"
        "        x, y = part\n"
        "        return F.cross_entropy(model(x), y)\n"
        "    run.backward(loss, batch)  # or run.evaluate\n"
        "    optimizer.step()"
    )


class _Unwind(BaseException):
    """Ends a waiting lane after another has failed. `except Exception` in `fn` lets it pass."""


class Threads:
    """Threads that are started when first needed, and kept from step to step."""

    def __init__(self) -> None:
        self._inboxes: list[queue.SimpleQueue[Callable[[], None] | None]] = []

    def start(self, number: int, job: Callable[[], None]) -> None:
        if number == len(self._inboxes):
            self._inboxes.append(queue.SimpleQueue())
            name = f"samestep lane thread {number}"
            threading.Thread(
                target=_serve, args=[self._inboxes[-1]], name=name, daemon=True
            ).start()
        self._inboxes[number].put(job)

    def close(self) -> None:
        while self._inboxes:
            self._inboxes.pop().put(None)


def _serve(inbox: "queue.SimpleQueue[Callable[[], None] | None]") -> None:
    while job := inbox.get():
        job()
        del job


def _closed_gate() -> threading.Lock:
    gate = threading.Lock()
    gate.acquire()
    return gate


class Scheduler:
    """One call's lanes. Only the thread that has the turn touches this."""

    def __init__(
        self,
        rounds: Rounds,
        threads: Threads,
        set_aside: Callable[[], AbstractContextManager[None]],
    ) -> None:
        """`set_aside` hides a waiting lane's writes to the modules from the others."""
        self._rounds = rounds
        self._threads = threads
        self._set_aside = set_aside
        self._new: deque[Running] = deque()
        self._waiting: list[Running] = []
        self._ready: deque[Running] = deque()
        self._threads_used = 0
        self._error: BaseException | None = None

    def run(self, lanes: list[L], work: Callable[[L], None]) -> None:
        """Calls `work` for each lane, and raises the first error once all have unwound."""
        self._work: Callable[[Any], None] = work
        self._several = len(lanes) > 1
        if self._several:
            self._modes = ThreadModes(lanes[0].device)
            self._context = contextvars.copy_context()  # has NumPy's and torch.compile's settings
            self._all_done = _closed_gate()
        self._new.extend(lanes)
        try:
            self._run_new()
            if self._threads_used:
                self._pass_on()
                self._sleep_at(self._all_done)
        except BaseException as error:  # a second Ctrl-C
            self._error = error
        del self._work
        if self._error:
            raise self._error

    def _run_new(self) -> None:
        # TorchScript rewrites a graph after a few calls, and the hosting decides how many a
        # process has made. The rewritten one rounds differently.
        # A collective blocks its thread, and all lanes would share autograd's thread for a GPU.
        modes = compat.set_engine_modes(optimizes_scripts=False, uses_threads=False)
        try:
            while self._new and not self._error:
                self._work(self._new.popleft())
        except BaseException as error:
            self._error = self._error or error
        finally:
            compat.set_engine_modes(*modes)

    def _on_thread(self) -> None:
        try:
            with self._modes.applied():
                self._run_new()
        except BaseException as error:
            self._error = self._error or error
        self._pass_on()

    def _pass_on(self) -> None:
        """Gives up the turn for good."""
        following = self._next()
        gate = following.gate if following else self._all_done
        assert gate is not None
        gate.release()

    def _next(self) -> Running | None:
        """The started lane that goes on next, after as many rounds as that takes."""
        while self._waiting and not self._ready and not self._error:
            try:
                self._ready.extend(self._rounds.serve(self._waiting))
            except BaseException as error:
                self._error = error
            self._waiting = [each for each in self._waiting if each.request is not None]
        if self._ready:
            return self._ready.popleft()
        return self._waiting.pop() if self._waiting else None

    def _sleep_at(self, gate: threading.Lock) -> None:
        try:
            gate.acquire()
        except BaseException as error:
            # Ctrl-C reaches the caller's thread, which may unwind only when it has the turn.
            self._error = self._error or error
            gate.acquire()

    def wait(self, running: Running) -> None:
        """Returns when the lane's request has its result."""
        # Autocast reuses a weight's cast until some lane leaves its block. Whether a second use
        # shares the first one's cast changes the gradient's rounding, so it never does here.
        torch.clear_autocast_cache()
        if not self._several:
            while not self._rounds.serve([running]):
                pass
            return
        assert running.request is not None
        if compat.has_locked_a_parameter():  # the next lane would wait for that lock for ever
            raise SamestepError(
                f"{running.request.call} was called in a post-accumulate hook. Before torch 2.8 "
                "that needs a process for each lane. Upgrade torch, or use register_hook."
            )
        # The tensor may be a buffer, which the next lane overwrites before the round.
        running.request = running.request._replace(tensor=running.request.tensor.clone())
        running.gate = running.gate or _closed_gate()
        # The default dtype is the process's, and Lightning sets it during a forward pass.
        dtype = torch.get_default_dtype()
        torch.set_default_dtype(self._modes.dtype)
        with seeds.preserved(running.device), self._set_aside():
            self._waiting.append(running)
            if self._new and not self._error:
                self._threads_used += 1
                job = functools.partial(self._context.copy().run, self._on_thread)
                self._threads.start(self._threads_used - 1, job)
            else:
                self._pass_on()
            self._sleep_at(running.gate)
        torch.set_default_dtype(dtype)
        if self._error:
            raise _Unwind


# The caller's settings that torch keeps for each thread, which a lane's thread needs too.


class ThreadModes:
    def __init__(self, device: torch.device) -> None:
        # Lanes read each other's results, which is safe only in the order of one stream.
        self._module = None if device.type == "cpu" else torch.get_device_module(device)
        self._stream: Any = self._module and self._module.current_stream(device)
        self._grad, self.dtype = torch.is_grad_enabled(), torch.get_default_dtype()
        self._inference = torch.is_inference_mode_enabled()
        self._autocast = {
            kind: torch.get_autocast_dtype(kind)
            for kind in {"cpu", device.type}
            if torch.is_autocast_enabled(kind)
        }
        self._autocast_cache = torch.is_autocast_cache_enabled()
        # torch.set_default_device is one of these.
        self._function_modes = compat.function_modes()

    @contextmanager
    def applied(self) -> Iterator[None]:
        torch.init_num_threads()
        with ExitStack() as stack:
            stack.enter_context(torch.inference_mode(self._inference))
            stack.enter_context(torch.set_grad_enabled(self._grad))
            for kind, dtype in self._autocast.items():
                stack.enter_context(torch.autocast(kind, dtype, True, self._autocast_cache))
            for mode in self._function_modes:
                compat.push_function_mode(mode)
                stack.callback(compat.pop_function_mode)
            if self._module:
                stack.enter_context(self._module.device(self._stream.device))
                stack.enter_context(self._module.stream(self._stream))
            yield
