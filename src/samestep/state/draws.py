"""The global generators as the loop's own code uses them, which must be alike on every process.

They are seeded at each place in the loop. What the script does until the next is a *stretch*.
"""

import random
from collections import deque
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, NamedTuple

import numpy as np
import torch

from samestep.base import seeds, sites
from samestep.comm.communicator import Communicator
from samestep.lanes.lane import current

# torch's own first seed, and each of ours, is a random number of 64 bits.
LARGEST_CHOSEN_SEED = 1 << 40


class _Stretch(NamedTuple):
    key: int
    # What the script gave to torch.manual_seed, or else `key`.
    seed: int
    # The generators' checksums at its end, and wherever the script asked for the rank.
    end: list[int]
    branches: list[list[int]]


class Draws:
    def __init__(self, seed: int, comm: Communicator) -> None:
        self._seed, self._comm = seed, comm
        self._stretches: deque[_Stretch] = deque(maxlen=64)
        self._branches: deque[list[int]] = deque(maxlen=64)
        # The lines that have asked for the rank since the last comparison, the latest last.
        self.lines: dict[sites.Site | None, None] = {}
        self._is_open = self._is_detached = False
        # Whether the script has asked for the rank, since the processes were last seen to be alike.
        self.has_branched = False
        # A framework seeds the generators by itself, and takes the run's seed from the script.
        self.is_quiet = False
        # Until the first step: a seed of the script's from which nothing was drawn.
        self._idle_seed: int | None = None
        self._seeks_idle_seed = True
        self._first_key = seeds.named(seed, "start")
        self.seed(self._first_key)

    def _note_idle_seed(self) -> None:
        chosen = torch.initial_seed()
        if chosen < LARGEST_CHOSEN_SEED and chosen != self._seed and not self.is_quiet:
            ours, theirs = self._fresh(self._key, self._key), self._fresh(self._key, chosen)
            now = seeds.checksums(self._comm.device)
            if all(each in fresh for each, *fresh in zip(now, ours, theirs, strict=True)):
                self._idle_seed = chosen

    def idle_seed(self) -> int | None:
        """At the first step: one that the script has set in vain, if there is any."""
        if self._seeks_idle_seed and self._is_open:
            self._note_idle_seed()
        self._seeks_idle_seed = False
        return self._idle_seed

    def detach(self) -> None:
        """An iterator of this run may be collected in the middle of the next."""
        self._is_detached = True

    def seed(self, key: int) -> None:
        if self._is_detached:
            return
        self.close()
        seeds.seed_all(key, self._comm.device)
        self._key, self._is_open, self._evaluations, self._blocks = key, True, 0, 0

    def close(self) -> None:
        """Ends the stretch, before anything else seeds the generators."""
        if not self._is_open:
            return
        self._is_open = False
        if self._seeks_idle_seed:
            self._note_idle_seed()
        if self._comm.size > 1:
            chosen, end = torch.initial_seed(), seeds.checksums(self._comm.device)
            self._stretches.append(_Stretch(self._key, chosen, end, list(self._branches)))
            self._branches.clear()

    def next_evaluation(self) -> int:
        """A key that is new for each evaluation, and the same at that place after a resume."""
        self._evaluations += 1
        return seeds.derive(seeds.named(self._key, "evaluate"), self._evaluations)

    def has_drawn(self) -> bool:
        return seeds.checksums(self._comm.device) != self._fresh(self._key, self._key)

    def _fresh(self, key: int, seed: int) -> list[int]:
        """The checksums after our seeding; and after the script's, as `set_seed` does it."""
        with seeds.preserved(self._comm.device):
            seeds.seed_all(key, self._comm.device)
            if seed != key:
                torch.manual_seed(seed)
                np.random.seed(seed % (1 << 32))
                random.seed(seed)
            return seeds.checksums(self._comm.device)

    def note_branch(self) -> None:
        """The script asks for the rank, so the processes may part here."""
        self.has_branched = True
        if self._comm.size > 1 and current.running is None:
            self._branches.append(seeds.checksums(self._comm.device))
            self.lines.pop(line := sites.find(), None)
            self.lines[line] = None

    @contextmanager
    def aside(self) -> Iterator[None]:
        """For a block that may fill a cache: whether it draws changes no number outside it."""
        self._blocks += 1
        device = self._comm.device
        key = seeds.derive(torch.initial_seed(), self._blocks)
        with seeds.preserved(device):
            seeds.seed_all(key, device)
            fresh = seeds.checksums(device)
            yield
            self._seeks_idle_seed &= seeds.checksums(device) == fresh

    def ends(self) -> list[list[int]]:
        return [each.end for each in self._stretches]

    def forget(self) -> None:
        self._stretches.clear()
        self.lines.clear()

    def shifted(self) -> tuple[str, int, bool] | None:
        """Every process calls this, if their `ends` differ.

        Draws on one process do no harm unless the others draw after them. If they may have, this
        gives the generator, the process, and whether that was before the script's first loop.
        """
        mine: list[Any] = []
        for key, seed, end, branches in self._stretches:
            idle = [self._fresh(key, key), self._fresh(key, seed)]
            mine.append((key, end, idle, idle + branches))
        everyone = self._comm.payloads("a comparison of the generators", mine)
        found = []
        for key, end, _, passed in everyone[0]:
            for rank, theirs in enumerate(everyone):
                for _, other, idle, others_passed in (e for e in theirs if e[0] == key):
                    for i, name in enumerate(seeds.GENERATORS[: len(end)]):
                        is_behind = any(each[i] == other[i] for each in (end, *idle, *passed))
                        if not is_behind and all(each[i] != end[i] for each in others_passed):
                            found.append((name, rank, key == self._first_key))
        return min(found, key=lambda each: each[2], default=None)
