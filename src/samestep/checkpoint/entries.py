"""One tracked object's entry in a checkpoint: how it is made, checked and loaded."""

from collections import OrderedDict
from collections.abc import Callable, Iterable
from typing import Any

import torch
from torch import nn
from torch.optim import Optimizer

from samestep.base import compat
from samestep.base.errors import SamestepError
from samestep.parallel.sharded.model import outline
from samestep.state import meters
from samestep.state.tracked import Tracked, listing


class Mismatch(SamestepError):
    """An object that differs in form from the saved one."""


def capture(value: Any, tracked: Tracked) -> dict[str, Any]:
    """The object's state, with what `state_dict` leaves out. The tensors aren't copied."""
    entry = {"state": outline(value) if isinstance(value, nn.Module) else value.state_dict()}
    if isinstance(value, nn.Module):
        entry["state"] = renamed(entry["state"], compat.plain_name)
        entry["module"] = capture_module(value, tracked)
    elif isinstance(value, Optimizer):
        entry["optimizer"] = {"type": type(value).__name__, "groups": _groups(value, tracked)}
    return entry


def capture_module(model: nn.Module, tracked: Tracked) -> dict[str, Any]:
    """What a model's `state_dict` leaves out."""
    parameters, modules = _plain(model.named_parameters()), _plain(model.named_modules())
    extra: dict[str, Any] = {
        "evaluating": [name for name, each in modules.items() if not each.training],
        "frozen": [name for name, each in parameters.items() if not each.requires_grad],
        "gradients": {k: p.grad for k, p in parameters.items() if p.grad is not None},
        "buffers": {
            f"{prefix}.{name}".lstrip("."): compat.buffers_of(module)[name]
            for prefix, module in modules.items()
            for name in sorted(compat.unsaved_buffers_of(module))
            if compat.buffers_of(module).get(name) is not None
        },
    }
    if written := tracked.written.saved(modules):
        extra["written"] = written
    if states := {k: meters.state_of(each) for k, each in modules.items() if meters.is_meter(each)}:
        extra["metrics"] = states
    return extra


def _plain(named: Iterable[tuple[str, Any]]) -> dict[str, Any]:
    """A compiled module gives way to the one inside it."""
    return {compat.plain_name(name): each for name, each in named}


def renamed(weights: dict[str, Any], rename: Callable[[str], str]) -> dict[str, Any]:
    if all(rename(key) == key for key in weights):
        return weights
    new = OrderedDict((rename(key), value) for key, value in weights.items())
    versions = getattr(weights, compat.STATE_DICT_METADATA, {})
    setattr(new, compat.STATE_DICT_METADATA, {rename(k): v for k, v in versions.items()})
    return new


def load_weights(
    name: str, model: nn.Module, weights: dict[str, Any], resize: bool = False
) -> None:
    """With `resize` a buffer takes the saved shape, as those of quantisation's observers must."""
    by_name = _plain(weights.items())
    for key, buffer in _plain(model.named_buffers()).items() if resize else ():
        value = by_name.get(key)
        if value is not None and value.shape != buffer.shape and value.dtype == buffer.dtype:
            buffer.data = torch.empty_like(value, device=buffer.device)
    own = outline(model)
    _require_alike(name, listing(weights), listing(own))
    keys = {compat.plain_name(key): key for key in (*dict(model.named_modules()), *own)}
    model.load_state_dict(renamed(weights, lambda key: keys.get(compat.plain_name(key), key)))


def _require_alike(name: str, saved: dict[str, str], now: dict[str, str]) -> None:
    changes = [
        f"{key} was {saved.get(key, 'absent')} and is now {now.get(key, 'absent')}"
        for key in {**saved, **now}
        if saved.get(key) != now.get(key)
    ]
    if changes:
        raise _changed(name, changes)


def _groups(optimizer: Optimizer, tracked: Tracked) -> list[list[str | None]]:
    names = tracked.names()
    return [[names.get(id(p)) for p in group["params"]] for group in optimizer.param_groups]


def lacks_groups(value: Any, entry: dict[str, Any]) -> bool:
    """Whether this is an optimizer to which the saved run had added parameter groups."""
    saved = entry.get("optimizer", {}).get("groups", ())
    return isinstance(value, Optimizer) and len(value.param_groups) < len(saved)


def load(name: str, value: Any, entry: dict[str, Any], tracked: Tracked, resize: bool) -> None:
    if isinstance(value, nn.Module) and "module" in entry:
        _load_module(name, value, entry, tracked, resize)
    elif isinstance(value, Optimizer) and "optimizer" in entry:
        _match_optimizer(name, value, entry["optimizer"], tracked)
        value.load_state_dict(entry["state"])
        undo_casts(value, entry["state"])
    elif {"module", "optimizer"} & entry.keys() or isinstance(value, nn.Module | Optimizer):
        raise _changed(name, [f"it was another kind of object and is now a {type(value).__name__}"])
    elif states := entry.get("by_process"):
        if len(states) != tracked.comm.size:
            raise SamestepError(
                f"{name!r} was saved with a state for each of {len(states)} process(es), and there "
                f"are now {tracked.comm.size}. Resume on {len(states)}, or leave it out of "
                "run.track. Figures that fn returns, as samestep.Sum or Mean, suit any count."
            )
        value.load_state_dict(states[tracked.comm.rank])
    else:
        value.load_state_dict(entry["state"])


def numbered_parameters(optimizer: Optimizer, saved: dict[str, Any]) -> dict[int, torch.Tensor]:
    """The optimizer's parameters, by the numbers that they have in its saved state dict."""
    numbers = [number for group in saved.get("param_groups", ()) for number in group["params"]]
    parameters = [each for group in optimizer.param_groups for each in group["params"]]
    return dict(zip(numbers, parameters, strict=False))


def undo_casts(optimizer: Optimizer, saved: dict[str, Any]) -> None:
    """torch gives all of a parameter's state that parameter's dtype, master weights too."""

    def uncast(loaded: Any, value: Any) -> Any:
        if isinstance(loaded, torch.Tensor) and isinstance(value, torch.Tensor):
            return loaded if loaded.dtype == value.dtype else value.to(loaded.device)
        if isinstance(loaded, dict) and isinstance(value, dict):
            loaded.update({k: uncast(loaded[k], value[k]) for k in loaded.keys() & value.keys()})
        elif type(loaded) in (list, tuple) and len(loaded) == len(value):
            return type(loaded)(map(uncast, loaded, value))
        return loaded

    for number, parameter in numbered_parameters(optimizer, saved).items():
        if parameter in optimizer.state:
            uncast(optimizer.state[parameter], saved.get("state", {}).get(number))


def _changed(name: str, changes: list[str]) -> Mismatch:
    more = f"\n  and {len(changes) - 8} more" if len(changes) > 8 else ""
    return Mismatch(
        f"{name!r} doesn't match the checkpoint:\n  " + "\n  ".join(changes[:8]) + more + "\n"
        "Change it back to resume, or start a new run folder."
    )


def _load_module(
    name: str, model: nn.Module, entry: dict[str, Any], tracked: Tracked, resize: bool
) -> None:
    extra = entry["module"]
    if not any(path[0] == compat.PARAMETERS for _, path, *_ in extra.get("written", [])):
        # Nothing is touched in a model that the script has yet to change.
        saved, now = listing(entry["state"]), listing(outline(model))
        if any(saved.get(key) != now.get(key) for key in _plain(model.named_parameters())):
            _require_alike(name, saved, now)
    # First, since `fn` may have registered a buffer or changed its shape.
    load_written(model, extra, tracked)
    load_weights(name, model, entry["state"], resize)
    load_module_extras(model, extra)


def load_written(model: nn.Module, extra: dict[str, Any], tracked: Tracked) -> None:
    written = [(compat.plain_name(key), *rest) for key, *rest in extra.get("written", [])]
    tracked.written.load(_plain(model.named_modules()), written)


def load_module_extras(model: nn.Module, extra: dict[str, Any]) -> None:
    """All of `capture_module` but what was written, which may have to precede the weights."""
    modules = _plain(model.named_modules())
    for key, state in extra.get("metrics", {}).items():
        if meters.is_meter(modules.get(key)):
            meters.load(modules[key], state)
    evaluating, frozen = (set(map(compat.plain_name, extra[k])) for k in ("evaluating", "frozen"))
    gradients, buffers = _plain(extra["gradients"].items()), _plain(extra["buffers"].items())
    for key, module in model.named_modules():
        module.training = compat.plain_name(key) not in evaluating
    for key, parameter in _plain(model.named_parameters()).items():
        parameter.requires_grad_(key not in frozen)
        gradient = gradients.get(key)
        if gradient is not None and not gradient.is_sparse:
            gradient = torch.empty_like(parameter).copy_(gradient)
        parameter.grad = gradient
    for prefix, module in modules.items():
        for key in compat.unsaved_buffers_of(module):
            value, held = buffers.get(f"{prefix}.{key}".lstrip(".")), compat.buffers_of(module)[key]
            if value is not None and held is not None:
                held.data = value.to(held.device)
            elif value is not None:
                compat.buffers_of(module)[key] = value


def _match_optimizer(
    name: str, optimizer: Optimizer, saved: dict[str, Any], tracked: Tracked
) -> None:
    if saved["type"] != type(optimizer).__name__:
        raise _changed(name, [f"it was {saved['type']} and is now {type(optimizer).__name__}"])
    by_name = tracked.parameters()
    groups = [[key and compat.plain_name(key) for key in group] for group in saved["groups"]]
    for group in groups[len(optimizer.param_groups) :]:
        if all(key in by_name for key in group):
            optimizer.add_param_group({"params": [by_name[key] for key in group]})
    now = _groups(optimizer, tracked)
    was_sizes, sizes = [len(g) for g in groups], [len(g) for g in now]
    if was_sizes != sizes:
        raise _changed(name, [f"its groups had {was_sizes} parameters and now have {sizes}"])
    changes = [
        f"the parameter that was {old} is now {new}"
        for olds, news in zip(groups, now, strict=True)
        for old, new in zip(olds, news, strict=True)
        if old and new and old != new
    ]
    if changes:
        raise _changed(name, changes)
