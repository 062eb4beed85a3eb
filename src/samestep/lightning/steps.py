"""One of a module's steps on every lane, with its logs, lists and outputs joined afterwards."""

from collections.abc import Callable, Iterator
from typing import Any

import torch
from lightning.pytorch import LightningModule
from lightning.pytorch.utilities.model_helpers import is_overridden

from samestep import _torch, codec
from samestep.errors import SamestepError, notice_once
from samestep.front import Front, LazyBatch
from samestep.front.feeds import is_lazy, lazy_ones
from samestep.front.outputs import joined
from samestep.lanes.lane import lane
from samestep.lightning import hooks
from samestep.lightning.logs import Logs, log_once
from samestep.metrics import Each
from samestep.nests import map_leaves
from samestep.step.losses import averaging

# All that a module has before its own `__init__` adds to it.
LIGHTNING_S_OWN = frozenset(vars(LightningModule())) | {
    "_hparams",
    "_hparams_initial",
    "_hparams_name",
}


class Step:
    """One call of `training_step`, or of one of its kin, on one global batch."""

    def __init__(self, front: Front, module: Any, batch: Any, stage: str, index: int) -> None:
        """`stage` is as in `on_validation_batch_end`, and `index` is the loader's."""
        self._front, self._module, self._batch, self._index = front, module, batch, index
        self._stage, self._lists = stage, {path: [*each] for path, each in _lists_of(module)}
        hook, trainer = f"on_{stage}_batch_end", module.trainer
        self._wants_outputs = (
            stage == "predict"
            or is_overridden(hook, module)
            or any(
                not getattr(each, hook).__module__.startswith("lightning.")
                for each in trainer.callbacks
            )
        )
        # The lanes are weighted by the first of several loaders.
        self.lead, *self._others = lazy_ones(batch)
        self._parts = {id(each): front.parts(each) for each in self._others}
        if (
            len({min(e.samestep_batch.size, front.run.lanes) for e in (self.lead, *self._others)})
            > 1
        ):
            raise SamestepError(
                "One of the combined loaders has a last batch with fewer samples than there are "
                "lanes, so some lanes would get only the others'. Give it drop_last=True."
            )

    def in_lane(self, part: Any, step: Callable[[Any], Any]) -> dict[str, Any]:
        """It gives the lane's metrics."""
        module, (index, _, _, size) = self._module, lane()

        def part_of(each: LazyBatch) -> Any:
            return part if each is self.lead else self._parts[id(each)][index]

        before = self._numbers()
        with averaging() as averaged, Logs(module, size, averaged) as logs:
            part = map_leaves(part_of, self._batch, is_lazy)
            part = module.trainer.precision_plugin.convert_input(part)
            part = hooks.plain_before_transfer(module, part, self._index)
            output = step(module._apply_batch_transfer_handler(part, None, self._index))
        self._mention_counters(before)
        output = self._sendable(output) if self._wants_outputs else None
        return {**logs.figures, "lanes": Each((size, logs.calls, self._take_appended(), output))}

    def _sendable(self, output: Any) -> Any:
        try:
            codec.Encoder().encode(output, f"What the {self._stage} step returns")
        except SamestepError as error:
            if self._stage == "predict":
                raise
            notice_once("a step's outputs", f"on_{self._stage}_batch_end gets no outputs. {error}")
            return None
        return output

    def _take_appended(self) -> list[tuple[Any, list[Any]]]:
        """`self.outputs.append(...)` is how a module collects an epoch, so all items stay."""
        found = []
        for path, items in _lists_of(self._module):
            before = self._lists.get(path, [])
            if len(items) > (count := len(before)) and (
                not count or items[count - 1] is before[-1]
            ):
                try:
                    codec.Encoder().encode(items[count:], "")
                except SamestepError:
                    continue  # a notice says that it can't be sent
                found.append((path, items[count:]))
                del items[count:]
        return found

    def _numbers(self) -> dict[str, Any]:
        if self._stage == "train" or lane().count == 1:
            return {}
        return {
            name: (id(value), _torch.version(value)) if torch.is_tensor(value) else value
            for name, value in vars(self._module).items()
            if type(value) in (int, float) or (torch.is_tensor(value) and not value.is_inference())
        }

    def _mention_counters(self, before: dict[str, Any]) -> None:
        now = self._numbers()
        for name in (name for name, value in before.items() if now.get(name) != value):
            self._front.say(
                "a counter in an evaluation",
                f"the {self._stage} step changes self.{name}, which keeps lane 0's value, as rank "
                "0's under DDP. For all samples, use self.log, torchmetrics or a list.",
            )

    def finish(self, metrics: dict[str, Any]) -> Any:
        """On every process: logs once, extends the lists, and gives the whole batch's output."""
        module = self._module
        lanes = [each.open(self._front.run.device) for each in metrics["lanes"]]
        sizes, logs, appended, outputs = zip(*lanes, strict=True)
        log_once(module, logs, metrics)
        for (name, *key), items in (pair for each in appended for pair in each):
            held = vars(module).setdefault(name, {} if key else [])
            (held.setdefault(key[0], []) if key else held).extend(items)
        return joined(outputs, sizes)


def _lists_of(module: Any) -> Iterator[tuple[tuple[Any, ...], list[Any]]]:
    for name, value in vars(module).items():
        if name in LIGHTNING_S_OWN:
            continue
        if type(value) is list:
            yield (name,), value
        elif isinstance(value, dict) and type(next(iter(value.values()), None)) is list:
            yield from (((name, k), each) for k, each in value.items() if type(each) is list)
