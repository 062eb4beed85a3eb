"""The progress line and the run's last line, as pure functions."""

from collections.abc import Mapping, Sequence

from samestep.base.stopwatch import WAITING, Straggler


def duration(seconds: float) -> str:
    if seconds < 59.5:
        return f"{seconds:.{(seconds < 9.95) + (seconds < 0.095)}f} s"
    minutes, rest = divmod(round(seconds), 60)
    return f"{minutes} min {rest} s" if minutes < 60 else f"{minutes // 60} h {minutes % 60} min"


def rate(per_s: float, unit: str) -> str:
    return f"{per_s:,.{0 if per_s >= 10 else 2}f} {unit}/s"


def progress(step: int, total: int | None, loss: float, speed: str, left_s: float | None) -> str:
    parts = [f"step {step}" + (f"/{total}" if total else ""), f"loss {loss:#.4g}", speed]
    return "  ".join([*parts, f"{duration(left_s)} left"] if left_s else parts)


def time_split(steps: int, speed: str, seconds: Mapping[str, float]) -> str:
    total = sum(seconds.values())
    shares = [
        f"{'waiting for others' if phase == WAITING else phase} {spent / total:.0%}"
        for phase, spent in sorted(seconds.items(), key=lambda item: -item[1])
        if spent >= 0.005 * total
    ]
    counted = f"{steps:,} step{'s' * (steps != 1)}"
    return f"{counted} in {duration(total)}, {speed}: {', '.join(shares)}."


def blame(slow: Straggler, hosted: Sequence[int]) -> str:
    """`hosted` counts each process's lanes."""
    advice = "Look at its host's load and its lanes' samples."
    if hosted[slow.rank] > min(hosted):
        advice = (
            f"It hosts {hosted[slow.rank]} lanes and another hosts {min(hosted)}; use a process "
            f"count that divides {sum(hosted)}."
        )
    return (
        f"Process {slow.rank} was last in {slow.share_of_calls:.0%} of the calls, and the others "
        f"waited {duration(slow.waited_s)} for it. {advice}"
    )
