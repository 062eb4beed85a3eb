"""The code between `run.track` and the first loop, which must see in a resume what it first saw.

A script that only looks at a run wants the saved weights in the same place, and nothing says
beforehand whether a loop will come. So the first start notes the lines that use each object there.
A resume holds those objects back, until the loop begins or some other line uses them.
"""

import linecache
import os
import sys
import zlib
from collections import Counter
from collections.abc import Callable
from itertools import product, takewhile
from operator import eq
from types import CodeType
from typing import Any

from torch import nn
from torch.optim import Optimizer

from samestep.base import sites
from samestep.base.errors import SamestepError
from samestep.state.tracked import Tracked
from samestep.state.uses import UseWatcher


def _mark_without_source(code: CodeType, number: int) -> str:
    """For `python -c`, or a function that was sent to the process. Any edit changes them all."""
    return f"{zlib.crc32(code.co_code):08x}+{number - code.co_firstlineno}"


def _stack() -> list[tuple[CodeType, int]]:
    return [(each.f_code, each.f_lineno) for each in sites.users_frames(sys._getframe())]


class _Script:
    """Knows a line by a mark of its text, so that an edit elsewhere doesn't make it another."""

    def __init__(self) -> None:
        """It is made in the first `run.track`."""
        self._at_track = _stack()
        self._codes = codes = [code for code, _ in self._at_track]
        self._files = {code.co_filename for code in codes}
        self._folder = os.path.dirname(codes[-1].co_filename) if codes else ""
        self.name = [*sorted(map(os.path.basename, self._files)), *(e.co_name for e in codes[-1:])]
        self._marks: dict[str, list[str]] = {}
        # The lines of the files that have led to `track`.
        self.marks = {mark for file in self._files for mark in self._marks_of(file)}
        for code in (each for each in codes if not self._marks_of(each.co_filename)):
            self.marks.update(_mark_without_source(code, n) for *_, n in code.co_lines() if n)

    def _marks_of(self, file: str) -> list[str]:
        """For each line, a checksum of its text and of how often that came before."""
        if file not in self._marks:
            counts, marks = Counter[str](), self._marks.setdefault(file, [])
            for text in map(str.rstrip, linecache.getlines(file)):
                counts[text] += 1
                marks.append(format(zlib.crc32(f"{counts[text]} {text!a}".encode()), "08x"))
        return self._marks[file]

    def lines(self) -> dict[str, sites.Site]:
        """By mark: the script's lines that are running, and have begun since `track`."""
        stack, found = _stack(), {}
        # The callers that `track` had too say how the script was started, and not what it does.
        start = len(list(takewhile(bool, map(eq, stack, self._at_track))))
        for code, number in stack[start:]:
            if (file := code.co_filename) not in self._files and "-packages" in file:
                continue
            if 0 < number <= len(marks := self._marks_of(file)):
                found[marks[number - 1]] = file, number
            elif code in self._codes:
                found[_mark_without_source(code, number)] = file, number
        return found

    def relative(self, file: str) -> str:
        return os.path.relpath(file, self._folder or os.curdir)

    def outermost_line(self) -> list[str]:
        """Its mark and its file's name, or nothing."""
        lines = [[mark, os.path.basename(file)] for mark, (file, _) in self.lines().items()]
        return lines[0] if lines else []

    def is_same(self, old_name: list[str], loop: list[str]) -> bool:
        """It may have been renamed, or started by a debugger. `loop` began the training."""
        if old_name == self.name or old_name[-1:] != self.name[-1:] or not loop:
            return old_name == self.name
        new = [file for file in self._files if os.path.basename(file) not in old_name]
        return loop[1] in self.name or any(loop[0] in self._marks_of(file) for file in new)

    def has_lost(self, mark: str, file: str, old_name: list[str]) -> bool:
        """Whether the line was edited or removed. A notebook's cell leaves no file to ask."""
        if os.path.basename(file) in old_name:
            return mark not in self.marks
        path = os.path.normpath(os.path.join(self._folder, file))
        return path.endswith(".py") and os.path.isfile(path) and mark not in self._marks_of(path)


class Prelude:
    """`release` restores objects that were held back, and is told whether the loop has begun."""

    def __init__(
        self, tracked: Tracked, saved: dict[str, Any], release: Callable[[set[str], bool], None]
    ) -> None:
        """`saved` is the state of the checkpoint, or empty."""
        self._tracked, self._release, self._uses = tracked, release, UseWatcher(self._on_use)
        self.paused = self._uses.paused
        # What goes into checkpoints. It is empty until the first loop, and None in a run that an
        # earlier release began.
        self.note: dict[str, Any] | None = saved.get("prelude") if saved else {}
        self._script: _Script | None = None
        # By name: the lines of the first start that used the object, and those of this start.
        self._known: dict[str, dict[str, str]] = {}
        self._seen: dict[str, dict[str, str]] = {}
        self.held: set[str] = set()
        # By name: the line that first got the object as it was built, or as it was saved.
        self._got_built: dict[str, str] = {}
        self._got_saved: dict[str, str] = {}
        self._is_edited = self._has_loaded = self.is_over = False
        self.is_same_script = False
        self._refusal = ""

    def on_track(self, names: list[str]) -> None:
        """Afterwards `held` says which names have to wait."""
        if self.is_over or self.note is None:
            return
        objects = self._tracked.objects
        if not self._script:
            self._meet(_Script())
        waiting = self._known.keys() - self._got_saved.keys()
        if self.is_same_script and not self._has_loaded:
            self.held |= waiting.intersection(names)
        if self.held & self._models():
            # An optimizer's state fits the model as the loop has it, which may be pruned by then.
            self.held |= self._tracked.optimizers().keys() & names
        for name, optimizer in product(names, self._tracked.optimizers()):
            if getattr(objects[name], "optimizer", None) is objects[optimizer]:
                if optimizer not in names:  # a scheduler is compared by what it finds in there
                    self._on_use({optimizer})
                self.held.update([name] * (optimizer in self.held))
        if self._known or not self.note:
            self._uses.watch(objects)

    def _models(self) -> set[str]:
        return {k for k, each in self._tracked.objects.items() if isinstance(each, nn.Module)}

    def _meet(self, script: _Script) -> None:
        self._script = script
        if note := self.note:
            name, lines = note["script"], [e for v in note["uses"].values() for e in v.items()]
            self.is_same_script = script.is_same(name, note["loop"])
            self._known = note["uses"]
            # Then a line that isn't known may be an old one in new words.
            self._is_edited = any(script.has_lost(mark, file, name) for mark, file in lines)

    def use_models(self) -> bool:
        """For an evaluation, or the like. It says whether a model is held back from it."""
        if self.is_over or not self._script:
            return False
        with self.paused():
            self._on_use(self._models())
        return bool(self._models() & self.held)

    def _on_use(self, names: set[str]) -> None:
        assert self._script
        running = self._script.lines()
        lines = {mark: self._script.relative(file) for mark, (file, _) in running.items()}
        here = sites.describe(next(iter(running.values()), None) or sites.find())
        for name in sorted(names):
            is_known = name in self._known and lines.keys() <= self._known[name].keys()
            if not self.note or (name in self.held and (is_known or self._is_edited)):
                self._seen.setdefault(name, {}).update(lines)
                self._got_built.setdefault(name, here)
            elif not is_known:
                self._got_saved.setdefault(name, here)
            elif not self._has_loaded:
                self._refusal = self._refusal or self._too_late(name, here)
        self._give(self.held & self._got_saved.keys(), is_at_loop=False)

    def _too_late(self, name: str, here: str) -> str:
        text = f"{here} had {name!r} as it was built on the run's first start, and now as saved"
        if self.is_same_script:
            first = self._got_saved.get(name, "an earlier line")
            return f"{text}, since {first} has asked for that. Move that line below {here}."
        return (
            f"{text}, since this seems to be another script. If it is the same, give its file and "
            "function their old names. If the line is to get the saved values, call "
            "run.load(model) above it."
        )

    def _give(self, names: set[str], is_at_loop: bool) -> None:
        objects = self._tracked.objects
        given = [objects[name] for name in names if isinstance(objects[name], Optimizer)]
        names |= {k for k in self.held if getattr(objects[k], "optimizer", None) in given}
        if names:
            self.held -= names
            self._release(names, is_at_loop)

    def give_all(self) -> None:
        """The script has asked for what was saved."""
        self._has_loaded = True
        self._give(set(self.held), is_at_loop=False)

    def end(self, groups: Callable[[], dict[str, Any]]) -> None:
        """The script is about to loop or to train. `groups` describes its optimizers."""
        if self._refusal:
            raise SamestepError(self._refusal)
        if self.is_over:
            return
        self.stop_watching()
        now = {name: each for name, each in groups().items() if name in self._seen}
        self._give(set(self.held), is_at_loop=True)
        if self._script and (
            not self.note or (self.is_same_script and (self._seen or self._is_edited))
        ):
            kept = {} if self._is_edited else self._known
            self.note = {
                "script": self._script.name,
                "loop": self._script.outermost_line(),
                "uses": {k: kept.get(k, {}) | self._seen.get(k, {}) for k in kept | self._seen},
                "groups": (self.note or {}).get("groups", {}) | now,
            }

    def finish(self) -> None:
        """The script has ended well. What the other processes skip, the main one may have seen."""
        has_looked = self._got_saved.keys() & self._models() and not self._is_edited
        unrestored = sorted(self.held & self._models() & self._got_built.keys())
        if unrestored and not has_looked and self._tracked.comm.rank == 0:
            name = unrestored[0]
            raise SamestepError(
                f"The script has ended without a loop, and {name!r} never got its saved weights. "
                f"{self._got_built[name]} had it as it was built, since the run's first start used "
                f"it there before training. To look at the trained run, call run.load({name}) "
                "above that line."
            )
        self.give_all()

    def stop_watching(self) -> None:
        self.is_over = True
        self._uses.close()

    def close(self) -> None:
        """Without a cycle of references, the models of a run that has ended are freed at once."""
        self.stop_watching()
        self._release = lambda names, is_at_loop: None
