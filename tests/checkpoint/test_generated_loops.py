"""The short form of benchmarks/resumes.py."""

from collections import Counter

from loop_programs import generate, outcome
from processes import results


def outcomes():
    found = Counter()

    def attempt(program, stop):
        kind = outcome(program, stop).partition(":")[0]
        assert kind in ("exact", "refused"), f"{kind}, when stopped by {stop}:\n{program}"
        found[kind] += 1

    generate(40, 14, attempt)
    return found


def test_a_generated_loop_resumes_exactly_or_says_why_not():
    [found] = results(1, outcomes)
    assert found["exact"] >= 38
