"""`shard=True`. Each weight's gradient and optimizer state lie whole on its owner.

Trainer's own optimizer then steps on every process, and skips the weights that have no gradient.
"""

from collections.abc import Iterable, Mapping
from contextlib import AbstractContextManager, ExitStack
from pathlib import Path
from typing import Any

import torch
import transformers
from torch import nn
from torch.optim import Optimizer
from transformers.optimization import Adafactor
from transformers.trainer import OPTIMIZER_NAME, SCHEDULER_NAME

from samestep.base.errors import SamestepError
from samestep.base.nests import map_leaves
from samestep.integrations.front import (
    Front,
    Shard,
    gathered,
    is_elementwise,
    is_muon,
    on_their_owners,
    outline,
    shard_of,
    shards_in,
    shards_of,
)
from samestep.integrations.hf.releases import minor_release
from samestep.integrations.hf.saving import Base


def options_of(shard: bool | Mapping[str, Any]) -> dict[str, Any] | None:
    """The arguments for `run.shard`, if it is asked for."""
    if isinstance(shard, bool):
        return {} if shard else None
    if not isinstance(shard, Mapping) or shard.keys() - {"units", "weights"}:
        raise SamestepError(f"shard takes True, or a dict with units or weights, not {shard!r}.")
    return dict(shard)


class Sharding(Base):
    _front: Front
    optimizer: Any
    _successors: tuple[tuple[nn.Parameter, nn.Parameter], ...] = ()
    _shard: dict[str, Any] | None

    def _move_model_to_device(self, model: nn.Module, device: torch.device) -> None:
        if self._shard is None:
            super()._move_model_to_device(model, device)
        elif not shards_of(model):
            for name in ("fp16", "torch_compile", "fp16_full_eval", "bf16_full_eval"):
                if getattr(self.args, name):
                    raise SamestepError(f"shard doesn't work with {name}. Remove one; bf16 works.")
            before = list(model.parameters())
            self._front.run.shard(model, **self._shard)
            pairs = zip(before, model.parameters(), strict=True)
            self._successors = tuple((old, new) for old, new in pairs if old is not new)

    def _finish_sharding(self) -> None:
        """At the end of the constructor. The script's own optimizer may hold meta parameters."""
        if self._shard is not None:  # Trainer may have been told to leave the model where it is
            self._move_model_to_device(self.model, self.args.device)
        successors, self._successors = dict(self._successors), ()
        for group in self.optimizer.param_groups if successors and self.optimizer else ():
            group["params"] = [successors.get(each, each) for each in group["params"]]

    @property
    def _plain_optimizer(self) -> Optimizer:
        inner: Any = getattr(self.optimizer, "optimizer", self.optimizer)  # inside Accelerate's
        optimizer: Optimizer = inner
        return optimizer

    def _prepare_owners(self) -> None:
        """Once Trainer has its optimizer."""
        if not shards_in(optimizer := self._plain_optimizer):
            return
        is_known = is_elementwise(optimizer) or is_muon(optimizer)
        if not (is_known or type(optimizer) in (Adafactor, torch.optim.Adafactor)):
            raise SamestepError(
                f"shard doesn't work with {type(optimizer).__name__}, whose step may read any "
                "weight. Use one of torch's own optimizers, or optim='adafactor'."
            )
        stack = ExitStack()

        def before(*_: object) -> None:
            stack.enter_context(on_their_owners(shards_in(optimizer)))

        optimizer.register_step_pre_hook(before)
        optimizer.register_step_post_hook(lambda *_: stack.close())
        self.accelerator.clip_grad_norm_ = self._clip

    def _clip(self, parameters: Iterable[Any], max_norm: float, norm_type: float = 2) -> Any:
        """With torch's own bits, which are those of the norm of each gradient's norm."""
        parameters, total_norm = list(parameters), torch.nn.utils.get_total_norm
        pairs = [(index, p.grad) for index, p in enumerate(parameters) if p.grad is not None]
        norms: dict[int, torch.Tensor] = {}
        for theirs in self._front.run.gather({i: total_norm(g, norm_type) for i, g in pairs}):
            norms |= theirs
        total = total_norm([norms[index] for index in sorted(norms)], norm_type)
        torch.nn.utils.clip_grads_with_norm_(parameters, max_norm, total)
        return total

    def gathered(self, module: nn.Module | None = None) -> AbstractContextManager[None]:
        """`run.gathered`, for the model or a part of it."""
        return self._front.run.gathered(self.model if module is None else module)

    def save_model(self, output_dir: str | None = None, *others: Any, **options: Any) -> None:
        """Before transformers 5.23, only a process that writes comes to `_save`."""
        is_old = minor_release(transformers.__version__) < (5, 23)
        if is_old and not self.args.should_save and shards_of(self.model):
            self._save(output_dir)
        super().save_model(output_dir, *others, **options)

    def _save(self, output_dir: str | None = None, state_dict: Any = None) -> None:
        """The weights go to the main process's CPU. PEFT needs few of the frozen ones."""
        if state_dict is not None or not (shards := shards_of(model := self.model)):
            super()._save(output_dir, state_dict)
            return
        shards[0].host.together("save the model")
        read_by_peft = _adapters_of(model) if hasattr(model, "peft_config") else []
        if hasattr(model, "peft_config"):
            ends = filter(None, (model.get_input_embeddings(), model.get_output_embeddings()))
            shards = [*read_by_peft, *(shard for each in ends for shard in shards_of(each))]
        savers = [r for r, e in enumerate(self._front.run.gather(self.args.should_save)) if e]
        wholes = ((each.like, each.gather(savers)) for each in dict.fromkeys(shards))
        found = {id(like): whole.cpu() for like, whole in wholes if whole is not like}
        state_dict = {key: found.get(id(each), each) for key, each in outline(model).items()}
        with gathered(read_by_peft):
            if self.args.should_save:
                super()._save(output_dir, state_dict)

    def _save_optimizer_and_scheduler(self, output_dir: str) -> None:
        """The file is the stock one, so a resume needn't be sharded."""
        optimizer = self._plain_optimizer
        own = dict(optimizer.state)
        try:
            for shard in shards_in(optimizer):
                state = self._front.run.gather(own.get(shard.parameter))[shard.owner]
                if state and self.args.should_save:
                    optimizer.state[shard.parameter] = map_leaves(torch.Tensor.cpu, state)
            super()._save_optimizer_and_scheduler(output_dir)
        finally:
            optimizer.state.clear()
            optimizer.state.update(own)

    def _load_optimizer_and_scheduler(self, checkpoint: str | None) -> None:
        """Each process reads the state of the weights that it owns."""
        optimizer, path = self._plain_optimizer, Path(checkpoint or "", OPTIMIZER_NAME)
        if not (checkpoint and shards_in(optimizer) and path.exists()):
            super()._load_optimizer_and_scheduler(checkpoint)
            return
        saved = torch.load(path, "cpu", weights_only=True, mmap=True)
        listed = (shard_of(p) for group in optimizer.param_groups for p in group["params"])
        others = {i for i, each in enumerate(listed) if each and each.owner != self._front.rank}
        mine = {index: state for index, state in saved["state"].items() if index not in others}
        optimizer.load_state_dict({**saved, "state": map_leaves(torch.clone, mine)})
        schedule = torch.load(path.with_name(SCHEDULER_NAME), weights_only=True)
        self.lr_scheduler.load_state_dict(schedule)


def _adapters_of(model: Any) -> list[Shard]:
    """PEFT reads some of these from the modules while it saves, on the main process alone."""
    wrappers = (each for each in model.modules() if hasattr(each, "original_module"))
    parameters = [each for wrapper in wrappers for each in wrapper.parameters()] + [
        each
        for name, each in model.named_parameters()
        if each.requires_grad or not set(model.peft_config).isdisjoint(name.split("."))
    ]
    return list(dict.fromkeys(filter(None, map(shard_of, parameters))))
