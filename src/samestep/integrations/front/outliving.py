"""A front under `--min-processes`: those who are left finish the batch, save, and start again.

A framework and its script keep their own idea of the processes, so the run goes on without the lost
one only as far as the next place where it can stop. In any doubt it restarts at once.
"""

import os
import signal
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from pathlib import Path
from typing import Any, NoReturn

from samestep.base import statuses
from samestep.base.errors import PeerError, SamestepError, exit_at_once, notice
from samestep.checkpoint.directory import RunDirectory, require_shared
from samestep.checkpoint.register import Register, register_in
from samestep.comm import placement
from samestep.integrations.front.restarts import restarts
from samestep.lanes.world import refusing_to_combine
from samestep.run import Run
from samestep.survival.survivor import Loss, Survivor
from samestep.survival.takeover import Takeover

LOSS = "the loss of a process"
_OWN_COLLECTIVE = "the script combines values of the processes, of which one is missing"


class OutlivingRun(Run):
    """It takes `Run`'s arguments after these.

    `obstacle` says why the lanes can't be dealt out anew just now, or else gives "". `deal` is
    called once they have been, and `step` gives the framework's own count.
    """

    def __init__(
        self,
        obstacle: Callable[[], str],
        deal: Callable[[], None],
        step: Callable[[], int],
        **options: Any,
    ) -> None:
        self._obstacle, self._deal, self.own_step = obstacle, deal, step
        # While it trains, this takes what lasts from a takeover until the training ends.
        self._training: ExitStack | None = None
        self._is_short = False
        self._shared_folder: Path | None = None
        self._offered = set[Path]()
        super().__init__(**options)

    def _for_losses(
        self, directory: RunDirectory | None, on_regrouped: Callable[[], None]
    ) -> tuple[Callable[[str], Register], Takeover]:
        takeover = _FrontTakeover(self.engine, self.position, None, self._output, on_regrouped)
        takeover.serve(self)
        if len(self._comm.hosts) == 1:
            return register_in(None, is_one_host=True), takeover
        return partial(_LateRegister, self._folder_to_agree_in), takeover

    def offer_folder(self, folder: Path) -> None:
        """Every process calls this, with a folder that the main one has locked."""
        if len(self._comm.hosts) == 1 or self._shared_folder or folder in self._offered:
            return
        self._offered.add(folder)
        try:
            require_shared(folder, self._comm)
            self._shared_folder = folder
        except PeerError:
            raise
        except SamestepError:
            if self._is_main:
                notice(f"the hosts don't share {folder}, so a lost process means a restart.")

    def _folder_to_agree_in(self) -> Path:
        """In a roll call, on the roster's thread."""
        if not self._shared_folder:
            if placement.number(os.environ, "LOCAL_RANK", 0) == 0:
                reason = "the hosts share no folder of checkpoints in which to agree who is left"
                notice(f"a process was lost. {self.restart_text(reason)}")
            self._exit_to_restart()
        return self._shared_folder

    @contextmanager
    def training(self) -> Iterator[None]:
        try:
            with ExitStack() as self._training:
                yield
                self._comm.poll("the end of training")
        except Exception as error:
            if isinstance(survivor := self._comm.attempts, Survivor):
                survivor.restart_if_lost(error)  # before the framework's clean-up
            if str(error) == _OWN_COLLECTIVE:
                self._fall_back(_OWN_COLLECTIVE)
            raise
        finally:
            self._training = None
        if self._is_short:
            self._fall_back("the training has ended with fewer processes than it had")

    def why_not_go_on(self, loss: Loss) -> str:
        if loss.left[0] != loss.before[0]:
            return "only the main process has the framework's files and loggers"
        if self._training is None and self.is_open:
            return "the loss fell outside training"
        return self._obstacle()

    def go_on_to_a_stop(self) -> None:
        """After a takeover. At the script's end there is nothing left to do."""
        if self._training is None:
            return
        if not self._is_short:
            self._training.enter_context(refusing_to_combine(_OWN_COLLECTIVE))
        self._is_short, signals = True, self.engine.signals
        placement.mark("regrouping")
        signals.ask_to_stop(LOSS)
        signals.agreed = signal.SIGTERM  # all know of it, also if no batch follows
        self._deal()

    def restart_text(self, reason: str) -> str:
        step, start = restarts.newest
        again = "" if step is None else f" {self.own_step() - step} step(s) are made again."
        return f"The run has to restart from {start}, since {reason}.{again}"

    def _fall_back(self, reason: str) -> NoReturn:
        """Every process calls this, some time after a takeover."""
        if self._is_main:
            notice(self.restart_text(reason))
        self._comm.poll("a restart")
        self._exit_to_restart()

    def _exit_to_restart(self) -> NoReturn:
        assert self._watchdog
        self._watchdog.leave()
        exit_at_once(statuses.RESTART)


class _LateRegister(Register):
    """A framework names its folder long after the run has begun."""

    def __init__(self, folder: Callable[[], Path], token: str) -> None:
        self._register: Callable[[], Register] = lambda: Register(folder(), bool, token)

    def read(self, generation: int) -> dict[str, Any] | None:
        return self._register().read(generation)

    def write_once(self, generation: int, value: dict[str, Any]) -> dict[str, Any] | None:
        return self._register().write_once(generation, value)


class _FrontTakeover(Takeover):
    def serve(self, run: OutlivingRun) -> None:
        self._run, self._least = run, 0  # it stops after any loss

    @property
    def _step(self) -> int:
        return self._run.own_step()

    def take_over(self, loss: Loss) -> str:
        self._reason = self._reason or self._run.why_not_go_on(loss)
        if not (reason := super().take_over(loss)):
            self._run.go_on_to_a_stop()
        return reason

    def report_restart(self, loss: Loss, reason: str) -> None:
        self._report(loss, self._run.restart_text(reason), None)
