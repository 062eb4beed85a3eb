"""The short form of benchmarks/resumes.py."""

from collections import Counter

from hypothesis import HealthCheck, Phase, given, seed, settings
from loop_programs import STOPS, outcome, programs
from processes import results


def outcomes():
    found = Counter()

    @seed(14)
    @settings(
        max_examples=60,
        deadline=None,
        database=None,
        phases=[Phase.generate],
        suppress_health_check=list(HealthCheck),
    )
    @given(programs(), STOPS)
    def attempt(program, stop):
        kind = outcome(program, stop).partition(":")[0]
        assert kind in ("exact", "refused"), f"{kind}, when stopped by {stop}:\n{program}"
        found[kind] += 1

    attempt()
    return found


def test_a_generated_loop_resumes_exactly_or_says_why_not():
    [found] = results(1, outcomes)
    assert found["exact"] >= 57
