"""What becomes of the script's own `torch.manual_seed`: it is used, or refused."""

import weakref
from collections.abc import Sequence
from typing import Any

import torch
from torch import nn
from torch.nn.modules.module import register_module_parameter_registration_hook

from samestep.base import compat
from samestep.base.errors import SamestepError, notice
from samestep.comm.communicator import Communicator
from samestep.state.draws import LARGEST_CHOSEN_SEED, Draws

# The seeds that runs of this process have taken from the script. The last holds for the next too.
_taken: list[int] = []


def _in_force() -> int | None:
    """The script's seed, unless a run has seeded the generator since."""
    seed = torch.initial_seed()
    return seed if seed < LARGEST_CHOSEN_SEED else None


def _is_undrawn(seed: int) -> bool:
    return torch.get_rng_state().equal(torch.Generator().manual_seed(seed).get_state())


class ManualSeed:
    """The main process's seed counts, so `seed + rank` gives one result on any process count.

    A refusal that a script which only looks at a run needn't hear waits for `require_used`.
    """

    def __init__(self, given: int | None) -> None:
        """`given` is `Run`'s argument. It must be made before anything seeds the generators."""
        self._given, self._above = given, _in_force()
        # What a GPU's generator has drawn can't be told without starting the device.
        self._is_idle = (
            self._above is not None and _is_undrawn(self._above) and not torch.cuda.is_initialized()
        )
        # False for a run that an earlier release began, which overrode the script's seed.
        self.counts = True
        self._refusal = ""
        self._first_built: tuple[weakref.ref[nn.Module], int] | None = None
        self._hook: torch.utils.hooks.RemovableHandle | None = None

    def settle(self, saved: dict[str, Any], comm: Communicator) -> int:
        """Every process calls this, and gets the run's seed. `saved` is the checkpoint's state."""
        self._is_main = comm.rank == 0
        earlier = _taken[-1] if _taken and self._given is None else None
        mine = earlier if self._above is None else self._above
        above, is_idle = comm.payloads("Run()", (mine, self._is_idle))[0]
        stored = saved["settings"]["seed"] if saved else None
        self.counts = saved.get("takes_manual_seed", not saved)
        if self._given is not None:
            self._seed = int(self._given)
            if is_idle and above != self._seed and self.counts:
                raise SamestepError(
                    f"The script has called torch.manual_seed({above}), and Run has "
                    f"seed={self._seed}, which would override it. Remove one of the two."
                )
            return self._seed
        self._seed = (above or 0) if stored is None else stored
        if above is not None:
            _taken[:] = [above]
        if above is None and self.counts and self._is_main:
            self._hook = register_module_parameter_registration_hook(self._on_parameter)
        if above in (None, self._seed):
            return self._seed
        if self.counts or stored:
            self._refusal = (
                f"The seed was {stored} and is now {above}, from torch.manual_seed. Change it "
                "back to resume, or start a new run folder."
            )
        elif self._is_main:
            notice(
                f"an earlier release began this run with the seed 0, and it goes on with that. A "
                f"new run would take its seed from torch.manual_seed({above})."
            )
        return self._seed

    def _on_parameter(self, module: nn.Module, *_: object) -> None:
        seed = _in_force()
        if seed is not None and seed != self._seed and _is_undrawn(seed):
            self._first_built = weakref.ref(module), seed

    def on_track(self, modules: Sequence[nn.Module]) -> None:
        """Above the first loop of a run that was given no seed.

        One that is set just before the model is built is meant for the whole run. One that first
        draws something else, such as a split, has had its use.
        """
        if not self._first_built:
            return
        built, seed = self._first_built
        if _in_force() == seed and any(each is built() for each in modules):
            self._refusal = (
                f"torch.manual_seed({seed}) comes below Run, so shuffling, augmentation and "
                f"dropout would follow the run's seed, {self._seed}. Move the call above Run. If "
                f"it is meant for the first weights alone, pass seed={self._seed} to Run."
            )

    def require_used(self) -> None:
        """The script is about to loop or to train."""
        self.stop_watching()
        if self._refusal:
            raise SamestepError(self._refusal)

    def before_first_step(self, draws: Draws, is_new_run: bool) -> None:
        """A resume may skip the code that drew from a seed, so only a new run can tell."""
        self.require_used()
        idle = draws.idle_seed()
        if idle is not None and is_new_run and self._is_main:
            raise SamestepError(
                f"torch.manual_seed({idle}) below Run has no effect: nothing draws from it before "
                f"the run seeds the generators again, from its own seed, {self._seed}. Remove the "
                "call, and give the seed to Run, as in samestep.Run(..., seed=42)."
            )

    def stop_watching(self) -> None:
        if self._hook:
            self._hook.remove()

    def close(self, draws: Draws) -> None:
        """A seed that was set inside this run, as for a last sample, isn't the next run's."""
        self.stop_watching()
        if _in_force() is not None and not draws.is_quiet:
            compat.relabel_generator(LARGEST_CHOSEN_SEED)
