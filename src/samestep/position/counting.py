"""Finds a count that a `for` statement keeps by itself, and that a resume can't put back."""

import inspect
import itertools
from collections.abc import Iterable
from types import CodeType, FrameType, FunctionType, GeneratorType

from samestep.base.errors import SamestepError
from samestep.base.sites import PACKAGE
from samestep.position.loops import Numbers
from samestep.state import frames, kinds, signs
from samestep.state.frames import Statement
from samestep.state.tracked import BatchSequence

ENUMERATE, ISLICE, ZIP, FOR = "enumerate", "islice", "zip", "a `for` around next()"
_COUNTERS: dict[type, str] = {
    enumerate: ENUMERATE,
    itertools.islice: ISLICE,
    itertools.cycle: ISLICE,
}
FOR_A_PASS = {
    ENUMERATE: "Write `enumerate(train, train.position)`, or count with batch.index",
    ISLICE: "Write `if batch.index == n: break` in the loop, or `for step in run.range(n):`",
    ZIP: "Write `for batch in train:`, and find the other values by batch.index",
    FOR: "Write `for batch in train:`, or `for step in run.range(n):`",
}
# With one of these, a statement begins where the run stands.
_PLACES = {"position", "steps", "state", "last_epoch"}

# Where a `for` statement begins.
Place = tuple[CodeType, int]


def counter(is_pass: bool) -> str:
    """While the script asks for an item: what counts the items on their way to it, or ""."""
    for frame in frames.callers():
        is_script = frames.is_script_file(frame.f_code.co_filename)
        if is_script and (found := _counter_in(frame, frames.asking_statement(frame), is_pass)):
            return found
        if not frame.f_code.co_flags & inspect.CO_GENERATOR and frame.f_code.co_name != "__next__":
            break
    return ""


def _counter_in(frame: FrameType, statement: Statement, is_pass: bool) -> str:
    values = statement.values(frame)
    values = [now for was, now in zip([None, *values], values, strict=False) if was is not len]
    values = [inner for each in values for inner in signs.wrapped_by(each, 4)]
    classes = [each if isinstance(each, type) else type(each) for each in values]
    found = {_COUNTERS.get(each) for each in classes}
    if zip in classes and (any(map(_starts_again, values)) or sum(map(_goes_on, values)) < 2):
        found.add(ZIP)
    for each in values if is_pass else ():
        # Such as `first(train, 100)`. A generator's own frame is looked at.
        if isinstance(each, FunctionType) and frames.is_script_file(each.__code__.co_filename):
            is_plain = not each.__code__.co_flags & inspect.CO_GENERATOR
            found.update(each.__code__.co_names * is_plain)
    targets = statement.targets
    if (targets[1:] and targets[0] not in statement.used) or _begins_at_a_place(statement):
        found.discard(ENUMERATE)
    return next((each for each in (ISLICE, ZIP, ENUMERATE) if each in found), "")


def _goes_on(value: object) -> bool:
    """A loader, a loop or a pass, or a generator, whose own frame is looked at."""
    code = getattr(value, "__code__", None) if isinstance(value, FunctionType) else None
    if code:
        return bool(code.co_flags & inspect.CO_GENERATOR) or code.co_filename.startswith(PACKAGE)
    return isinstance(value, BatchSequence | GeneratorType | Numbers) or value is itertools.repeat


def _starts_again(value: object) -> bool:
    if value is range or value is itertools.count:
        return True
    is_bar = kinds.kind_of(type(value), frozenset()) == kinds.FREE
    is_other = isinstance(value, str | zip | itertools.repeat)
    return isinstance(value, Iterable) and not (_goes_on(value) or is_bar or is_other)


def _begins_at_a_place(statement: Statement) -> bool:
    return any(_PLACES.intersection(names[1:]) for names in statement.loads)


def open_statements() -> set[Place]:
    found = ((each.f_code, frames.open_statements(each)) for each in frames.of_script())
    return {(code, each.start) for code, statements in found for each in statements}


def counter_around_next(outer: set[Place]) -> str:
    """As in `for i in range(100): batch = next(batches)`, below the `outer` statements."""
    for frame in frames.of_script()[::-1]:
        statements = frames.open_statements(frame)
        if any(each.start == frame.f_lasti for each in statements):
            if frame.f_code.co_flags & inspect.CO_GENERATOR:
                continue  # it hands the batches on
            break
        for each in statements:
            if (frame.f_code, each.start) not in outer and not _goes_by_the_run(each, frame):
                return FOR
    return ""


def _goes_by_the_run(statement: Statement, frame: FrameType) -> bool:
    is_endless = itertools.count in map(_if_a_class, statement.values(frame))
    return (is_endless and not statement.used) or _begins_at_a_place(statement)


def require_none_on_a_loop() -> None:
    if found := counter(is_pass=False):
        raise SamestepError(
            f"{found} counts the iterations of run.epochs or run.range, and would begin at 0 again "
            "in a resume. Write `for epoch in run.epochs(n):`, and use that number."
        )


class PlainLoops:
    """The script's own `for` statements, around training outside any loop of the run."""

    def __init__(self) -> None:
        # These began before the run did, as over a sweep's settings.
        self._earlier: set[Place] = set()
        self._earlier = {(frame.f_code, each.start) for frame, each in self._open()}

    def _open(self) -> list[tuple[FrameType, Statement]]:
        return [
            (frame, each)
            for frame in frames.of_script()
            for each in frames.open_statements(frame)
            if frame.f_lasti != each.start and (frame.f_code, each.start) not in self._earlier
        ]

    def require_none(self, call: str) -> None:
        """One that has a start of the script's choice is checked by the resume."""
        for frame, each in self._open():
            values = each.values(frame)
            starts = [now for was, now in zip(values, each.loads[1:], strict=False) if was is range]
            has_start = any(starts) and each.most_arguments > 1
            if not (has_start or _goes_by_the_run(each, frame)):
                name = ", ".join(each.targets) or "_"
                raise SamestepError(
                    f"The loop at {frame.f_code.co_filename}:{each.line} would begin again in a "
                    f"resume, and train twice. Write `for {name} in {call}(n):` in its place."
                )

    def numbers(self) -> list[int]:
        found = [frames.variables(f).get(name) for f, each in self._open() for name in each.used]
        return [each for each in found if type(each) is int]

    def require_at(self, saved: list[int]) -> None:
        if saved and (now := self.numbers()) and now != saved:
            raise SamestepError(
                f"The script's own `for` loop was at {saved[-1]} when the run was saved, and has "
                f"begun at {now[-1]}. Begin it at {saved[-1]}; in a new run, loop with run.epochs."
            )


def _if_a_class(value: object) -> object:
    return value if isinstance(value, type) else None
