"""Who is left after a loss, and how far each has come. It does no I/O.

The lowest rank that answers leads, and proposes those who answer it. Words may be lost or late, so
there may be several leaders. That is safe, since a generation's members are written once, to a
register that all share: the first proposal holds, and whoever isn't in it ends.
"""

from collections.abc import Iterable
from typing import NamedTuple

# How long a process that is reported silent may yet answer.
_LAST_CALL_S = 0.3
# The smaller part of a cut network leaves the larger one this much time to propose first.
_DEFERENCE_S = 3.0
# In place of its commits, from a process that can't go on from where it is.
STRANDED = -1


class Word(NamedTuple):
    generation: int
    rank: int
    # The attempts that it has committed. None while its script is still busy.
    commits: int | None
    dead: list[int]


class Proposal(NamedTuple):
    # By their ranks in the generation that ends.
    members: list[int]
    # The most that any has committed, or `STRANDED`. No commit ends before all have come to it, so
    # one that has fewer stands in that very commit, and may take it as made.
    commits: int


class RollCall:
    """One process's part in it. It begins at the first sign of a loss."""

    def __init__(self, generation: int, rank: int, size: int, timeout_s: float, now: float) -> None:
        self.generation, self._rank, self._size, self._timeout_s = generation, rank, size, timeout_s
        self.commits: int | None = None
        self._dead: set[int] = set()
        # By rank: when it counts as absent, unless it is heard; and what it has said.
        self._due = dict.fromkeys(range(size), now + timeout_s)
        self._answers: dict[int, int | None] = {}
        self._leader = 0
        self._complete_at: float | None = None

    def suspect(self, dead: Iterable[int], silent: Iterable[int], now: float) -> None:
        """What the watchdog has found. A silent process has had its time already."""
        self._dead.update(each for each in dead if each != self._rank)
        for rank in (each for each in silent if each not in self._answers):
            self._due[rank] = min(self._due[rank], now + _LAST_CALL_S)

    def hear(self, word: Word, now: float) -> None:
        if word.generation == self.generation:
            self._due[word.rank] = now + self._timeout_s
            if word.commits is not None or word.rank not in self._answers:
                self._answers[word.rank] = word.commits
            self.suspect(word.dead, (), now)

    def _present(self, now: float) -> list[int]:
        here = [r for r, due in self._due.items() if r == self._rank or now < due]
        present = [each for each in here if each not in self._dead]
        if present[0] != self._leader:
            # The others have spoken only to the leader before, so their time begins anew.
            self._leader, hinted = present[0], now + _LAST_CALL_S
            self._due |= {r: now + self._timeout_s for r in present if self._due[r] > hinted}
        return present

    def speak(self, now: float) -> tuple[Word, list[int]]:
        """What to say now, and to whom. A leader's word also calls those who know of no loss."""
        leader = self._present(now)[0]
        others = [r for r in range(self._size) if r != self._rank and r not in self._dead]
        word = Word(self.generation, self._rank, self.commits, sorted(self._dead))
        return word, others if leader == self._rank else [leader]

    def proposal(self, now: float) -> Proposal | None:
        """For the leader, once all who are present have come."""
        present, answers = self._present(now), self._answers | {self._rank: self.commits}
        commits = [count for rank in present if (count := answers.get(rank)) is not None]
        if present[0] != self._rank or len(commits) < len(present):
            self._complete_at = None
            return None
        self._complete_at = now if self._complete_at is None else self._complete_at
        possible = [each for each in range(self._size) if each not in self._dead]
        is_larger = 2 * len(present) + (possible[0] == self._rank) > len(possible)
        if not is_larger and now < self._complete_at + _DEFERENCE_S:
            return None
        return Proposal(
            present,
            max(commits)
            if max(commits) - min(commits) <= 1 and STRANDED not in commits
            else STRANDED,
        )
