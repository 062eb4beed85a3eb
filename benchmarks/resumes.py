"""Stops generated training scripts at random points, resumes them, and counts the outcomes.

python benchmarks/resumes.py [COUNT [SEED]]
"""

import re
import sys
from collections import Counter
from pathlib import Path

sys.path.append(str(Path(__file__).resolve().parents[1] / "tests" / "checkpoint"))
from loop_programs import generate
from loop_trials import outcome, warm_up


def main(count=2000, seed=0):
    verdicts, causes, smallest = Counter(), Counter(), {}
    warm_up(next(generate(1, seed))[0])
    for number, (script, stops) in enumerate(generate(count, seed)):
        verdict, details = outcome(script, stops)
        cause = "" if verdict.startswith("WRONG") else re.sub(r"\S*/\S*|'\w+'|\d+", "_", details)
        verdicts[verdict] += 1
        causes[key := (verdict, cause[:90])] += 1
        example = f"# {verdict}: {details}\n# script {number}, stopped by {stops}\n{script}"
        if verdict not in ("exact", "refused"):
            smallest[key] = min(smallest.get(key, (len(script), example)), (len(script), example))
    for _, example in smallest.values():
        print(example)
    for verdict, times in verdicts.most_common():
        print(f"{times:5}  {times / count:6.1%}  {verdict}")
        for (its_verdict, cause), times in causes.most_common():
            if cause and its_verdict == verdict:
                print(f"{times:20}  {cause}")
    return any(verdict.startswith(("WRONG", "CRASHED")) for verdict in verdicts)


if __name__ == "__main__":
    sys.exit(main(*map(int, sys.argv[1:])))
