"""One of a module's steps on every lane, with its logs, lists and outputs joined afterwards."""

from collections.abc import Callable, Mapping
from typing import Any

from lightning.pytorch.utilities.model_helpers import is_overridden

from samestep.base import codec
from samestep.base.errors import SamestepError
from samestep.base.nests import map_leaves
from samestep.integrations.front import Front, LazyBatch, averaging, current, lane
from samestep.integrations.front.feeds import count_as_trained
from samestep.integrations.front.lazy import is_lazy, lazy_ones, rows_of
from samestep.integrations.front.outputs import Joiner, Missing, Readings
from samestep.integrations.lightning.logs import Logs, log_once, plain_before_transfer
from samestep.integrations.lightning.meters import Recipe
from samestep.integrations.lightning.sources import RANKS
from samestep.metrics import Each


class ModuleStep:
    """One call of `training_step`, or of one of its kin, on one global batch."""

    def __init__(self, front: Front, module: Any, batch: Any, stage: str, index: int) -> None:
        """`stage` is as in `on_validation_batch_end`, and `index` is the loader's."""
        self._front, self._module, self._batch, self._index = front, module, batch, index
        self._stage, self._recipes = stage, dict[str, Recipe]()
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
        if (
            len({min(e.samestep_batch.size, front.run.lanes) for e in (self.lead, *self._others)})
            > 1
        ):
            raise SamestepError(
                "One of the combined loaders has a last batch with fewer samples than there are "
                "lanes, so some lanes would get only the others'. Give it drop_last=True. "
                f"{RANKS}"
            )

    def deal(self) -> None:
        """Before the lanes run."""
        self._parts = {id(each): self._front.parts(each) for each in self._others}

    def in_lane(
        self, part: Any, step: Callable[[Any], Any], read: frozenset[str] = frozenset()
    ) -> dict[str, Any]:
        """It gives the lane's metrics. The lists that the step has `read` stay the lane's."""
        module, index, size = self._module, lane().index, self.lead.samestep_samples(part)
        if current.running and current.running.body and size != lane().size:
            current.running.body.samples = size

        def part_of(each: LazyBatch) -> Any:
            return part if each is self.lead else self._parts[id(each)][index]

        with averaging() as averaged, Logs(module, size, averaged) as logs:
            part = map_leaves(part_of, self._batch, is_lazy)
            part = module.trainer.precision_plugin.convert_input(part)
            part = plain_before_transfer(module, part, self._index)
            output = step(module._apply_batch_transfer_handler(part, None, self._index))
        self._recipes |= logs.recipes
        added = self._front.take_additions(self._stage == "train", read)
        output = self._sendable(output) if self._wants_outputs else None
        others = (rows_of(part_of(each)) for each in self._others)
        return {
            **logs.figures,
            "lanes": Each(
                (
                    (size, *others),
                    (logs.calls, logs.states),
                    added,
                    output,
                    module.trainer.should_stop,
                )
            ),
        }

    def _sendable(self, output: Any) -> Any:
        """A hook may well not use what can't be sent, so only a use is refused."""
        try:
            codec.Encoder().encode(output, f"What the {self._stage} step returns")
        except SamestepError as error:
            if isinstance(output, Mapping):
                return {key: self._sendable(value) for key, value in output.items()}
            return Missing(str(error))
        return output

    def finish(self, metrics: dict[str, Any], readings: Readings) -> Any:
        """On every process: logs once, extends the lists, and gives the whole batch's output."""
        module = self._module
        lanes = [each.open(self._front.run.device) for each in metrics["lanes"]]
        sizes, logs, added, outputs, stops = zip(*lanes, strict=True)
        for each in self._others if self._stage == "train" else ():
            count_as_trained(each)
        log_once(self._front, module, logs, metrics, self._recipes)
        self._front.add([each for of_lane in added for each in of_lane])
        module.trainer.should_stop = any(stops)
        if self._front.lanes == 1:
            return outputs[0]
        place = f"What the {self._stage} step returns" + f" for loader {self._index}" * bool(
            self._index
        )
        joiner = Joiner(readings, self._constants(), are_predictions=self._stage == "predict")
        first, *joiner.other_sizes = *zip(*sizes, strict=True), (*map(sum, sizes),)
        return joiner.join(outputs, first, place)

    def _constants(self) -> dict[str, int]:
        trainer = self._module.trainer
        loop = trainer.fit_loop.epoch_loop if self._stage == "train" else None
        return {
            "batch_idx": loop.batch_idx if loop else self.lead.samestep_batch.index,
            "dataloader_idx": self._index,
            "current_epoch": trainer.current_epoch,
            "global_step": trainer.global_step,
        }
