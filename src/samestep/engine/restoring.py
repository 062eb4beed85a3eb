"""Finds the checkpoint to go on from, and hands its state to the objects as they are tracked."""

import platform
from dataclasses import asdict
from pathlib import Path
from typing import Any

import torch

from samestep.checkpoint import files, folder
from samestep.engine import entries
from samestep.engine.settings import Settings
from samestep.engine.tracked import Tracked
from samestep.errors import SamestepError, notice


def choose(run: Path, resume: Path | None) -> tuple[Path | None, str | None]:
    """The checkpoint to start from, and the mark of the one that `resume` names."""
    own = folder.listed(run)
    latest = folder.newest_whole(own) if own and not resume else None
    origin = None
    if resume:
        latest = chosen = folder.newest_whole(folder.find(resume))
        origin = files.sha256_of(chosen / files.MANIFEST)
        newest = next((each for each in reversed(own) if files.damage(each) is None), None)
        if newest and files.Checkpoint(newest).state["origin"] == origin:
            latest = newest  # the same command again, after a stop or a restart
        elif own and not is_in(chosen, run):
            raise SamestepError(
                f"{run} holds checkpoints of its own, so it can't go on from {resume}. "
                "Use a new folder."
            )
    return latest, origin


def is_in(checkpoint: Path, run: Path) -> bool:
    return checkpoint.resolve().parent == (run / "checkpoints").resolve()


def conditions(settings: Settings, device: torch.device) -> dict[str, Any]:
    """All that the bits depend on, besides the script."""
    if device.type == "cuda":
        kind = torch.cuda.get_device_name(device)
    else:
        kind = f"{platform.machine()} {torch.backends.cpu.get_cpu_capability()}"
    return {**asdict(settings), "torch": str(torch.__version__), "device": f"{device.type} {kind}"}


def compare(saved: dict[str, Any], now: dict[str, Any], speak: bool) -> None:
    if saved["seed"] != now["seed"]:
        raise SamestepError(
            f"The seed was {saved['seed']} and is now {now['seed']}. Change it back to resume, "
            "or start a new run folder."
        )
    for name, old in saved.items():
        if old != now[name] and speak:
            notice(
                f"{name} was {old} and is now {now[name]}. The samples and their order stay the "
                "same, but the bits will differ from those of a run without this change."
            )


class Restorer:
    """Holds a checkpoint until the first step after the resume."""

    def __init__(
        self, checkpoint: files.Checkpoint, tracked: Tracked, device: torch.device, speak: bool
    ) -> None:
        self._checkpoint = checkpoint
        self._tracked = tracked
        self._device = device
        self._speak = speak
        self._saved: dict[str, Any] = checkpoint.state["objects"]
        self.waiting = set(self._saved)
        self._restored: list[str] = []

    def state(self) -> dict[str, Any]:
        state: dict[str, Any] = self._checkpoint.decode(
            self._checkpoint.state["state"], self._device
        )
        return state

    def on_track(self, names: list[str], catching_up: bool) -> None:
        """A script may track a name several times, as for an optimizer in each phase.

        The saved state goes to the object that is tracked at the same point as the saved one.
        """
        for name in names:
            value = self._tracked.objects[name]
            if name not in self._saved:
                if catching_up and self._speak:
                    notice(f"{name!r} is not in the checkpoint, so it starts as it was built.")
            elif self._checkpoint.state["tracked_at"][name] != self._tracked.marks[name]:
                if not catching_up:
                    self.waiting.discard(name)
            elif not entries.lacks_groups(value, self._saved[name]):
                self._restore(name)
            # A scheduler sets the learning rate when it is built, which may be after `track`.
            for other in set(self._restored).difference(names):
                if self._tracked.objects[other] is getattr(value, "optimizer", None):
                    self._restore(other)

    def on_caught_up(self, skipped_loops: bool) -> None:
        # The code between two phases has run again, on state that already had its effect.
        for name in list(self._restored) if skipped_loops else []:
            self._restore(name)
        for name in sorted(self.waiting.intersection(self._tracked.objects)):
            if self._checkpoint.state["tracked_at"][name] == self._tracked.marks[name]:
                self._restore(name)

    def finish(self) -> None:
        if missing := sorted(self.waiting.difference(self._tracked.objects)):
            raise SamestepError(
                f"The checkpoint has {', '.join(map(repr, missing))}, which this script hasn't "
                "tracked before its first step. Pass the same names to run.track as before, or "
                "start a new run folder."
            )
        for name in sorted(self.waiting):
            self._restore(name)

    def _restore(self, name: str) -> None:
        entry = self._checkpoint.decode(self._saved[name], self._device)
        entries.load(name, self._tracked.objects[name], entry, self._tracked)
        self.waiting.discard(name)
        if name not in self._restored:
            self._restored.append(name)
