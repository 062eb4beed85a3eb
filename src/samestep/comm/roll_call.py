"""Waits for every process, and agrees on a key prefix that has never been used.

torchelastic's store outlives a restart, with the dead processes' addresses in it, and its restart
count differs between hosts. So each process proves that it is alive with a random word, and
process 0 answers that word with the prefix.
"""

import os
import secrets
import time
from pathlib import Path

import torch.distributed as dist

from samestep import statuses
from samestep.comm.placement import Placement
from samestep.errors import notice, numbered

_NOTICE_AFTER_S = 10.0


def roll_call(store: dist.Store, placement: Placement, timeout_s: float) -> str:
    word = secrets.token_hex(8)
    if placement.rank:
        return _answer(store, placement.rank, word, timeout_s)
    prefix = f"samestep/{word}"
    missing = list(range(1, placement.size))
    wait = _Wait(timeout_s, speak=True)
    while missing := [rank for rank in missing if not store.check([f"{prefix}/here/{rank}"])]:
        for rank in missing:
            if store.check([f"samestep/hello/{rank}"]):
                store.set(f"samestep/answer/{store.get(f'samestep/hello/{rank}').decode()}", prefix)
        try:
            wait.pause(missing)
        except SystemExit:
            store.set(f"{prefix}/verdict", "give up")
            raise
    store.set(f"{prefix}/verdict", "go")
    return prefix


def _answer(store: dist.Store, rank: int, word: str, timeout_s: float) -> str:
    store.set(f"samestep/hello/{rank}", word)
    wait = _Wait(timeout_s, speak=rank == 1)
    while not store.check([f"samestep/answer/{word}"]):
        wait.pause([0])
    prefix: str = store.get(f"samestep/answer/{word}").decode()
    store.set(f"{prefix}/here/{rank}", "")
    wait = _Wait(timeout_s + _NOTICE_AFTER_S, speak=False)
    while not store.check([f"{prefix}/verdict"]):
        wait.pause([0])
    if store.get(f"{prefix}/verdict") != b"go":
        raise SystemExit(statuses.FAILED)  # process 0 says why
    return prefix


class _Wait:
    def __init__(self, timeout_s: float, speak: bool) -> None:
        self._timeout_s, self._speak = timeout_s, speak
        self._began = time.monotonic()
        self._noticed = False

    def pause(self, missing: list[int]) -> None:
        waited_s = time.monotonic() - self._began
        # `samestep run` leaves a file for each process that has ended.
        folder = os.environ.get("SAMESTEP_ENDED")
        ended = [rank for rank in missing if folder and Path(folder, str(rank)).exists()]
        if ended or waited_s > self._timeout_s:
            if not self._speak:
                time.sleep(1.0)  # or the launcher would end the one that speaks
                raise SystemExit(statuses.FAILED)
            how = "ended before samestep.Run()" if ended else f"not there after {waited_s:.0f} s"
            notice(
                f"{numbered('Process', ended or missing[:32])} never joined the run ({how}). Every "
                "process must reach samestep.Run(). Put slow work after it, or raise its timeout_s."
            )
            raise SystemExit(statuses.FAILED)
        if waited_s > _NOTICE_AFTER_S and self._speak and not self._noticed:
            self._noticed = True
            notice(f"waiting for {numbered('process', missing[:32])} to reach samestep.Run().")
        time.sleep(min(0.05, 0.002 + waited_s / 50))
