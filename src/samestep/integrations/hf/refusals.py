"""The training arguments, and the trainers, that would break the promise."""

from collections.abc import Callable
from typing import Any, NoReturn

from accelerate.state import AcceleratorState
from accelerate.utils import parse_flag_from_env
from torch import nn
from transformers.integrations.deepspeed import deepspeed_config

from samestep.base.errors import SamestepError
from samestep.checkpoint import stores
from samestep.integrations.front import current

_ON_RANKS = "keep the stock trainer, and start the script with `samestep run --ranks R`"
# How `accelerate launch` passes on its flags and its configuration file.
_VARIABLES = [
    f"ACCELERATE_USE_{each}" for each in ("FSDP", "DEEPSPEED", "MEGATRON_LM", "PARALLELISM_CONFIG")
]
_PLUGINS = "fsdp_plugin", "deepspeed_plugins", "megatron_lm_plugin", "parallelism_config"
_WRAPPERS = {
    *("DistributedDataParallel", "FullyShardedDataParallel", "FSDPModule"),
    *("DeepSpeedEngine", "DTensor"),
}


def _other_parallelism(args: Any) -> str | None:
    """How it was asked for, if it was."""
    for name in _VARIABLES:
        if parse_flag_from_env(name):
            return f"{name} (from `accelerate launch` or its configuration file)"
    for name in ("deepspeed", "deepspeed_plugin", "fsdp", "parallelism_config"):
        if getattr(args, name):
            return name
    for name in _PLUGINS:
        if AcceleratorState._shared_state.get(name):
            return f"the {name} of the script's own Accelerator"
    if deepspeed_config():
        return "DeepSpeed's HfDeepSpeedConfig"
    return None


def _refuse_parallelism(asked: str) -> NoReturn:
    raise SamestepError(
        f"samestep.hf can't keep its promise with {asked}, which sums the gradients in an order "
        "of its own. Remove it, and pass shard=True if the model doesn't fit on one device. Or "
        f"{_ON_RANKS}."
    )


def refuse_breaking(args: Any) -> None:
    stores.local_place(args.output_dir, "Trainer's output_dir")
    if asked := _other_parallelism(args):
        _refuse_parallelism(asked)
    optimizer = getattr(args.optim, "value", args.optim)
    refused = {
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


def refuse_trainer(trainer: Any, why: str) -> NoReturn:
    raise SamestepError(f"Lanes can't serve {type(trainer).__name__}: {why}. Instead, {_ON_RANKS}.")


def refuse_unserved(trainer: Any, given: list[Any]) -> None:
    """Before the constructor, which is `given` these, and may start a server."""
    for model in (each for each in given if isinstance(each, nn.Module)):
        _refuse_wrapped(model)
    if any(getattr(each, "use_vllm", False) is True for each in given):
        refuse_trainer(trainer, "with use_vllm each rank has an engine, or a share of a server")
    names = {each.__name__ for each in type(trainer).__mro__ if each.__module__.startswith("trl.")}
    if any(each.startswith("Async") for each in names):
        refuse_trainer(trainer, "what it trains on depends on the speed of its workers")


def _refuse_wrapped(model: nn.Module) -> None:
    kinds = set(map(type, [*model.modules(), *model.parameters()]))
    if found := _WRAPPERS & {base.__name__ for kind in kinds for base in kind.__mro__}:
        _refuse_parallelism(f"a model that uses {min(found)}")


def refuse_built(trainer: Any) -> None:
    """After the constructor, which may have made the model."""
    _refuse_wrapped(trainer.model)
    if hasattr(trainer, "_maybe_generate") and (trainer.lmbda or trainer.seq_kd):  # TRL's GKD
        refuse_trainer(trainer, "it generates a rank's batch outside training_step")


def backward_in_lanes(trainer: Any, plain: Callable[..., Any], *given: Any, **options: Any) -> Any:
    """The model isn't wrapped in DDP, so a loop of a subclass's own would sum no gradients."""
    has_a_share = trainer.accelerator.gradient_state.in_dataloader
    if has_a_share and not current.running and trainer.lanes > 1:
        refuse_trainer(trainer, "it trains in a loop of its own, over Accelerate's loader")
    return plain(*given, **options)
