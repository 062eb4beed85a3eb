"""Stops generated loop programs at a random point, resumes them, and counts the outcomes.

python benchmarks/resumes.py [COUNT [SEED]]
"""

import gc
import re
import sys
from collections import Counter
from pathlib import Path

sys.path.append(str(Path(__file__).parents[1] / "tests" / "checkpoint"))
from loop_programs import generate, outcome


def main(count=2000, first_seed=0):
    outcomes, examples = Counter(), {}

    def attempt(program, stop):
        try:
            found = outcome(program, stop)
        except Exception as error:
            found = f"CRASHED: {error!r}"
        found = re.sub(r'"\w+"=\d+/?|\d+', "_", found)[:110]
        outcomes[found] += 1
        examples.setdefault(found, set()).add(f"{program}\n# stopped by {stop}")

    outcome("s.step(s.batch)", ("signal", 0))  # imports what a first run needs
    gc.freeze()  # samestep's guards search the live objects, and torch's modules are most of them
    generate(count, first_seed, attempt)
    for found, times in outcomes.most_common():
        print(f"{times:5}  {found}")
    for found in outcomes.keys() - {"exact"}:
        print(f"\n# {found}\n{min(examples[found], key=len)}")
    return any(found.startswith(("WRONG", "CRASHED")) for found in outcomes)


if __name__ == "__main__":
    sys.exit(main(*map(int, sys.argv[1:])))
