"""Deals the lanes and the mirrors of lost processes out to those that are left, and says so."""

import time
from collections.abc import Callable

from samestep.base.errors import notice, numbered
from samestep.checkpoint.manager import CheckpointManager
from samestep.comm import placement
from samestep.engine.engine import Engine
from samestep.logs.output import Output
from samestep.position.state import TrainState
from samestep.survival.roster import Member
from samestep.survival.survivor import Loss

_MOST_NAMED = 8


class Takeover:
    """`on_regrouped` is called once this process has its new place."""

    def __init__(
        self,
        engine: Engine,
        position: TrainState,
        checkpoints: CheckpointManager | None,
        output: Output,
        on_regrouped: Callable[[], None],
    ) -> None:
        self._engine, self._position, self._checkpoints = engine, position, checkpoints
        self._output, self._on_regrouped = output, on_regrouped
        self._least = placement.least_processes()
        # The processes, by name, among which the engine's work is dealt out.
        self._names = list(range(engine.comm.size))
        # These last until a takeover has ended, which another loss may put off.
        self._reason, self._orphans = "", set[int]()

    @property
    def _step(self) -> int:
        return self._position.steps

    def take_over(self, loss: Loss) -> str:
        engine, comm, checkpoints = self._engine, self._engine.comm, self._checkpoints
        names, before = [each.name for each in loss.left], engine.membership.lanes_by_rank
        kept = [self._names.index(name) for name in names]
        self._orphans |= {e for rank, lanes in enumerate(before) if rank not in kept for e in lanes}
        # All of this is local, so that another loss can't leave it half done.
        is_heir, self._names = comm.rank == 0 and kept[0] != 0, names
        reason = engine.regroup(kept)
        if is_heir and not reason and engine.draws.has_branched:
            reason = "the main process had work of its own"
        if is_heir and not reason and checkpoints and checkpoints.heir:
            reason = checkpoints.heir.inherit(self._position.steps)
        if comm.size < self._least and not checkpoints:
            reason = f"fewer than {self._least} processes are left"
        self._on_regrouped()
        self._reason = self._reason or reason
        if reason := next(filter(None, comm.payloads("a takeover", self._reason)), ""):
            return reason
        if comm.size < self._least:
            placement.mark("regrouping")
            engine.signals.ask_to_stop(f"a loss that left fewer than {self._least} processes")
        if comm.rank == 0 and self._orphans:
            seconds = time.monotonic() - loss.noticed_at
            who, lanes = _some("Process", names), _some("lane", sorted(self._orphans))
            self._report(
                loss, f"{who} took over {lanes} in {seconds:.2f} s, and no step is lost.", None
            )
        self._orphans.clear()
        return ""

    def report_restart(self, loss: Loss, reason: str) -> None:
        saved = self._checkpoints.saved_steps if self._checkpoints else 0
        if self._checkpoints and self._checkpoints.heir and loss.left[0] != loss.before[0]:
            self._checkpoints.heir.shut_out_the_main_process()
        start = f"the checkpoint of step {saved}" if saved else "its beginning"
        text = f"The run has to restart from {start}, since {reason}."
        self._report(loss, text, self._position.steps - saved)

    def _report(self, loss: Loss, outcome: str, steps_lost: int | None) -> None:
        """Without a restart, `steps_lost` is None."""
        lost: list[Member] = [each for each in loss.before if each not in loss.left]
        what = "; ".join(dict.fromkeys(loss.reports[:_MOST_NAMED]))
        if not what:
            names = [each.name for each in lost]
            what = f"{_some('process', names)} no longer answered" if lost else "a link failed"
        notice(f"after step {self._step}, {what}. {outcome}")
        seconds = loss.silent_s + time.monotonic() - loss.noticed_at
        fields = {
            "what": what,
            "processes": len(loss.left),
            "lost_s": round(seconds, 3),
            "steps_lost": steps_lost,
        }
        self._output.note("loss", step=self._position.steps, **fields)


def _some(noun: str, numbers: list[int]) -> str:
    more = f", and {len(numbers) - _MOST_NAMED} more," * (len(numbers) > _MOST_NAMED)
    return numbered(noun, numbers[:_MOST_NAMED]) + more
