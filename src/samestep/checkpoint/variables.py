"""The script's variables in checkpoints: when they are looked at, saved and put back."""

from collections.abc import Callable
from itertools import chain
from operator import itemgetter
from typing import Any

from samestep.base.errors import SamestepError
from samestep.comm import values
from samestep.comm.communicator import Communicator
from samestep.parallel.state import unshard
from samestep.state import frames
from samestep.state.account import Account, Look, Numbers
from samestep.state.changes import LoopEntry

# So many counters are noted in each step.
_MOST_COUNTERS = 16


class Variables:
    """A checkpoint holds the main process's, and the numbers in which the others differ."""

    def __init__(self, account: Account, comm: Communicator, say: Callable[[str], None]) -> None:
        self._account, self._comm, self._say = account, comm, say
        # The checkpoint's, until the first step; and whether the script has got them.
        self.saved: dict[str, Any] | None = None
        self._are_back = False
        self._counters: list[tuple[Any, ...]] = []
        # Until then a pass or a split may be only a preview, and the account begins with the next.
        self.are_in_use = False

    def look(self, entry: LoopEntry, is_thorough: bool) -> Look:
        found = self._account.look(entry, is_thorough and self._account.may_save)
        counters = [path for path, each in found.numbers.items() if type(each) is not float]
        self._counters = counters[:_MOST_COUNTERS]
        return found

    def counters(self) -> dict[Any, Any]:
        """The integers that the loop is known to change. They say where a body stood."""
        return self._account.numbers(self._counters) if self._counters else {}

    def set_counters(self, counters: dict[Any, Any]) -> None:
        self._counters = self._counters or [*counters]
        self._account.set_numbers(counters)

    def require_none_lost(self, look: Look) -> None:
        """Every process calls this."""
        if refusal := self.refusal(look):
            raise SamestepError(refusal)

    def refusal(self, look: Look | None) -> str:
        everyone = self._comm.poll("save", look.refusal if look else "")
        return next(filter(None, everyone), "")

    def to_save(self, look: Look | None) -> dict[str, Any] | None:
        """Every process calls this. There is no look before the script's first loop."""
        if look is None or (self.saved and not self._are_back):
            return self.saved
        for optimizer in look.optimizers:
            unshard(optimizer)
        mine = look.numbers, self._account.of_lanes()
        gathered = values.gather(self._comm, mine, "save") if self._comm.size > 1 else [mine]
        everyone, of_lanes = zip(*gathered, strict=True)
        own = [{k: v for k, v in e.items() if everyone[0].get(k) != v} for e in everyone]
        return {
            "changes": look.changes() if self._comm.rank == 0 else [],
            "by_process": own if any(own) else [],
            "lanes": self._account.lanes,
            "by_lane": sorted(chain.from_iterable(of_lanes), key=itemgetter(0)),
            "counters": {k: v for k, v in look.numbers.items() if k in self._counters},
        }

    def put_back(self, changes: list[list[Any]]) -> None:
        self.are_in_use = True
        for name in self._account.put_back(changes):
            self._say(f"the script no longer has `{name}` above its loop, so that is dropped.")

    def arrive(self, standing: Numbers | None = None) -> None:
        """`standing` are numbers of this process that it doesn't take from the main one."""
        if self.saved and self._account.has_begun:
            self._are_back, self._counters = True, [*self.saved["counters"]]
            self.put_back(self.saved["changes"])
            self._account.set_numbers(standing or {})
            self._account.put_back_lanes(self.saved.get("lanes", 0), self.saved.get("by_lane", []))
            if len(own := self.saved["by_process"]) == self._comm.size:
                self._account.set_numbers(own[self._comm.rank])

    def have_begun_again(self) -> bool:
        saved = self.saved["counters"] if self.saved else {}
        # An object's count is mostly a tally, where the loop goes by the run's own.
        now = self._account.numbers(e for e in saved if len(e) == 2 or not frames.reads_counts())
        return any(type(saved[path]) is int and each < saved[path] for path, each in now.items())

    def first_step(self) -> None:
        if not self._are_back:
            self.arrive()
        self.saved, self.are_in_use = None, True
        self._account.let_go()
