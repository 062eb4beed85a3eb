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
from collections.abc import Callable, Iterable
from itertools import product, takewhile
from operator import eq
from typing import Any

from torch import nn
from torch.optim import Optimizer

from samestep.base import sites
from samestep.base.errors import SamestepError
from samestep.state.tracked import Tracked
from samestep.state.uses import Uses


class _Script:
    """Knows a line by its text, so that an edit elsewhere doesn't make it another."""

    def __init__(self) -> None:
        """It is made in the first `run.track`."""
        frames = sites.users_frames(sys._getframe())
        self._at_track = [(each.f_code.co_filename, each.f_lineno) for each in frames]
        self._files = {file for file, _ in self._at_track}
        self._folder = os.path.dirname(self._at_track[-1][0]) if frames else ""
        function = [each.f_code.co_name for each in frames[-1:]]
        self.name = [*sorted(map(os.path.basename, self._files)), *function]
        self._marks: dict[str, list[str]] = {}

    def _marks_of(self, file: str) -> list[str]:
        """For each line, a checksum of its text and of how often that came before."""
        if file not in self._marks:
            counts, marks = Counter[str](), self._marks.setdefault(file, [])
            for text in map(str.rstrip, linecache.getlines(file)):
                counts[text] += 1
                marks.append(format(zlib.crc32(f"{counts[text]} {text!a}".encode()), "08x"))
        return self._marks[file]

    def lines(self) -> dict[str, str]:
        """The script's lines that have begun since `track` and are running: by mark, their file."""
        stack = [(e.f_code.co_filename, e.f_lineno) for e in sites.users_frames(sys._getframe())]
        # The callers that `track` had too say how the script was started, and not what it does.
        start = len(list(takewhile(bool, map(eq, stack, self._at_track))))
        found = {}
        for file, number in stack[start:]:
            if file in self._files or "-packages" not in file:
                marks = self._marks_of(file)
                mark = marks[number - 1] if 0 < number <= len(marks) else f"line {number}"
                found[mark] = os.path.relpath(file, self._folder or os.curdir)
        return found

    def has(self, marks: Iterable[str]) -> bool:
        """Whether the files that called `track` have all these lines."""
        return {mark for file in self._files for mark in self._marks_of(file)}.issuperset(marks)

    def has_lost(self, lines: dict[str, str]) -> bool:
        """Whether one was edited or removed. A notebook's cell leaves no file to ask."""
        for mark, file in lines.items():
            marks = self._marks_of(os.path.normpath(os.path.join(self._folder, file)))
            if marks and mark not in marks and not self.has([mark]):
                return True
        return False


class Prelude:
    """`release` restores objects that were held back, and is told whether the loop has begun."""

    def __init__(
        self, tracked: Tracked, saved: dict[str, Any], release: Callable[[set[str], bool], None]
    ) -> None:
        """`saved` is the state of the checkpoint, or empty."""
        self._tracked, self._release, self._uses = tracked, release, Uses(self._on_use)
        self.paused = self._uses.paused
        # What goes into checkpoints. It is empty in a run that was saved before its first loop.
        self.note: dict[str, Any] | None = saved.get("prelude") if saved else {}
        self._script: _Script | None = None
        # By name: the lines of the first start that used the object, and those of this start.
        self._known: dict[str, dict[str, str]] = {}
        self._seen: dict[str, dict[str, str]] = {}
        self.held: set[str] = set()
        # By name: the line that first got the object as it was built, or as it was saved.
        self._got_built: dict[str, str] = {}
        self._got_saved: dict[str, str] = {}
        self._is_edited = self.is_over = False
        self.is_same_script = False
        self._refusal = ""

    def on_track(self, names: list[str]) -> None:
        """Afterwards `held` says which names have to wait."""
        if self.is_over or self.note is None:
            return
        objects = self._tracked.objects
        if not self._script:
            self._meet(_Script())
        self.held |= (self._known.keys() - self._got_saved.keys()).intersection(names)
        for name, optimizer in product(names, self._tracked.optimizers()):
            if getattr(objects[name], "optimizer", None) is objects[optimizer]:
                if optimizer not in names:  # a scheduler is compared by what it finds in there
                    self._on_use({optimizer})
                self.held.update([name] * (optimizer in self.held))
        self._uses.watch({k: v for k, v in objects.items() if k in self._known or not self.note})

    def _meet(self, script: _Script) -> None:
        self._script = script
        if note := self.note:
            lines = {k: v for each in note["uses"].values() for k, v in each.items()}
            is_renamed = bool(note["loop"]) and script.has([*lines, *note["loop"]])
            self.is_same_script = note["script"] == script.name
            self.is_same_script |= is_renamed and note["script"][-1:] == script.name[-1:]
            self._known = note["uses"] if self.is_same_script else {}
            # Then a line that isn't known may be an old one in new words.
            self._is_edited = script.has_lost(lines)

    def use_models(self) -> bool:
        """For an evaluation, or the like. It says whether a model is held back from it."""
        if self.is_over or not self._script:
            return False
        models = {k for k, each in self._tracked.objects.items() if isinstance(each, nn.Module)}
        with self.paused():
            self._on_use(models)
        return bool(models & self.held)

    def _on_use(self, names: set[str]) -> None:
        assert self._script
        lines, here = self._script.lines(), sites.describe(sites.find())
        for name in sorted(names):
            is_known = name in self._known and lines.keys() <= self._known[name].keys()
            if not self.note or (name in self.held and (is_known or self._is_edited)):
                self._seen.setdefault(name, {}).update(lines)
                self._got_built.setdefault(name, here)
            elif name in self.held:
                self._got_saved[name] = here
            elif is_known and self._got_saved.get(name) and not self._refusal:
                self._refusal = (
                    f"{here} needs {name!r} as it was built, as on the first start. But "
                    f"{self._got_saved[name]}, which that start didn't run, has been given the "
                    f"saved {name!r} before. Move that line below {here}."
                )
        self._give(self.held & self._got_saved.keys(), is_at_loop=False)

    def _give(self, names: set[str], is_at_loop: bool) -> None:
        objects = self._tracked.objects
        given = [objects[name] for name in names if isinstance(objects[name], Optimizer)]
        names |= {k for k in self.held if getattr(objects[k], "optimizer", None) in given}
        if names:
            self.held -= names
            self._release(names, is_at_loop)

    def give_all(self) -> None:
        """The script has asked for what was saved."""
        self._got_saved |= dict.fromkeys(self.held, "")
        self._give(set(self.held), is_at_loop=False)

    def end(self, groups: Callable[[], dict[str, Any]]) -> None:
        """The script is about to loop or to train. `groups` describes its optimizers."""
        if self._refusal:
            raise SamestepError(self._refusal)
        if self.is_over:
            return
        self.is_over = True
        self._uses.close()
        now = {name: each for name, each in groups().items() if name in self._seen}
        self._give(set(self.held), is_at_loop=True)
        if self._script and (
            not self.note or (self.is_same_script and (self._seen or self._is_edited))
        ):
            kept = {} if self._is_edited else self._known
            self.note = {
                "script": self._script.name,
                "loop": list(self._script.lines()),
                "uses": {k: kept.get(k, {}) | self._seen.get(k, {}) for k in kept | self._seen},
                "groups": (self.note or {}).get("groups", {}) | now,
            }

    def finish(self) -> None:
        """The script has ended well."""
        objects = self._tracked.objects
        for name in sorted(self.held & self._got_built.keys()):
            if isinstance(objects[name], nn.Module):
                raise SamestepError(
                    f"The script has ended without a loop, and {name!r} never got its saved "
                    f"weights. {self._got_built[name]} had it as it was built, since the run's "
                    "first start used it there before training. To look at the trained run, call "
                    f"run.load({name}) above that line."
                )
        self.give_all()

    def close(self) -> None:
        self.is_over = True
        self._uses.close()
