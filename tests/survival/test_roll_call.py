"""The agreement in a simulated network, which loses and delays words, and is cut and mended."""

import heapq
import itertools
import random

import pytest

from samestep.survival.roll_call import STRANDED, RollCall, Word

TIMEOUT_S, TICK_S, STEPS = 4.0, 0.1, 12


class Process:
    """What `Survivor` and `Roster` do, with a step that is only its commit."""

    def __init__(self, name, world):
        self.name, self.world, self.members, self.generation = name, world, range(world.size), 0
        # Each committed step, with the generation that has computed it.
        self.history, self.is_over, self.asleep_until = [], False, 0
        self.call, self.heard, self.waits_since = None, set(), None

    @property
    def rank(self):
        return self.members.index(self.name)

    def open(self):
        now = self.world.now
        self.call = self.call or RollCall(
            self.generation, self.rank, len(self.members), TIMEOUT_S, now
        )
        return self.call

    def receive(self, message):
        if not isinstance(message, Word):
            self.heard.add(message)
        elif message.generation == self.generation:
            self.open().hear(message, self.world.now)

    def tick(self):
        world, step = self.world, len(self.history)
        if self.call:
            self.take_part()
        elif self.waits_since is None and step < STEPS and world.rng.random() < 0.3:
            self.waits_since = world.now
            for other in self.members:
                world.send(self.name, other, (self.generation, step, self.name), is_lossy=False)
        elif all((self.generation, step, each) in self.heard for each in self.members):
            self.commit()
        elif self.waits_since and world.now > self.waits_since + TIMEOUT_S:
            # The watchdog may blame anyone.
            blamed = world.rng.sample(range(len(self.members)), world.rng.randrange(2))
            self.open().suspect([], blamed, world.now)

    def commit(self):
        assert self.waits_since is not None, "it has taken a step for made that it hasn't computed"
        self.history.append((len(self.history), self.generation))
        self.waits_since = None

    def take_part(self):
        world, call = self.world, self.call
        if world.rng.random() < 0.5:  # its script comes late
            call.commits = len(self.history)
        word, others = call.speak(world.now)
        for rank in others:
            world.send(self.name, self.members[rank], word)
        if proposal := call.proposal(world.now):
            members = [self.members[rank] for rank in proposal.members]
            decided = world.write(self.generation + 1, (members, proposal.commits))
        elif world.rng.random() < 0.7 or not (decided := world.register.get(self.generation + 1)):
            return
        members, commits = decided
        assert commits != STRANDED
        if self.name not in members:
            self.is_over = True
            return
        if commits > len(self.history):
            self.commit()
        self.members, self.generation = members, self.generation + 1
        self.call = self.waits_since = None


class World:
    def __init__(self, seed, writes_once=True):
        self.rng, self.now, self.register = random.Random(seed), 0.0, {}
        self.size, self._writes_once = self.rng.randrange(2, 7), writes_once
        self.processes = [Process(name, self) for name in range(self.size)]
        self._flying, self._numbers, self._apart = [], itertools.count(), set()
        self._lost_share = self.rng.choice([0, 0.2, 0.6])

    def write(self, generation, value):
        if not self._writes_once:
            self.register[generation] = value
        return self.register.setdefault(generation, value)

    def send(self, source, target, message, is_lossy=True):
        is_cut = (source in self._apart) != (target in self._apart)
        if not (is_cut or (is_lossy and self.rng.random() < self._lost_share)):
            delay_s = self.rng.expovariate(self.rng.choice([20, 20, 20, 0.5]))
            heapq.heappush(self._flying, (self.now + delay_s, next(self._numbers), target, message))

    def mishap(self):
        rng, alive = self.rng, [each for each in self.processes if not each.is_over]
        victim, kind = rng.choice(alive), rng.randrange(4)
        if kind == 0 and len(alive) > 1:
            victim.is_over = True
        elif kind == 1:
            victim.asleep_until = self.now + rng.uniform(0, 3 * TIMEOUT_S)
        else:
            self._apart = set(rng.sample(range(self.size), rng.randrange(self.size) * (kind == 2)))

    def run(self):
        """It gives those that have made all steps."""
        while self.now < 600:
            self.now += TICK_S
            alive = [each for each in self.processes if not each.is_over]
            if all(len(each.history) == STEPS for each in alive):
                return alive
            if self.now < 30 and self.rng.random() < 0.02:
                self.mishap()
            while self._flying and self._flying[0][0] <= self.now:
                _, _, target, message = heapq.heappop(self._flying)
                self.processes[target].receive(message)
            for each in alive:
                if not each.is_over and self.now >= each.asleep_until:
                    each.tick()
        raise AssertionError("it hung")


def check(world):
    """Whoever was lost may have been alone in its last commit, which the others then made again."""
    finished = world.run()
    longest = max((each.history for each in world.processes), key=lambda e: (len(e), e[-1:]))
    for each in world.processes:
        assert each.history[:-1] == longest[: len(each.history)][:-1]
        assert [step for step, _ in each.history] == list(range(len(each.history)))
    newest = [e for e in finished if e.generation == len(world.register)]
    assert all(each.history == newest[0].history for each in newest)
    return len(world.register)


def test_no_two_different_steps_are_committed():
    generations = [check(World(seed)) for seed in range(600)]
    assert sum(generations) > 600 and max(generations) > 3


def test_the_simulation_finds_a_register_that_can_be_written_twice():
    with pytest.raises(AssertionError):
        for seed in range(600):
            check(World(seed, writes_once=False))


@pytest.mark.parametrize(
    ("rank", "others", "is_prompt"),
    [(0, [1], True), (2, [3], False), (1, [2, 3], True), (0, [], False)],
)
def test_the_larger_part_of_a_cut_network_proposes_first(rank, others, is_prompt):
    call = RollCall(0, rank, 4, 60, now=0)
    call.suspect([], {*range(4)} - {rank, *others}, now=0)
    call.commits = 7
    for each in others:
        call.hear(Word(0, each, 8, []), now=0)
    assert (call.proposal(now=1) is not None) == is_prompt
    assert call.proposal(now=5) == ([rank, *others], 8 if others else 7)
