"""samestep beside its peers and the limit, on 2 processes.

Every round has fresh processes, and the contestants take short turns in a rotating order.
All train on the same batches for the same number of steps, and must reach the same loss.
The figures are left in --out as JSON and as Markdown tables.
"""

import argparse
import contextlib
import importlib.metadata
import importlib.util
import json
import os
from pathlib import Path
from statistics import harmonic_mean, median

import measuring
import table
from contestants import COMPRESSING, CONTESTANTS, ON_ONE_HOST
from measuring import namespaces
from rounds import interleave, ratio
from workloads import WORKLOADS

TURNS = 6
# These don't cut a batch into its two halves, so batch norm leads them to another loss.
_OTHER_PARTS = "lanes", "single", "ddp", "fabric"


def summarise(name, stretches):
    rates = [each["samples_per_s"] for each in stretches]
    return {
        "title": CONTESTANTS[name].title,
        "kind": CONTESTANTS[name].kind,
        "samples_per_s": median(rates),
        "rounds": rates,
        "resident_mb": median(each["resident_mb"] for each in stretches),
        "counted_once_mb": median(each["counted_once_mb"] for each in stretches),
        "first_loss": stretches[0]["first_loss"],
        "loss": stretches[0]["losses"][0],
    }


def one_round(workload, options, hosts, names):
    """Fresh processes for everyone, which take short turns, since a shared host's speed drifts."""
    steps = -(-workload.timed_steps // TURNS)
    with contextlib.ExitStack() as stack:
        teams = {
            name: stack.enter_context(measuring.start(CONTESTANTS[name], workload, steps, hosts))
            for name in names
        }
        turns = interleave(teams, TURNS, lambda name: measuring.stretch(teams[name]))
    found = {
        name: {**each[-1], "samples_per_s": harmonic_mean([turn["samples_per_s"] for turn in each])}
        for name, each in turns.items()
    }
    trained = [name for name in options.contestants if CONTESTANTS[name].kind != "limit"]
    if trained := [e for e in trained if not (workload.has_batch_norm and e in _OTHER_PARTS)]:
        measuring.check_losses({name: found[name] for name in trained})
    return found


def compare(workload, options, hosts):
    names = options.contestants
    rounds = [
        one_round(workload, options, hosts, names[turn % len(names) :] + names[: turn % len(names)])
        for turn in range(options.rounds)
    ]
    found = {name: [each[name] for each in rounds] for name in names}
    rows = {name: summarise(name, stretches) for name, stretches in found.items()}
    ratios = {
        name: ratio(rows["samestep"]["rounds"], row["rounds"])
        for name, row in rows.items()
        if "samestep" in rows and name != "samestep"
    }
    pairs = {
        f"{rows[ours]['title']} over {rows[theirs]['title']}": ratio(
            rows[ours]["rounds"], rows[theirs]["rounds"]
        )
        for ours, theirs in (("lanes", "tuned"), ("lanes", "lanes-limit"), ("bf16", "tuned-bf16"))
        if {ours, theirs} <= rows.keys()
    }
    return {"title": workload.title, "contestants": rows, "samestep_over": ratios, "pairs": pairs}


def setting(options):
    packages = {"torch"} | {
        module.partition(".")[0]
        for name in options.contestants
        for module in CONTESTANTS[name].imports
    }
    lines = Path("/proc/cpuinfo").read_text().splitlines()
    names = (line.partition(":")[2].strip() for line in lines if line.startswith("model name"))
    return {
        "hardware": f"{len(os.sched_getaffinity(0))} cores of {next(names, 'a CPU')}",
        "link": options.link,
        "rounds": options.rounds,
        "versions": {name: importlib.metadata.version(name) for name in sorted(packages)},
    }


def parse():
    parser = argparse.ArgumentParser(description=__doc__)
    add = parser.add_argument
    add("names", nargs="*", default=list(WORKLOADS), metavar="WORKLOAD", help="(default: all)")
    add("--contestants", nargs="+", choices=CONTESTANTS, help="(default: all that are installed)")
    add("--rounds", type=int, default=5)
    add("--out", type=Path, default=Path("runs/bench"), metavar="DIR")
    add("--link", metavar="RATE", help="1gbit or unlimited: two network namespaces (needs root)")
    options = parser.parse_args()
    if unknown := set(options.names) - set(WORKLOADS):
        parser.error(f"there is no workload {min(unknown)}; choose from {', '.join(WORKLOADS)}")
    wanted = options.contestants or (
        ["samestep", "tuned", *COMPRESSING] if options.link else ON_ONE_HOST
    )
    missing = [n for n in wanted if not all(map(importlib.util.find_spec, CONTESTANTS[n].imports))]
    if missing:
        message = f"{' and '.join(missing)}: not in this venv. `make bench` has every peer."
        if options.contestants:
            parser.error(message)
        print(message)
    options.contestants = [name for name in wanted if name not in missing]
    return options


def main():
    options = parse()
    # Or torch warns of each connection from a namespace's address, which has no name.
    os.environ.setdefault("TORCH_CPP_LOG_LEVEL", "ERROR")
    rate = None if options.link == "unlimited" else options.link
    report = {**setting(options), "workloads": {}}
    stem = options.out / "-".join(filter(None, ["throughput", options.link]))
    options.out.mkdir(parents=True, exist_ok=True)
    for name in options.names:
        with namespaces.hosts(2, rate) if options.link else contextlib.nullcontext() as hosts:
            report["workloads"][name] = found = compare(WORKLOADS[name], options, hosts)
        print(table.details(name, found), flush=True)
        # After each workload, so that a failure in a later one loses nothing.
        Path(f"{stem}.json").write_text(json.dumps(report, indent=2) + "\n")
        Path(f"{stem}.md").write_text(table.page(report))
    print(f"{table.summary(report)}\nWritten: {stem}.json and .md")


if __name__ == "__main__":
    main()
