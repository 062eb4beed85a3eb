"""The report of an exception: short, and with the user's own lines in it."""

import traceback

from samestep.base import sites
from samestep.base.errors import PeerError, SamestepError

_MOST_LINES = 36


def describe(error: BaseException, rank: int, steps: int) -> str:
    trace = error.__traceback__
    # An exception that is still on its way up has only the inner part of its traceback.
    outer = (
        traceback.extract_stack(trace.tb_frame.f_back) if trace and trace.tb_frame.f_back else []
    )
    frames = [*outer, *traceback.extract_tb(trace)]
    users = [frame for frame in frames if sites.is_users(frame.filename)]
    site = sites.describe((users[-1].filename, users[-1].lineno or 0) if users else None)
    lane = getattr(error, "samestep_lane", None)
    who = f"process {rank}" + ("" if lane is None else f" (lane {lane})")
    when = f"after step {steps}" if steps else "before the first step"
    if getattr(error, "samestep_evaluating", False):
        when = f"in the evaluation {when}"
    elif lane is not None:
        when = f"in step {steps + 1}"
    if isinstance(error, KeyboardInterrupt):
        return f"interrupted {when}, with process {rank} at {site}."
    if isinstance(error, SystemExit):
        return f"{who} exited with status {error.code} {when}, at {site}, and the others need it."
    if isinstance(error, SamestepError) and lane is None and "samestep/recipes" in site:
        return str(error)  # whole, since it may list files to mend
    if isinstance(error, SamestepError):
        # Most of these are raised by every process alike, and their text names the guilty one.
        whose = f" in {who}" if lane is not None or isinstance(error, PeerError) else ""
        where = f", at {site}" if users else ""
        return _shortened(f"the run failed{whose} {when}{where}:\n{error}".splitlines())
    lines = [f"{who} failed {when}:", "Traceback (the frames of samestep and torch are left out):"]
    for frame in users or frames:
        lines += [f'  File "{frame.filename}", line {frame.lineno}, in {frame.name}']
        lines += [f"    {frame.line}"] if frame.line else []
    lines += "".join(traceback.format_exception_only(type(error), error)).splitlines()
    if cause := error.__cause__:
        lines += [f"It was caused by {cause!r:.200}"]
    return _shortened(lines)


def _shortened(lines: list[str]) -> str:
    if len(lines) > _MOST_LINES:
        lines = [
            *lines[:12],
            f"  ... {len(lines) - _MOST_LINES + 1} lines ...",
            *lines[13 - _MOST_LINES :],
        ]
    return "\n".join(lines)
