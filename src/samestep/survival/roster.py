"""A thread that takes part in roll calls, over UDP, whatever the script is doing."""

import contextlib
import json
import queue
import secrets
import select
import socket
import threading
from collections.abc import Callable, Iterable
from typing import Any, NamedTuple, NoReturn

from samestep.checkpoint.register import Register
from samestep.comm import placement
from samestep.comm.clock import RunningClock
from samestep.comm.communicator import Communicator
from samestep.comm.connect import host_name
from samestep.survival.roll_call import RollCall, Word

_BEAT_S = 0.1
# How often the register is read, in case the word of a decision has been lost.
_LOOK_EVERY_S = 2.0
_LONGEST_WORD = 1 << 16


class Member(NamedTuple):
    # Its rank at the start, by which messages and logs know it.
    name: int
    address: str
    port: int
    host: str
    pid: int
    # Its launcher's place among the hosts.
    node: int


class Decision(NamedTuple):
    members: list[Member]
    commits: int
    # Where the first member serves the new generation's store; and there, its socket.
    port: int
    listener: socket.socket | None


class Roster:
    """Every process makes one.

    `cut` must end every wait for the others, and is called until the script has come to `answer`.
    `leave` ends a process that the others have given up.
    """

    def __init__(
        self,
        comm: Communicator,
        address: str,
        register_for: Callable[[str], Register],
        timeout_s: float,
        cut: Callable[[], None],
        leave: Callable[[str], NoReturn],
    ) -> None:
        self._timeout_s, self._cut, self._leave = timeout_s, cut, leave
        self._socket = socket.socket(type=socket.SOCK_DGRAM)
        self._socket.bind((address, 0))
        self._socket.setblocking(False)
        port = self._socket.getsockname()[1]
        self.me = Member(comm.rank, address, port, host_name(), *placement.identity())
        everyone, tokens = zip(
            *comm.payloads("Run()", (self.me, secrets.token_hex(8))), strict=True
        )
        self.members, self._token = [Member(*each) for each in everyone], tokens[0]
        self._register, self.generation = register_for(self._token), 0
        self.alarm = threading.Event()
        self._lock, self._clock = threading.Lock(), RunningClock()
        self._call: RollCall | None = None
        self._decisions: queue.SimpleQueue[Decision] = queue.SimpleQueue()
        self._is_closed = False
        self._thread = threading.Thread(target=self._serve, name="samestep roster", daemon=True)
        self._thread.start()

    def suspect(self, generation: int, dead: Iterable[int], silent: Iterable[int]) -> None:
        """Any thread may call this."""
        with self._lock:
            if generation == self.generation:
                self._open().suspect(dead, silent, self._clock.now())
        self._send(None, [self.me])

    def answer(self, commits: int) -> Decision:
        """The script has left all collectives. This waits for the next generation's members."""
        with self._lock:
            self._open().commits = commits
        self._send(None, [self.me])
        return self._decisions.get()

    def _open(self) -> RollCall:
        if not self._call:
            place = self.members.index(self.me), len(self.members)
            self._call = RollCall(self.generation, *place, self._timeout_s, self._clock.now())
            self._beat_at, self._look_at = 0.0, 0.0
            self._said: tuple[Word, list[int]] | None = None
            self.alarm.set()
        return self._call

    def _send(self, word: Word | None, members: Iterable[Member]) -> None:
        """Without a word, it only wakes the thread."""
        data = json.dumps([self._token, word]).encode()
        for each in members:
            with contextlib.suppress(OSError):
                self._socket.sendto(data, (each.address, each.port))

    def _serve(self) -> None:
        while not self._is_closed:
            select.select([self._socket], [], [], _BEAT_S / 2 if self._call else None)
            with self._lock:
                self._listen()
                if self._call and not self._is_closed:
                    self._take_part(self._call)

    def _listen(self) -> None:
        while True:
            try:
                data, sender = self._socket.recvfrom(_LONGEST_WORD)
            except OSError:
                return
            try:
                token, fields = json.loads(data)
                word = Word(*fields)
            except (ValueError, TypeError):
                continue
            if token != self._token or (word.generation < self.generation and word.rank < 0):
                continue
            if word.generation < self.generation:
                self._send(self._news(), [self.me._replace(address=sender[0], port=sender[1])])
            elif word.generation > self.generation:
                self._open()
                self._look_at = 0.0
            elif word.rank >= 0:
                self._open().hear(word, self._clock.now())

    def _news(self) -> Word:
        """It says only that this generation has been decided."""
        return Word(self.generation, -1, None, [])

    def _take_part(self, call: RollCall) -> None:
        now, here = self._clock.now(), self.me.host
        if now >= self._beat_at:
            near = (rank for rank, each in enumerate(self.members) if each.host == here)
            call.suspect([e for e in near if not placement.is_alive(self.members[e].pid)], (), now)
            if call.commits is None:
                self._cut()
        if (said := call.speak(now)) != self._said or now >= self._beat_at:
            self._said, self._beat_at = said, now + _BEAT_S
            self._send(said[0], [self.members[rank] for rank in said[1]])
        try:
            self._decide(call, now)
        except Exception as error:
            self._leave(f"it can't agree with the others through the run's folder ({error})")

    def _decide(self, call: RollCall, now: float) -> None:
        listener, mine = None, dict[str, Any]()
        if proposal := call.proposal(now):
            listener = socket.create_server((self.me.address, 0), backlog=4096)
            names = [self.members[rank].name for rank in proposal.members]
            mine = {
                "members": names,
                "commits": proposal.commits,
                "port": listener.getsockname()[1],
            }
            decided = self._register.write_once(self.generation + 1, mine)
        elif now >= self._look_at:
            self._look_at = now + _LOOK_EVERY_S
            decided = self._register.read(self.generation + 1)
        else:
            return
        if listener and decided != mine:
            listener.close()
            listener = None
        if decided is None:
            return
        if self.me.name not in decided["members"]:
            self._leave("the others have gone on without it")
        before, kept = self.members, set(decided["members"])
        self.members = [each for each in before if each.name in kept]
        self.generation, self._call = self.generation + 1, None
        self.alarm.clear()
        if listener:
            self._send(self._news(), before)
        self._decisions.put(Decision(self.members, decided["commits"], decided["port"], listener))

    def close(self) -> None:
        self._is_closed = True
        self._send(None, [self.me])
        self._thread.join(1.0)
        self._socket.close()
