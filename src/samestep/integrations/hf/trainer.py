"""Trainer keeps its loop, which sees one global batch. `training_step` runs once for each lane."""

from collections import deque
from collections.abc import Callable, Mapping
from functools import partial
from typing import Any

import torch
import transformers
from torch import nn

from samestep.base.errors import SamestepError
from samestep.integrations.front import (
    Feed,
    Front,
    LazyBatch,
    Script,
    View,
    current,
    declare,
    lane,
    lanes_as_ranks,
)
from samestep.integrations.hf import ranks, refusals
from samestep.integrations.hf.evaluating import Count, Evaluating, counted
from samestep.integrations.hf.gathering import Gathering
from samestep.integrations.hf.references import References
from samestep.integrations.hf.resuming import FRAMEWORK, Resuming
from samestep.integrations.hf.rollouts import Rollouts
from samestep.integrations.hf.sentences import Sentences
from samestep.integrations.hf.sharding import Sharding, options_of
from samestep.metrics import Mean, Sum

# A trainer's own attributes follow the rule for a model's.
# Each lane starts from the step's values, and lane 0's stay. So `self.tokens += n` in
# `compute_loss` counts as it does on rank 0, and a checkpoint has it.


class Kept(nn.Module):
    """It is tracked, and so are the attributes that lie in it."""

    def __init__(self) -> None:
        super().__init__()
        self.values: dict[str, Any] = {}


class LaneAttributes:
    """Lists and dicts lie in `_kept` from the start, and anything else once a lane has set it."""

    _kept: Kept

    def __new__(cls, *_: Any, **__: Any) -> Any:
        self = super().__new__(cls)
        object.__setattr__(self, "_kept", Kept())
        return self

    def __getattribute__(self, name: str) -> Any:
        values = object.__getattribute__(self, "_kept").values
        return values[name] if name in values else super().__getattribute__(name)

    def __setattr__(self, name: str, value: Any) -> None:
        is_container = isinstance(value, dict | list | deque) and not name.endswith("dataset")
        is_loss = name == "compute_loss_func"  # lanes call it, and it may have attributes
        is_kept = current.running or is_container or is_loss or name in self._kept.values
        if is_kept and not isinstance(getattr(type(self), name, None), property):
            self._kept.values[name] = value
        else:
            super().__setattr__(name, value)

    def __delattr__(self, name: str) -> None:
        if self._kept.values.pop(name, self) is self or name in self.__dict__:
            super().__delattr__(name)


class TrainerMixin(
    LaneAttributes, Sentences, Rollouts, References, Gathering, Evaluating, Resuming, Sharding
):
    """Put it before a subclass of `Trainer`: `class SFT(samestep.hf.TrainerMixin, SFTTrainer)`.

    Args:
        lanes: It stands where the number of GPUs stood. The global batch is
            `per_device_train_batch_size * lanes * gradient_accumulation_steps`.
        shard: True spreads the weights, gradients and optimizer state over the processes. A dict
            does too, and gives `run.shard` its `units` or `weights`.
        run_options: `threads`, `timeout_s`, `deterministic`, `transport`, `skip_nonfinite` and
            `compress`, as for `samestep.Run`. With `no_sync=True`, accumulated gradients are
            exchanged once an update.
    """

    current_flos: float

    def __init_subclass__(cls, **options: Any) -> None:
        super().__init_subclass__(**options)
        order = cls.__mro__
        if transformers.Trainer in order[: order.index(TrainerMixin)]:
            raise SamestepError(
                f"Name the mixin first: class {cls.__name__}(samestep.hf.TrainerMixin, ...)."
            )

    def __init__(
        self,
        *arguments: Any,
        lanes: int | None = None,
        shard: bool | Mapping[str, Any] = False,
        run_options: Mapping[str, Any] | None = None,
        **options: Any,
    ) -> None:
        self._asked, self._script = (lanes, dict(run_options or {})), Script(FRAMEWORK)
        self.__dict__["_shard"] = options_of(shard)
        if self._shard is not None and self._asked[1].get("no_sync"):
            raise SamestepError(
                "shard doesn't work with no_sync, under which each lane keeps a whole gradient. "
                "Remove one; more lanes in place of accumulation also need fewer exchanges."
            )
        refusals.refuse_unserved(self, [*arguments, *options.values()])
        super().__init__(*arguments, **options)
        refusals.refuse_built(self)
        self._finish_sharding()
        self._logged_in_lanes: list[dict[str, float]] = []
        self._listen()
        # On the instance, since the script's own subclass comes before this class.
        own = self.__dict__
        own["training_step"] = partial(self._train_in_lanes, self.training_step)
        own["compute_loss"] = partial(self._plain_loss, self.compute_loss)
        own["prediction_step"] = partial(self._predict_in_lanes, self.prediction_step)
        own["get_train_dataloader"] = partial(self._train_feed, self.get_train_dataloader)
        own["floating_point_ops"] = partial(self._operations, self.floating_point_ops)

    def create_accelerator_and_postprocess(self) -> None:
        args, (lanes, options) = self.args, self._asked
        refusals.refuse_breaking(args)
        if "_front" not in vars(self):
            device = "cpu" if args.use_cpu else "auto"
            self._front = Front(lanes, args.seed, device, options, self._cannot_outlive())
        if scratch := self._front.scratch:
            args.output_dir, args.report_to, args.push_to_hub = str(scratch), [], False
        # A lane is given its share of the whole batch's tokens, so nothing is left to scale.
        args.average_tokens_across_devices = False
        self._open()
        super().create_accelerator_and_postprocess()
        accelerator = self.accelerator
        # That mode keeps autocast and the compiler, and leaves DistributedDataParallel out.
        accelerator.prepare_model = partial(accelerator.prepare_model, evaluation_mode=True)
        accelerator.prepare_data_loader = partial(
            ranks.prepare_loader, accelerator.prepare_data_loader
        )
        accelerator.gather = partial(self._gather, accelerator.gather)
        accelerator.backward = partial(refusals.backward_in_lanes, self, accelerator.backward)

    def _cannot_outlive(self) -> str:
        names = (e for e in ("save_on_each_node", "save_only_model") if getattr(self.args, e))
        return next(names, "") if self._shard is None else "shard"

    @property
    def lanes(self) -> int:
        return self._front.lanes

    def track(self, **objects: Any) -> None:
        """Keeps these equal across processes, saves them, and restores them in a resume."""
        self._script.track(objects)

    def ignore(self, *names_or_objects: Any) -> None:
        """Leaves these out of checkpoints: an object, or any variable or attribute of a name."""
        self._script.ignore(names_or_objects)

    def _open(self) -> None:
        self._front.set_up("ranks", partial(ranks.show, self._front, self.args))
        self._script.show(self._front, self._held_for_lanes)

    def _held_for_lanes(self) -> dict[str, Any]:
        return {"trainer": self, "trainer.state": vars(self.state)}

    def _train_feed(self, plain: Callable[[], Any]) -> Feed:
        return self._front.feed(self._for_lanes(plain()), "train", self.args.data_seed)

    def get_total_train_batch_size(self, args: Any) -> int:
        size: int = self._train_batch_size * args.gradient_accumulation_steps * self.lanes
        return size

    def train(
        self, resume_from_checkpoint: Any = None, trial: Any = None, *arguments: Any, **options: Any
    ) -> Any:
        self._open()
        try:
            with self._front.training(), ranks.outliving(self._front):
                checkpoint = self._checkpoint_for(resume_from_checkpoint, trial)
                if trial is not None or arguments:  # a subclass's train may take no trial
                    arguments = trial, *arguments
                return super().train(checkpoint, *arguments, **options)
        finally:
            self.is_in_train = False
            self._script.close()
            self._front.folders.release()

    def set_initial_training_values(self, args: Any, dataloader: Any) -> Any:
        self._feed = dataloader
        return super().set_initial_training_values(args, dataloader)

    def _prepare_for_training(self, max_steps: int, feed: Feed, checkpoint: str | None) -> Any:
        prepared = super()._prepare_for_training(max_steps, feed, checkpoint)
        optimizer = self._plain_optimizer
        self._prepare_owners()
        own = {"optimizer": optimizer, "scheduler": self.lr_scheduler, "trainer": self._kept}
        self._front.track(model=self.model, **own, **self._script.tracked)
        self._resume(checkpoint)
        return prepared

    def _get_num_items_in_batch(self, batches: list[Any], device: torch.device) -> Any:
        count = super()._get_num_items_in_batch
        if not batches or not isinstance(batches[0], LazyBatch):
            if (found := count(batches, device)) is not None and current.running:
                counted[lane().index] = Count(found, is_declared=False)
            return found
        if count.__func__ is transformers.Trainer._get_num_items_in_batch and not (
            self.model_accepts_loss_kwargs or self.compute_loss_func
        ):
            return None  # without an all-gather

        def by_process() -> list[Any]:
            parts = [part for each in batches for part in self._front.parts(each).values()]
            return self._front.run.gather(count(parts, device))

        counts = [each for each in self._front.repeat(by_process) if each is not None]
        return torch.stack(counts).sum().clamp(min=1) if counts else None

    def _train_in_lanes(
        self, plain: Callable[..., Any], model: Any, inputs: Any, num_items_in_batch: Any = None
    ) -> Any:
        if not isinstance(inputs, LazyBatch):
            raise SamestepError("training_step needs a batch from trainer.get_train_dataloader().")
        tokens, samples = num_items_in_batch, inputs.samestep_batch.size
        model.train()

        def train(part: Any) -> dict[str, Any]:
            counts = {"operations": Sum(float(self.floating_point_ops(part)))}
            if self.args.include_num_input_tokens_seen != "no" and hasattr(part, "get"):
                counts["tokens"] = Sum(self._input_tokens(part))
            # Lanes count by their samples, so these sums add up to the mean over all tokens.
            share = None if tokens is None else tokens * (lane().size / samples)
            in_lane(partial(plain, model, part, share))
            return counts

        with self._relaying(inputs) as in_lane:
            scaler, accumulates = self.accelerator.scaler, not self.accelerator.sync_gradients
            result = self._front.train(
                train, inputs, scaler, takes_owned=True, accumulates=accumulates
            )
        self._after_lanes()
        self.__dict__["_counts"] = result.metrics
        return torch.tensor(result.loss, dtype=torch.float, device=self.args.device)

    def _plain_loss(self, plain: Callable[..., Any], *arguments: Any, **options: Any) -> Any:
        """`compute_loss` may give a `Mean` or a `Sum`, and Trainer goes on with the tensor."""
        returned = plain(*arguments, **options)
        loss, *outputs = returned if isinstance(returned, tuple) else (returned,)
        if not isinstance(loss, Mean | Sum):
            return returned
        if isinstance(loss, Mean) and current.running:
            counted[lane().index] = Count(loss.count, is_declared=True)
        loss = declare(loss) if current.running else loss.value.sum()
        return (loss, *outputs) if outputs else loss

    def create_model_card(self, *arguments: Any, **options: Any) -> None:
        """It gives the lanes as the devices, and so the true batch size."""
        if self.is_world_process_zero():
            with lanes_as_ranks(View(0, self.lanes, self.lanes, self._front.device)):
                super().create_model_card(*arguments, **options)

    def log(self, logs: dict[str, float], *arguments: Any, **options: Any) -> None:
        if current.running:  # lane 0's stay, as rank 0's are shown
            self._logged_in_lanes.append(logs)
        else:
            super().log(logs, *arguments, **options)

    def _after_lanes(self) -> None:
        self._track_terms()
        while self._logged_in_lanes:
            self.log(self._logged_in_lanes.pop(0))

    # Trainer's counts, which it would add up over the processes.

    def _operations(self, plain: Callable[[Any], int], inputs: Any) -> Any:
        return self._counts["operations"] if isinstance(inputs, LazyBatch) else plain(inputs)

    def store_flos(self) -> None:
        self.state.total_flos += self.current_flos
        self.current_flos = 0

    def _input_tokens(self, part: Any) -> Any:
        ids = part.get(getattr(self.model, "main_input_name", "input_ids"), torch.empty(0))
        pad = getattr(self.processing_class, "pad_token_id", None)
        if self.args.include_num_input_tokens_seen == "non_padding":
            if "attention_mask" in part:
                return part["attention_mask"].long()
            if pad is not None:
                return ids != pad
        return ids.numel()

    def _track_num_input_tokens(self, inputs: LazyBatch) -> None:
        self.state.num_input_tokens_seen += self._counts.get("tokens", 0)


class Trainer(TrainerMixin, transformers.Trainer):
    """`transformers.Trainer` with the same bits on any number of processes. See `TrainerMixin`."""
