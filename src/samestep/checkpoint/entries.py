"""One tracked object's entry in a checkpoint: how it is made, checked and loaded."""

from typing import Any

import torch
from torch import nn
from torch.optim import Optimizer

from samestep import _torch
from samestep.checkpoint.tracked import Tracked
from samestep.errors import SamestepError


class Mismatch(SamestepError):
    """An object that differs in form from the saved one."""


def capture(value: Any, tracked: Tracked) -> dict[str, Any]:
    """The object's state, with what `state_dict` leaves out. The tensors aren't copied."""
    entry = {"state": value.state_dict()}
    if isinstance(value, nn.Module):
        parameters = dict(value.named_parameters())
        entry["module"] = {
            "evaluating": [name for name, each in value.named_modules() if not each.training],
            "frozen": [name for name, each in parameters.items() if not each.requires_grad],
            "gradients": {k: p.grad for k, p in parameters.items() if p.grad is not None},
            "buffers": {
                f"{prefix}.{name}".lstrip("."): _torch.buffers_of(module)[name]
                for prefix, module in value.named_modules()
                for name in sorted(_torch.unsaved_buffers_of(module))
                if _torch.buffers_of(module).get(name) is not None
            },
        }
        if written := tracked.written.saved(value):
            entry["module"]["written"] = written
    elif isinstance(value, Optimizer):
        entry["optimizer"] = {"type": type(value).__name__, "groups": _groups(value, tracked)}
    return entry


def _groups(optimizer: Optimizer, tracked: Tracked) -> list[list[str | None]]:
    names = tracked.names()
    return [[names.get(id(p)) for p in group["params"]] for group in optimizer.param_groups]


def lacks_groups(value: Any, entry: dict[str, Any]) -> bool:
    """Whether this is an optimizer to which the saved run had added parameter groups."""
    saved = entry.get("optimizer", {}).get("groups", ())
    return isinstance(value, Optimizer) and len(value.param_groups) < len(saved)


def load(name: str, value: Any, entry: dict[str, Any], tracked: Tracked) -> None:
    if isinstance(value, nn.Module) and "module" in entry:
        # First, since `fn` may have registered a buffer or changed its shape.
        tracked.written.load(value, entry["module"].get("written", []))
        _load_module(name, value, entry["state"], entry["module"])
    elif isinstance(value, Optimizer) and "optimizer" in entry:
        _match_optimizer(name, value, entry["optimizer"], tracked)
        value.load_state_dict(entry["state"])
    elif len(entry) > 1 or isinstance(value, nn.Module | Optimizer):
        raise _changed(name, [f"it was another kind of object and is now a {type(value).__name__}"])
    else:
        value.load_state_dict(entry["state"])


def _changed(name: str, changes: list[str]) -> Mismatch:
    more = f"\n  and {len(changes) - 8} more" if len(changes) > 8 else ""
    return Mismatch(
        f"{name!r} doesn't match the checkpoint:\n  " + "\n  ".join(changes[:8]) + more + "\n"
        "Change it back to resume, or start a new run folder."
    )


def _load_module(name: str, model: nn.Module, state: dict[str, Any], extra: dict[str, Any]) -> None:
    def form(weights: dict[str, Any], key: str) -> str:
        if isinstance(tensor := weights.get(key), torch.Tensor):
            return f"{list(tensor.shape)} {str(tensor.dtype)[6:]}"
        return "present" if key in weights else "absent"

    now = model.state_dict()
    changes = [
        f"{key} was {form(state, key)} and is now {form(now, key)}"
        for key in {**state, **now}
        if form(state, key) != form(now, key)
    ]
    if changes:
        raise _changed(name, changes)
    model.load_state_dict(state)
    evaluating, frozen = set(extra["evaluating"]), set(extra["frozen"])
    for key, module in model.named_modules():
        module.training = key not in evaluating
    for key, parameter in model.named_parameters():
        parameter.requires_grad_(key not in frozen)
        gradient = extra["gradients"].get(key)
        if gradient is not None and not gradient.is_sparse:
            gradient = torch.empty_like(parameter).copy_(gradient)
        parameter.grad = gradient
    for prefix, module in model.named_modules():
        for key in _torch.unsaved_buffers_of(module):
            saved = extra["buffers"].get(f"{prefix}.{key}".lstrip("."))
            held = _torch.buffers_of(module)[key]
            if saved is not None and held is not None:
                held.data = saved.to(held.device)
            elif saved is not None:
                _torch.buffers_of(module)[key] = saved


def _match_optimizer(
    name: str, optimizer: Optimizer, saved: dict[str, Any], tracked: Tracked
) -> None:
    if saved["type"] != type(optimizer).__name__:
        raise _changed(name, [f"it was {saved['type']} and is now {type(optimizer).__name__}"])
    by_name = tracked.parameters()
    for group in saved["groups"][len(optimizer.param_groups) :]:
        if all(key in by_name for key in group):
            optimizer.add_param_group({"params": [by_name[key] for key in group]})
    now = _groups(optimizer, tracked)
    was_sizes, sizes = [len(g) for g in saved["groups"]], [len(g) for g in now]
    if was_sizes != sizes:
        raise _changed(name, [f"its groups had {was_sizes} parameters and now have {sizes}"])
    changes = [
        f"the parameter that was {old} is now {new}"
        for olds, news in zip(saved["groups"], now, strict=True)
        for old, new in zip(olds, news, strict=True)
        if old and new and old != new
    ]
    if changes:
        raise _changed(name, changes)
