"""The short form of benchmarks/resumes.py."""

from collections import Counter

from loop_programs import generate
from loop_trials import outcome, warm_up
from processes import results


def verdicts():
    found = Counter()
    warm_up(next(generate(1, 0))[0])
    for script, stops in generate(40, 0):
        verdict, details = outcome(script, stops)
        assert verdict in ("exact", "refused"), f"{verdict}: {details}, after {stops}:\n{script}"
        found[verdict] += 1
    return found


def test_a_generated_script_resumes_exactly_or_is_refused_by_its_first_save():
    [found] = results(1, verdicts)
    assert found["exact"] >= 28
