"""Dataclasses, named tuples and mappings of the script's own classes, as plain data and back.

A class is found by its name among those that are defined. Nothing is imported, and none of the
class's own code runs.
"""

import dataclasses
import sys
from collections import OrderedDict, defaultdict
from collections.abc import Mapping
from types import SimpleNamespace
from typing import Any, NoReturn

from samestep.base.errors import SamestepError

# samestep's own classes, by the names under which earlier releases have stored them.
_MOVED = {"samestep.step.result:Result": "samestep.engine.result:Result"}


class Undefined:
    """Stands for a record whose class the script has yet to define, as above its `class` line."""

    def __init__(self, parts: dict[str, Any]) -> None:
        self.parts = parts

    def __getattr__(self, name: str) -> NoReturn:
        if name.startswith("__") or name == "parts":
            raise AttributeError(name)
        raise SamestepError(
            f"This stored value is a {self.parts['class']}, and no such class was defined when it "
            "was read. Define or import it first, under the name that it had."
        )


def is_record(kind: type) -> bool:
    """Whether its objects are nothing but their fields and items."""
    if issubclass(kind, Mapping):
        return not issubclass(kind, defaultdict) and bool(
            kind.__dictoffset__ or issubclass(kind, dict)
        )
    is_named_tuple = issubclass(kind, tuple) and hasattr(kind, "_fields")
    return is_named_tuple or kind in (SimpleNamespace, Undefined) or dataclasses.is_dataclass(kind)


def fields_of(value: Any) -> dict[str, Any]:
    fields = dict(vars(value)) if type(value).__dictoffset__ else {}
    if dataclasses.is_dataclass(value):  # it may have slots
        fields |= {each.name: getattr(value, each.name) for each in dataclasses.fields(value)}
    return {name: each for name, each in fields.items() if each is not value}


def taken_apart(value: Any) -> dict[str, Any]:
    if isinstance(value, Undefined):
        return value.parts
    items: Any = list(value) if isinstance(value, tuple) else None
    items = dict(value.items()) if isinstance(value, dict) else items
    return {"class": name_of(type(value)), "fields": fields_of(value), "items": items}


def put_together(parts: dict[str, Any]) -> Any:
    parts = {name: parts[name] for name in ("class", "fields", "items")}
    if (kind := class_named(parts["class"])) is None:
        return Undefined(parts)
    bases, items = (tuple, OrderedDict, dict, SimpleNamespace, object), parts["items"]
    base: Any = next(each for each in bases if issubclass(kind, each))
    value = base.__new__(kind, items) if base is tuple else base.__new__(kind)
    for key, item in items.items() if isinstance(items, dict) else ():
        base.__setitem__(value, key, item)
    for key, item in parts["fields"].items():
        object.__setattr__(value, key, item)
    return value


def defined(value: Any) -> Any:
    """`value`, with what stands in for a class that is now defined replaced, in place."""
    if isinstance(value, Undefined):
        return put_together(defined(value.parts))
    if type(value) is tuple:
        return tuple(map(defined, value))
    if isinstance(value, list | dict):
        for key, each in list(value.items() if isinstance(value, dict) else enumerate(value)):
            if (new := defined(each)) is not each:
                value[key] = new
    return value


def name_of(kind: type) -> str:
    return f"{kind.__module__}:{kind.__qualname__}"


def class_named(name: str) -> type | None:
    found = any_class_named(name)
    return found if found and is_record(found) else None


def any_class_named(name: str) -> type | None:
    module, _, path = _MOVED.get(name, name).partition(":")
    found: Any = sys.modules.get(module)
    for part in path.split("."):
        found = getattr(found, "__dict__", {}).get(part)
    todo, seen = [] if isinstance(found, type) else [object], set[int]()
    while todo:  # one that a function has defined; the latest counts
        for kind in type.__subclasses__(todo.pop()):
            if id(kind) not in seen:
                seen.add(id(kind))
                todo.append(kind)
                found = kind if kind.__qualname__ == path and name_of(kind) == name else found
    return found if isinstance(found, type) else None
