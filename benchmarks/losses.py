"""Runs that lose processes: `losses.py soak [COUNT [SEED]]`, `takeover`, `mirrors` or `traffic`."""

import os
import random
import signal
import statistics
import sys
import tempfile
import time
from collections import Counter
from contextlib import ExitStack, suppress
from functools import partial
from itertools import pairwise, product
from pathlib import Path

import contestants
import measuring
import torch
from rounds import describe, interleave, ratio
from workloads import WORKLOADS

import samestep

sys.path += [str(Path(__file__).parents[1] / "tests" / each) for each in ("support", "survival")]
import outliving
from cluster import Cluster
from processes import Job, results

EPOCHS = 14
LAYOUTS = [2], [3], [4], [1, 1, 1], [2, 1, 1], [1, 1, 2]
OUTLIVES = {"SAMESTEP_MIN_PROCESSES": "1"}


def mishap(cluster, rng, down):
    """It leaves a process that is well. It gives its name, and whether it hit the main process."""
    well = {pid: host for pid, host in cluster.processes().items() if not {pid, host} & down.keys()}
    if len(well) < 2:
        return None
    pid, kinds = rng.choice([*well]), ["kill", "freeze"]
    host, is_main = well[pid], pid == next(iter(well))
    if len(set(well.values())) > 1:
        kinds += ["kill a host", "freeze a host", "cut a link", "cut a link"]
    if (kind := rng.choice(kinds)) in ("kill", "freeze"):
        with suppress(ProcessLookupError):
            os.kill(pid, signal.SIGKILL if kind == "kill" else signal.SIGSTOP)
        down[pid] = None
        return kind, is_main
    do, down[host] = {
        "kill a host": (cluster.kill_host, cluster.start),
        "freeze a host": (cluster.freeze_host, cluster.wake_host),
        "cut a link": (cluster.cut_host, cluster.plug_host),
    }[kind]
    do(host)
    return kind, host == next(iter(well.values()))


def disturbed(folder, kind, rng, tally):
    """Up to three mishaps, after which the hosts may come back."""
    with Cluster(folder, kind, rng.choice(LAYOUTS), EPOCHS) as cluster:
        down, story = {}, []
        cluster.until_step(rng.randrange(3, 12))
        for number in range(3):
            when = (
                rng.choice(["later", "in the next step", "in the takeover"]) if number else "later"
            )
            if when == "in the takeover" and story[-1][0].startswith("kill"):
                time.sleep(rng.uniform(0, 0.15))
            elif number:
                when = when.replace("takeover", "next step")
                cluster.until_step(cluster.steps + 2 + rng.randrange(8) * (when == "later"))
            if when != "in the takeover":
                time.sleep(rng.uniform(0, 0.05))
            if not (happened := mishap(cluster, rng, down)):
                break
            story.append((*happened, when))
            tally.update(["mishaps", happened[0], when, *["the main process"] * happened[1]])
        cluster.until_step(cluster.steps + 3)
        back = [host for host, mend in down.items() if mend and rng.random() < 0.6]
        for host in back:
            down.pop(host)(host)
        if back:
            time.sleep(rng.uniform(0, 1.5))
        statuses = cluster.finish(of_all=False)
        tally.update({"hosts brought back": len(back)})
        return story, statuses, cluster.output


def soak(count="100", seed="0"):
    rng, tally, expected = random.Random(int(seed)), Counter(), {}
    while tally["mishaps"] < int(count):
        kind = outliving.KINDS[(tally["runs"] + int(seed)) % len(outliving.KINDS)]
        with tempfile.TemporaryDirectory() as root:
            if kind not in expected:
                results(1, lambda kind=kind: outliving.train(kind, f"{root}/1", EPOCHS) and None)
                expected[kind] = outliving.record(f"{root}/1")
            story, statuses, output = disturbed(f"{root}/2", kind, rng, tally)
            assert not any(statuses), f"{kind}: {story} {statuses}\n{output}"
            found = outliving.record(f"{root}/2/run")
            wrong = [key for key, each in expected[kind].items() if found[key] != each]
            assert not wrong, f"{kind}: {story}: other {wrong}\n{output}"
            lost = [row["steps_lost"] for row in outliving.losses_in(f"{root}/2/run")]
            restarts = [each for each in lost if each is not None]
            tally.update(runs=1, takeovers=lost.count(None), restarts=len(restarts))
            tally.update({"steps made again": sum(restarts)})
            print(kind, story, lost, flush=True)
    print(f"Every run has the undisturbed digest, trace and rows: {dict(tally)}")


def _timed_steps(number, stamp):
    """On workload B, whose last process sends itself that signal in its 100th step."""
    training = contestants.with_samestep(WORKLOADS["B"], lanes=2, timeout_s=3)
    plain, ends = contestants.loss, []

    def loss(model, part):
        if os.environ["RANK"] == "1" and os.environ.get("IS_DUE"):
            Path(stamp).write_text(repr(time.time()))
            os.kill(os.getpid(), number)
        return plain(model, part)

    contestants.loss = loss
    for step, batch in zip(range(120), training.one_pass().forever(), strict=False):
        os.environ["IS_DUE"] = "yes" * (step == 100)
        training.step(batch)
        ends.append(time.time())
    step_s = statistics.median(b - a for a, b in pairwise(ends[:100]))
    return ends[100] - float(Path(stamp).read_text()) - step_s, step_s


def takeover():
    for name, number in ("kill", signal.SIGKILL), ("freeze, with timeout_s=3", signal.SIGSTOP):
        found = []
        for _ in range(5):
            with tempfile.TemporaryDirectory() as folder:
                variables = OUTLIVES | {"SAMESTEP_ENDED": folder}
                first, _ = Job(
                    2, _timed_steps, number, f"{folder}/at", environment=variables
                ).wait()
            assert first.status == 0, first.output
            found.append(first.value)
        extra, steps = zip(*found, strict=True)
        print(
            f"From a {name} to the end of the next step: {statistics.median(extra):.2f} s "
            f"({min(extra):.2f} to {max(extra):.2f}) more than a step of {1000 * min(steps):.0f} ms"
        )


def _mirrored(workload):
    os.environ.update(OUTLIVES, SAMESTEP_ENDED=os.environ["LOSSES_FOLDER"])
    return contestants.with_samestep(workload)


def mirrors(*names):
    ways = {"plain": contestants.with_samestep, "mirrored": _mirrored}
    for name in names or "BCD":
        workload, found = WORKLOADS[name], {each: [] for each in ways}
        for _ in range(4):
            with ExitStack() as stack:
                os.environ["LOSSES_FOLDER"] = stack.enter_context(tempfile.TemporaryDirectory())
                teams = {
                    key: stack.enter_context(
                        measuring.start(
                            contestants.CONTESTANTS["samestep"]._replace(prepare=prepare),
                            workload,
                            -(-workload.timed_steps // 4),
                        )
                    )
                    for key, prepare in ways.items()
                }
                for key, turns in interleave(
                    teams, 6, lambda k, t=teams: measuring.stretch(t[k])
                ).items():
                    found[key] += turns
        rates = {key: [each["samples_per_s"] for each in turns] for key, turns in found.items()}
        memory = " and ".join(f"{found[key][-1]['counted_once_mb']:.0f}" for key in ways)
        print(f"{name}: a step takes {describe(ratio(*rates.values()))} as long; {memory} MB each")


def _loopback_mb_a_step(folder, is_sharded):
    workload, run = WORKLOADS["C"], samestep.Run(folder, lanes=2, threads=1, device="cpu")
    model, data = workload.build()
    model = run.shard(model, torch.nn.Linear) if is_sharded else model
    run.track(model=model, optimizer=(optimizer := workload.optimizer(model.parameters())))
    batch, counts = data[: workload.batch_size], []
    for _ in run.range(13):
        run.step(partial(contestants.loss, model), run.split(batch), optimizer)
        lines = map(str.split, Path("/proc/net/dev").read_text().splitlines())
        counts.append(next(int(each[1]) for each in lines if each[0] == "lo:"))
    return (counts[-1] - counts[2]) / 10e6


def traffic():
    """It reads the loopback device's counter, so nothing else may use that meanwhile."""
    for is_sharded, variables in product([False, True], [{}, OUTLIVES]):
        options = {"transport": "network", "environment": variables}
        with tempfile.TemporaryDirectory() as folder:
            megabytes = results(2, _loopback_mb_a_step, folder, is_sharded, **options)[0]
        print(f"C, {is_sharded=}, mirrored={bool(variables)}: {megabytes:.1f} MB a step")


if __name__ == "__main__":
    {each.__name__: each for each in (soak, takeover, mirrors, traffic)}[sys.argv[1]](*sys.argv[2:])
