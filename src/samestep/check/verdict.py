"""The trials of a check, in order, and what each difference most likely means."""

import math
import tempfile
from collections.abc import Sequence
from pathlib import Path

from samestep import statuses
from samestep.check.trials import Difference, Script, Trial, first_difference

_OWN_GENERATOR = "a generator of your own (torch.Generator, default_rng, random.Random)"
_ON_PROCESSES = {
    "weight": "code between steps that depends on the rank or on the process count",
    "setting": "a learning rate or schedule that depends on the rank or on the process count",
    "batch": f"a dataset or collate_fn that uses {_OWN_GENERATOR}, keeps state, or depends on the "
    "rank. The global generators are seeded for each sample",
    "loss": f"fn uses {_OWN_GENERATOR}, writes state that isn't a buffer (a counter, a cache), or "
    "depends on the rank. Use the global generators, buffers, run.carry and samestep.lane()",
    "gradient": "a hook or a backward function that keeps state or depends on the rank",
    "missing": "control flow that depends on the rank or on the process count",
}
_ON_RESUME = {
    "weight": "state that isn't tracked, such as the optimizer or a moving average, or code above "
    "the loop that edits the weights again. Pass it to run.track",
    "setting": "state that isn't tracked, such as a scheduler. Pass it to run.track",
    "batch": f"data drawn from {_OWN_GENERATOR}, or a loop that isn't run.epochs or run.range",
    "loss": f"state that isn't tracked: a counter, an index from enumerate, or {_OWN_GENERATOR}. "
    "Use run.steps, batch.index, run.state and the global generators",
    "gradient": "state that isn't tracked, in a hook or a backward function",
    "missing": "a loop that doesn't go on from the checkpoint. Use run.epochs or run.range",
}


def check(arguments: Sequence[str], processes: int, steps: int, lanes: int) -> int:
    """Prints the findings, and returns the exit status."""
    with tempfile.TemporaryDirectory(prefix="samestep-check-") as scratch:
        script = Script(arguments, steps, lanes, Path(scratch))
        alone = script.run("alone", keep_gradient=True)
        if alone.status or not alone.calls:
            problem = "fails" if alone.status else "never calls run.step or run.backward"
            return _fail(f"On one process the script {problem}.", alone)
        (start,) = alone.of_kind("start")[:1]
        _say(f"1 process, {start['lanes']} lane(s): recorded {alone.calls} step(s)")
        processes = min(processes, start["lanes"])
        if processes == 1:
            _say("several processes: not tried, since the script has one lane")
        elif _differs(script, alone, script.run("several", processes, 2), f"{processes} processes"):
            return statuses.FAILED
        if _resume_differs(script, alone, start["has_folder"]):
            return statuses.FAILED
        if start["lanes"] > 1:
            _compare_with_one_lane(script, alone)
        _say("The bits agree.")
    return 0


def _say(text: str) -> None:
    print(text, flush=True)


def _fail(text: str, trial: Trial) -> int:
    _say("\n".join([text, *trial.output.splitlines()[-30:]]))
    return statuses.FAILED


def _resume_differs(script: Script, alone: Trial, has_folder: bool) -> bool:
    if not has_folder or alone.calls < 2:
        _say("stop and resume: not tried, since the script has no folder or only one step")
        return False
    trial = script.run("resumed", hash_seed=3, stop_at=alone.calls // 2)
    title = f"stop after step {trial.calls} and resume"
    if trial.status == statuses.STOPPED:
        return _differs(script, alone, script.run("resumed", hash_seed=4), title, resumed=True)
    if trial.status:
        return bool(_fail("Asked to save and stop, the script fails.", trial))
    _say("stop and resume: not tried, since no save point came in these steps; raise --steps")
    return False


def _differs(script: Script, alone: Trial, trial: Trial, title: str, resumed: bool = False) -> bool:
    difference = first_difference(alone, trial)
    if trial.status and (difference is None or difference.kind == "missing"):
        return bool(_fail(f"{title}: the script FAILS, and on one process it doesn't.", trial))
    if difference is None:
        _say(f"{title}: the same bits")
        return False
    when = f"in step {difference.step}" if difference.step else "before the first step"
    _say(f"{title}: DIFFERENT {when}. The first thing to differ is {difference.what}.")
    _say(f"Likely cause: {_cause(script, alone, difference, resumed)}.")
    return True


def _cause(script: Script, alone: Trial, difference: Difference, resumed: bool) -> str:
    """Tries one process again, to tell plain irreproducibility from what the trial changed."""
    for hash_seed in (3, 4) if resumed else (2,):
        if first_difference(alone, script.run(f"hash {hash_seed}", hash_seed=hash_seed)):
            if first_difference(alone, script.run("again")):
                return (
                    "even two runs on one process differ, through an unseeded generator of your "
                    "own, the time, or a model that is built before samestep.Run"
                )
            return "an unordered set, or hash() of text, which change with each start. Use sorted()"
    return (_ON_RESUME if resumed else _ON_PROCESSES)[difference.kind]


def _compare_with_one_lane(script: Script, alone: Trial) -> None:
    from safetensors.numpy import load_file

    whole = script.run("one lane", lanes=1, calls=1, keep_gradient=True)
    paths = [trial.folder / "gradient.safetensors" for trial in (alone, whole)]
    if whole.status or not all(path.exists() for path in paths):
        _say("one lane on the whole batch: the script doesn't run that way")
        return
    counts = [
        sum(row["count"] for row in trial.of_kind("lane") if row["call"] == 0) or 1.0
        for trial in (alone, whole)
    ]
    ours, theirs = (
        {name: value / count for name, value in load_file(path).items()}
        for path, count in zip(paths, counts, strict=True)
    )
    gap = sum(float(((ours.get(n, 0) - theirs.get(n, 0)) ** 2).sum()) for n in ours | theirs)
    size = sum(float((value**2).sum()) for value in theirs.values())
    distance = math.sqrt(gap / size) if size else 0.0
    _say(f"one lane on the whole batch: the first gradient differs by {distance:.1e} (relative)")
    if distance < 1e-4:
        _say("  which is rounding")
        return
    reasons = [
        f"  {', '.join(names[:6])}{' and more' * (len(names) > 6)}: these {why}"
        for why, names in alone.of_kind("layers")[0]["layers"].items()
        if names
    ]
    if any(row["collectives"] for row in alone.of_kind("lane")):
        reasons.append("  the model has collectives, which may depend on the lanes")
    _say(
        "\n".join(reasons)
        or "  no layer explains that. Either fn draws random numbers or runs in low precision, or "
        "its loss isn't a mean over samples and needs samestep.Mean(value, count)"
    )
