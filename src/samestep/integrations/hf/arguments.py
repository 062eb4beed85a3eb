"""The training arguments, and the trainers, that would break the promise."""

from typing import Any

from samestep.base.errors import SamestepError
from samestep.checkpoint import stores

_SHARDS = "It sums the gradients in an order of its own, where shard=True keeps the bits."


def refuse_breaking(args: Any) -> None:
    stores.local_place(args.output_dir, "Trainer's output_dir")
    optimizer = getattr(args.optim, "value", args.optim)
    refused = {
        "deepspeed": (args.deepspeed or args.deepspeed_plugin, _SHARDS),
        "fsdp": (args.fsdp, _SHARDS),
        "parallelism_config": (args.parallelism_config, _SHARDS),
        "auto_find_batch_size": (
            args.auto_find_batch_size,
            "The batch would depend on the machine. Set per_device_train_batch_size.",
        ),
        "split_batches": (
            args.accelerator_config.split_batches,
            "per_device_train_batch_size is a lane's, so divide it by `lanes`.",
        ),
        "train_sampling_strategy='batch_rebalance'": (
            args.train_sampling_strategy == "batch_rebalance",
            "It deals the samples by process. Use 'group_by_length'.",
        ),
        "ignore_data_skip": (
            args.ignore_data_skip,
            "A resume would repeat samples, and here it jumps to its place without reading them.",
        ),
        "enable_jit_checkpoint": (
            args.enable_jit_checkpoint,
            "samestep itself saves on SIGTERM, after the same step on every process.",
        ),
        f"optim={optimizer!r}": (
            "lomo" in optimizer or "layerwise" in optimizer,
            "It updates the weights during backward, from one lane's gradient.",
        ),
    }
    for name, (is_set, why) in refused.items():
        if is_set:
            raise SamestepError(f"samestep.hf can't keep its promise with {name}. {why} Remove it.")


def refuse_kept_batches(trainer: Any) -> None:
    """TRL's GRPO, RLOO and distillation generate once, and train on that in the next steps."""
    if hasattr(trainer, "_buffered_inputs"):
        raise SamestepError(
            f"samestep.hf can't run {type(trainer).__name__}. It keeps each rank's generated "
            "batches for later steps, and only lane 0's would be kept, so every lane would train "
            "on those. Use it without TrainerMixin, on as many processes as it has ranks."
        )
