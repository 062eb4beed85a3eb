"""The trials of a check, in order, and one verdict on all that they found."""

from collections.abc import Sequence
from dataclasses import replace

from samestep.base import statuses
from samestep.check import objective
from samestep.check.trials import (
    CheckedScript,
    Orders,
    Trial,
    TrialParting,
    first_difference,
    scratch_folder,
)

# Of a pass, unless the steps are given; and before the first stop.
_BATCHES, _FIRST_STOP = 8, 4
_VERDICTS = {
    objective.SAME: "The bits agree",
    objective.NOT_COMPARED: "No bit depends on the processes, and the objective wasn't compared",
    objective.BY_DESIGN: "No bit depends on the processes, but the objective depends on the lanes",
    objective.STATE: "No bit depends on the processes, but the model's state depends on the lanes",
    objective.ANOTHER: "FAILED: the lanes train another objective than the whole batch's",
}


def check(arguments: Sequence[str], processes: int, steps: int | None, lanes: int) -> int:
    """Prints the findings, and returns the exit status."""
    with scratch_folder() as scratch:
        script = CheckedScript(
            arguments, Orders(lanes, steps, None if steps else _BATCHES), scratch
        )
        alone = script.run("alone")
        if alone.status and any(row["is_shortened"] for row in alone.of_kind("loader")):
            script = replace(script, orders=script.orders._replace(batches=None))
            alone = script.run("whole passes")
        if alone.status or not (alone.calls or alone.of_kind("evaluation")):
            problem = "fails" if alone.status else "never calls run.step, run.backward or run.parts"
            _fail(f"On one process the script {problem}.", alone)
            # It may be the script's own test of its result that has failed.
            if (
                alone.calls
                and (finding := objective.compare(script, {})).outcome == objective.ANOTHER
            ):
                _conclude(finding, {})
            return statuses.FAILED
        script = replace(script, orders=script.orders._replace(calls=alone.calls))
        lanes, notices = min(row["lanes"] for row in alone.of_kind("start")), alone.notices
        _describe(script, alone, lanes)
        if (processes := min(processes, lanes)) == 1:
            _say("several processes: not tried, since the script has one lane or -n is 1")
        else:
            several = script.run("several", processes, 2)
            if _differs(script, alone, several, {0: f"{processes} processes"}):
                return statuses.FAILED
            notices = {**several.notices, **notices, **of_logged(script, alone, several)}
        if _resume_differs(script, alone):
            return statuses.FAILED
        finding = objective.Finding(objective.SAME, [])
        if lanes > 1 and alone.calls:
            finding = objective.compare(script, notices)
        return _conclude(finding, notices)


def _say(text: str) -> None:
    print(text, flush=True)


def _fail(text: str, trial: Trial) -> None:
    lines = [each for each in trial.output.splitlines() if f"log is in {trial.folder}" not in each]
    _say("\n".join([text, *lines[-30:]]))


def _describe(script: CheckedScript, alone: Trial, lanes: int) -> None:
    evaluations = len(alone.of_kind("evaluation"))
    _say(f"1 process, {lanes} lane(s): recorded {alone.calls} step(s), {evaluations} evaluation(s)")
    if any(row["is_shortened"] for row in alone.of_kind("loader")):
        _say(f"  each pass over a loader was ended after {script.orders.batches} batches")
    if any(row["is_in_first_epoch"] for row in alone.of_kind("end")):
        _say("  no epoch ended in these steps")


def _resume_differs(script: CheckedScript, alone: Trial) -> bool:
    """It stops early, and again near the end, when an epoch and an evaluation are behind it."""
    first, *later = alone.of_kind("start")
    calls = later[0]["call"] if later else alone.calls
    if not (first["has_folder"] or alone.of_kind("framework")) or calls < 2:
        _say("stop and resume: not tried, since the script has no folder or only one step")
        return False
    stop = min(_FIRST_STOP, calls // 2)
    trial, titles = script.run("resumed", hash_seed=3, stop_at=stop), {}
    while trial.status == statuses.STOPPED and trial.calls not in titles:
        titles[trial.calls] = f"stop after step {trial.calls} and resume"
        again = calls - 2 if calls - 2 > trial.calls + 2 and len(titles) == 1 else None
        trial = script.run("resumed", hash_seed=4, stop_at=again)
    if titles:
        return _differs(script, alone, trial, titles, resumed=True)
    if trial.status:
        _fail("Asked to save and stop, the script fails.", trial)
        return True
    _say("stop and resume: not tried, since no save point came in these steps; raise --steps")
    return False


def _differs(
    script: CheckedScript, alone: Trial, trial: Trial, titles: dict[int, str], resumed: bool = False
) -> bool:
    """`titles` names the trial's parts, by the call with which each begins."""
    difference = first_difference(alone, trial)
    reached = difference.call if difference else alone.calls
    *passed, title = [t for n, (call, t) in enumerate(titles.items()) if not n or call <= reached]
    for each in passed:
        _say(f"{each}: the same bits")
    if difference and not (trial.status and difference.kind == "missing"):
        _say(f"{title}: DIFFERENT {_where(difference)}.")
        if not trial.status:
            _say(explain(script, alone, difference, resumed))
    elif not trial.status:
        _say(f"{title}: the same bits")
    if trial.status:
        otherwise = "without a stop" if resumed else "on one process"
        _fail(f"{title}: the script FAILS, and {otherwise} it doesn't.", trial)
    return bool(difference or trial.status)


def _where(difference: TrialParting) -> str:
    word = "after" if difference.kind == "score" else "in"
    when = f"{word} step {difference.step}" if difference.step else "before the first step"
    return f"{when}. The first thing to differ is {difference.what}"


def _conclude(finding: objective.Finding, notices: dict[str, str]) -> int:
    # The comparison has only the first batches, and a notice may be about a later one.
    outcome = objective.ANOTHER if objective.TOPICS[0] in notices else finding.outcome
    unsaid = [text for text in notices.values() if text not in "".join(finding.lines)]
    for line in [*finding.lines, *(f"notice: {text}" for text in unsaid)]:
        _say(line)
    _say(_VERDICTS[outcome] + (f". See the {len(unsaid)} notice(s) above." if unsaid else "."))
    return statuses.FAILED if outcome == objective.ANOTHER else 0


# What a difference between two trials means. A cause is named only where a trial shows it.


_OWN_GENERATOR = "a generator of your own (torch.Generator, default_rng, random.Random)"
_OUTSIDE = "state that you gave to run.ignore, or that lies in a library or a file"
_ON_PROCESSES = {
    "weight": "code between steps that depends on the rank or on the process count",
    "setting": "a learning rate or schedule that depends on the rank or on the process count",
    "data": f"a dataset or collate_fn that keeps state, or uses {_OWN_GENERATOR} that isn't its "
    "attribute. The global generators are seeded for each sample",
    "loss": f"what else fn reads: {_OUTSIDE}, or a value that depends on the rank",
    "gradient": "a hook or a backward function that keeps state or depends on the rank",
    "score": f"what else the evaluation's fn or dataset reads: {_OUTSIDE}",
    "missing": "control flow that depends on the rank or on the process count",
}
_ON_RESUME = dict.fromkeys(("weight", "setting", "data", "loss", "gradient", "score"), _OUTSIDE)
_ON_RESUME["missing"] = "a loop that doesn't go on from the checkpoint. Use run.epochs or run.range"


def explain(script: CheckedScript, alone: Trial, difference: TrialParting, resumed: bool) -> str:
    """Tries one process again, to tell plain irreproducibility from what the trial changed."""
    calls = difference.call + 1

    def differ_as_early(first: Trial, second: Trial) -> bool:
        other = first_difference(first, second)
        return other is not None and other.call < calls

    for hash_seed in (3, 4) if resumed else (2,):
        rehashed = script.run(f"hash {hash_seed}", hash_seed=hash_seed, calls=calls)
        if not differ_as_early(alone, rehashed):
            continue
        if not differ_as_early(alone, again := script.run("again", calls=calls)):
            return (
                "Cause: an unordered set, or hash() of text. The result changes with "
                "PYTHONHASHSEED alone. Use sorted()."
            )
        if not differ_as_early(rehashed, again):
            return (
                "Cause: something that the first run left behind, since later runs agree with each "
                "other. If filling a cache draws random numbers, give it a generator of its own."
            )
        return (
            "Even two runs on one process differ. Look for an unseeded generator of your own, the "
            "time, or a model that is built before samestep.Run."
        )
    if not resumed and (asked := alone.of_kind("rank")) and difference.kind != "data":
        return (
            f"Likely cause: fn depends on the rank, which it reads at {asked[0]['line']}. "
            "Use samestep.lane()."
        )
    places = (_ON_RESUME if resumed else _ON_PROCESSES)[difference.kind]
    return f"All before it is equal, so look for {places}."


def of_logged(script: CheckedScript, alone: Trial, several: Trial) -> dict[str, str]:
    """A notice of a logged figure that depends on the processes. A time differs in any two runs."""

    def differing(other: Trial) -> set[str]:
        ours, theirs = (
            {(row["call"], row["name"]): row["digest"] for row in each.of_kind("logged")}
            for each in (alone, other)
        )
        return {key[1] for key in ours.keys() & theirs.keys() if ours[key] != theirs[key]}

    if (names := differing(several)) and (names := names - differing(script.run("repeated"))):
        return {
            "a logged figure": f"the logged {min(names)!r} depends on the number of processes. A "
            "variable that a run.parts loop sets has seen only this process's lanes: log "
            "run.figures(), or the result of run.step or run.evaluate."
        }
    return {}
