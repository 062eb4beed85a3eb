"""What a difference between two trials means. A cause is named only where a trial shows it."""

from samestep.check.trials import Parting, Script, Trial, first_difference

_OWN_GENERATOR = "a generator of your own (torch.Generator, default_rng, random.Random)"
_OUTSIDE = f"a module that isn't tracked, a global counter or cache, or {_OWN_GENERATOR}"
_ON_PROCESSES = {
    "weight": "code between steps that depends on the rank or on the process count",
    "setting": "a learning rate or schedule that depends on the rank or on the process count",
    "batch": f"a dataset or collate_fn that keeps state, or uses {_OWN_GENERATOR} that isn't its "
    "attribute. The global generators are seeded for each sample",
    "loss": f"what else fn reads: {_OUTSIDE}, or a value that depends on the rank",
    "gradient": "a hook or a backward function that keeps state or depends on the rank",
    "score": f"what else the evaluation's fn or dataset reads: {_OUTSIDE}",
    "missing": "control flow that depends on the rank or on the process count",
}
_ON_RESUME = {
    "weight": "state that isn't tracked, such as a moving average; a count of steps of your own, "
    "in place of run.steps; or code above the loop that edits the weights again",
    "setting": "a schedule that counts by enumerate or isn't tracked. Compute it from run.steps",
    "batch": "an iterator of the script's own, data drawn from "
    f"{_OWN_GENERATOR}, or a loop that isn't run.epochs or run.range",
    "loss": "state that isn't saved: a counter, an index from enumerate, or "
    f"{_OWN_GENERATOR}. Use run.steps, batch.index, run.state "
    "and the global generators",
    "gradient": "state that isn't tracked, in a hook or a backward function",
    "score": "a model or a counter that the evaluation uses and that isn't tracked",
    "missing": "a loop that doesn't go on from the checkpoint. Use run.epochs or run.range",
}


def explain(script: Script, alone: Trial, difference: Parting, resumed: bool) -> str:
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
    if notice := alone.notices.get("an untracked module"):
        return f"Likely cause: {notice}"
    untracked = [name for row in alone.of_kind("untracked") for name in row["names"]]
    if resumed and untracked and difference.kind in ("weight", "setting"):
        return f"Likely cause: {' and '.join(untracked)} isn't tracked. Pass it to run.track."
    if not resumed and (asked := alone.of_kind("rank")) and difference.kind != "batch":
        return (
            f"Likely cause: fn depends on the rank, which it reads at {asked[0]['line']}. "
            "Use samestep.lane()."
        )
    places = (_ON_RESUME if resumed else _ON_PROCESSES)[difference.kind]
    return f"All before it is equal, so look for {places}."


def of_logged(script: Script, alone: Trial, several: Trial) -> dict[str, str]:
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
