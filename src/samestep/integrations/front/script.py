"""The script's own state under a framework: its variables, its callbacks, and what it tracks."""

from collections.abc import Callable, Mapping
from typing import Any

from samestep.base.errors import SamestepError, notice
from samestep.checkpoint import entries
from samestep.checkpoint.variables import Variables
from samestep.integrations.front.driver import Front
from samestep.integrations.front.feeds import Feed
from samestep.state.account import NO_ENTRY, Account, Look
from samestep.state.framework import Framework

# After so many steps' ends it looks for what can't be kept, so that no refusal comes after hours.
_EARLY_LOOKS = 2


def by_class(objects: list[Any]) -> dict[str, Any]:
    """Names that are the same in each start, whatever the order of the classes."""
    found: dict[str, Any] = {}
    for each in objects:
        name = type(each).__name__
        while name in found:
            name += "'"
        found[name] = each
    return found


class Script:
    """Every process makes the same calls. The front may not exist until training begins."""

    _front: Front

    def __init__(self, framework: Framework) -> None:
        self._framework = framework
        self.tracked: dict[str, Any] = {}
        self._ignored: dict[Any, Any] = {}
        self._account: Account | None = None
        # The variables as the end of training left them, for a save that comes later.
        self._left_with: Look | None = None
        self._looks_early = 0

    def __getstate__(self) -> dict[str, Any]:
        """For a copy of the trainer, or another process."""
        return {**vars(self), "_front": None, "_account": None, "_left_with": None}

    def track(self, objects: Mapping[str, Any]) -> None:
        for name, value in objects.items():
            if not (hasattr(value, "state_dict") or hasattr(value, "requires_grad")):
                raise SamestepError(
                    f"{name} is a {type(value).__name__}, which has no state_dict and "
                    f"load_state_dict. Leave it out of {self._framework.owner}.track: a checkpoint "
                    "has the script's plain values anyway."
                )
        # The front's own names have no dot, so the script may choose any.
        named = {f"{self._framework.owner}.{name}": each for name, each in objects.items()}
        self.tracked |= named
        if self._account:  # a hook calls it
            self._front.track_more(**named)

    def ignore(self, names_or_objects: tuple[Any, ...]) -> None:
        self._ignored |= {e if isinstance(e, str) else id(e): e for e in names_or_objects}
        for each in names_or_objects if self._account else ():
            self._begun.ignore(each)

    @property
    def _begun(self) -> Account:
        assert self._account
        return self._account

    @property
    def _variables(self) -> Variables:
        """Another trainer's run may have come between, so it has the present one's processes."""
        return Variables(self._begun, self._front.run.engine.comm, self._say)

    def _say(self, text: str) -> None:
        if self._front.rank == 0:
            notice(text)

    def show(self, front: Front, held: Callable[[], dict[str, Any]]) -> None:
        """Before any lane runs. `held` gives by name what the framework holds for their code."""
        engine = front.run.engine
        account = Account(engine.tracked, engine.state, engine.membership, self._framework)
        engine.tracked.reach.bounds = account.bounds._replace(ignored=self._ignored, held=held)

    def begin(
        self,
        front: Front,
        roots: dict[str, dict[str, Any]],
        feeds: list[Feed],
        is_resume: bool,
        saves: bool,
    ) -> None:
        """Before the hooks with which training starts, as they may read weights that are restored.

        `roots` has what the framework holds for the script, in groups. A run that `saves` is
        refused early.
        """
        self._front, engine = front, front.run.engine
        self._account = Account(engine.tracked, engine.state, engine.membership, self._framework)
        self._account.roots = roots
        self._account.loaders.update({each.name: each for each in feeds})
        for each in self._ignored.values():
            self._account.ignore(each)
        self._account.begin(is_resume)
        self._is_resume = is_resume
        self._left_with, self._looks_early = None, _EARLY_LOOKS * saves

    def started(self) -> None:
        """After those hooks. A resume runs them again, so what they make needn't be storable."""
        self._begun.note_start()
        self._standing = self._numbers_of_this_process() if self._is_resume else {}

    def after_step(self) -> None:
        if self._looks_early:
            self._looks_early -= 1
            self._variables.require_none_lost(self._variables.look(NO_ENTRY, is_thorough=False))

    def end(self) -> None:
        """What the script does below its training, a resumed script does again."""
        self._left_with = self._variables.look(NO_ENTRY, is_thorough=True)

    def close(self) -> None:
        """No save will follow."""
        self._account = self._left_with = None

    def small_changes(self) -> Any:
        """For `put_back`. Large tensors that have changed in place are left out."""
        return self._variables.look(NO_ENTRY, is_thorough=False).entries

    def put_back(self, changes: Any) -> None:
        self._variables.put_back(changes)

    def saved(self) -> dict[str, Any] | None:
        """It refuses what can't be kept. Only the main process's has the variables."""
        if not self._account:
            return None
        variables, tracked = self._variables, self._front.run.engine.tracked
        look = self._left_with or variables.look(NO_ENTRY, is_thorough=True)
        variables.require_none_lost(look)
        return {
            "variables": self._front.repeat(lambda: variables.to_save(look)),
            "tracked": {k: entries.capture(tracked.objects[k], tracked) for k in self.tracked},
        }

    def restore(self, saved: dict[str, Any] | None) -> None:
        """After the hooks that a resume repeats. Older checkpoints have nothing for it."""
        if saved:
            tracked = self._front.run.engine.tracked
            for name in saved["tracked"].keys() & self.tracked.keys():
                entries.load(name, tracked.objects[name], saved["tracked"][name], tracked, True)
            variables = self._variables
            variables.saved = saved["variables"]
            variables.arrive(self._standing)
            tracked.own.review(None)  # a hook may edit the lanes' values before the next step
        self._begun.let_go()

    def _numbers_of_this_process(self) -> dict[Any, Any]:
        """Those that the hooks have set to something else than on the main process, as a rank."""
        gather = self._front.run.gather
        changed = gather([*self._variables.look(NO_ENTRY, is_thorough=False).numbers])
        mine = self._begun.numbers({path for paths in changed for path in paths})
        main = gather(mine)[0]
        return {path: each for path, each in mine.items() if main.get(path) != each}
