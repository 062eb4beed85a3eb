"""`samestep diff`: the first step at which two runs' traces part."""

from collections.abc import Iterator
from pathlib import Path
from typing import Any

from samestep.base import statuses
from samestep.base.errors import SamestepError
from samestep.check import ranks
from samestep.trace import rows
from samestep.trace.rows import Row


class TraceReader:
    """A run's rows in order. `conditions` are those of the last row that it gave."""

    def __init__(self, folder: Path, name: str) -> None:
        self.name, self.conditions, self.last_step = name, dict[str, Any](), 0
        found = (each / rows.FILE for each in (folder, folder.parent.parent, folder.parent))
        is_inside = folder.name.startswith(("checkpoint", "step-"))
        self._path = folder if folder.is_file() else folder / rows.FILE
        self._path = next(filter(Path.exists, found), self._path) if is_inside else self._path
        if not self._path.exists():
            problem = f"has no {rows.FILE}" if folder.exists() else "doesn't exist"
            raise SamestepError(
                f"{name} {problem}. Name the folder of a run that has made a step: what Run, "
                "--out, output_dir or --trace was given, or Lightning's version_N."
            )

    def __iter__(self) -> Iterator[Row]:
        try:
            with self._path.open("rb") as file:
                for each in rows.entries(file, self._path):
                    if isinstance(each, Row):
                        self.last_step = self.last_step if each.kind else each.step
                        yield each
                    else:
                        self.conditions = each.get("conditions", self.conditions)
        except OSError as error:
            raise SamestepError(f"Can't read {self._path}: {error.strerror}.") from None


def diff(folders: list[Path], names: list[str]) -> int:
    """Prints the findings, and returns the exit status."""
    if all(map(ranks.has_trace, folders)):
        labels = [f"in {each}" for each in names]
        return ranks.compare(ranks.read(folders[0]), ranks.read(folders[1]), labels)
    first, second = readers = [*map(TraceReader, folders, names)]
    comparison, steps, last = rows.Comparison(), 0, 0
    for pair in _pairs(iter(first), iter(second)):
        if (pair[0].kind == rows.END) != (pair[1].kind == rows.END):
            continue  # a script may edit the weights between an end and the step that extends it
        if parting := comparison.add(*pair):
            print(f"The runs part {parting}.\n{parting.hint}")
            if parting.step > last + 1:
                print(f"Steps {last + 1} to {parting.step - 1} aren't in both traces.")
            _show_conditions(readers)
            return statuses.FAILED
        if pair[0].kind != rows.END:
            steps, last = steps + (pair[0].step > last), pair[0].step
    if not steps:
        raise SamestepError(f"The traces of {names[0]} and {names[1]} have no step in common.")
    print(f"The runs agree in all {steps:,} steps that both traces have, up to step {last:,}.")
    for each in (each for each in readers if each.last_step > last):
        print(f"{each.name} goes on to step {each.last_step:,}.")
    _show_conditions(readers)
    return 0


def _pairs(first: Iterator[Row], second: Iterator[Row]) -> Iterator[tuple[Row, Row]]:
    """The calls that both have. It reads both to their ends."""
    ours, theirs = next(first, None), next(second, None)
    while ours or theirs:
        if ours and theirs and ours.call == theirs.call:
            yield ours, theirs
            ours, theirs = next(first, None), next(second, None)
        elif ours and (not theirs or ours.call < theirs.call):
            ours = next(first, None)
        else:
            theirs = next(second, None)


def _show_conditions(readers: list[TraceReader]) -> None:
    ours, theirs = (each.conditions for each in readers)
    if names := rows.changed(ours, theirs):
        print(f"Settings and versions that differ, in {readers[0].name} and {readers[1].name}:")
    for name in names:
        if name != "arithmetic":
            print(f"  {name}: {ours[name]!r} and {theirs[name]!r}")
        elif kinds := rows.changed(ours[name]["kernels"], theirs[name]["kernels"]):
            print(f"  the rounding of {' and of '.join(kinds)}")
        else:
            print("  the CPU's settings, though the kernels that were tried round alike")
