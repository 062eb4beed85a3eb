"""What the trace and an audit cost on 2 processes with a lane each: `tracing.py [WORKLOAD ...]`."""

import statistics
import sys
import tempfile
import time
from pathlib import Path

from rounds import interleave
from workloads import WORKLOADS, loss

import samestep

sys.path.append(str(Path(__file__).parents[1] / "tests/support"))
from processes import Job

SECONDS = 30


def costs(name, folder):
    """One run makes steps without the trace, with it, and with an audit too, in turns."""
    run, workload = samestep.Run(lanes=2, threads=1), WORKLOADS[name]
    model, data = workload.build()
    optimizer = workload.optimizer(model.parameters())
    run.track(model=model, optimizer=optimizer)
    batches, engine = run.loader(data, workload.batch_size).forever(), run.engine
    trace = run.new_trace(Path(folder, "trace.jsonl"))

    def measure(kind):
        engine.trace = None if kind == "plain" else trace
        engine.audit_every = 1 if kind == "audited" else None
        began = time.perf_counter()
        run.step(lambda part: loss(model, part), next(batches), optimizer)
        return time.perf_counter() - began

    rounds = run.broadcast(int(SECONDS / min(measure("plain") for _ in range(5)) / 2))
    traced = interleave(["plain", "traced"], rounds, measure)
    return traced, interleave(["traced", "audited"], max(5, rounds // 20), measure)


def extra(found, above, below):
    ratios = [a / b for a, b in zip(found[above], found[below], strict=True)]
    return [each - 1 for each in statistics.quantiles(ratios)]


if __name__ == "__main__":
    for name in sys.argv[1:] or WORKLOADS:
        with tempfile.TemporaryDirectory() as folder:
            outcome = Job(2, costs, name, folder).wait(600)[0]
        assert outcome.status == 0, outcome.output
        traced, audited = outcome.value
        low, middle, high = extra(traced, "traced", "plain")
        print(
            f"{name}: a step of {1000 * statistics.median(traced['plain']):.1f} ms; the trace "
            f"{middle:+.1%} (quartiles {low:+.1%} and {high:+.1%}); an audit every 100 steps "
            f"{extra(audited, 'audited', 'traced')[1] / 100:+.2%}"
        )
