"""A stand-in for a value that isn't known, so that only code which needs it is refused."""

import sys
from typing import Any, NoReturn

from samestep.base import sites
from samestep.base.errors import SamestepError
from samestep.lanes.lane import current


class _Unknown(SamestepError, AttributeError):
    """Code that only probes an object for an attribute goes on."""


class Lost:
    """Code may replace it, and any use raises."""

    def __init__(self, why: str) -> None:
        self.why = why

    def _refuse(self, *_: object, **__: object) -> NoReturn:
        raise SamestepError(self.why)

    def __eq__(self, other: object) -> bool:
        return self is other if sites.is_ours(sys._getframe(1)) else self._refuse()

    __hash__ = object.__hash__

    def __getattr__(self, name: str) -> NoReturn:
        raise _Unknown(vars(self).get("why", name))

    @property  # type: ignore[misc]
    def __class__(self) -> Any:
        """`isinstance` asks this."""
        if current.running and not sites.is_ours(sys._getframe(1)):
            self._refuse()
        return Lost

    @classmethod
    def __torch_function__(cls, _: Any, __: Any, args: Any = (), kwargs: Any = None) -> NoReturn:
        given = (*args, *(kwargs or {}).values())
        found = (e for each in given for e in (each if isinstance(each, list | tuple) else [each]))
        raise SamestepError(next(each.why for each in found if type(each) is Lost))


_ARITHMETIC = "add", "sub", "mul", "truediv", "floordiv", "mod", "pow", "matmul", "and", "or"
_USES = "bool", "len", "iter", "getitem", "setitem", "float", "index", "array", "neg", "abs"
for _name in (*_ARITHMETIC, *(f"r{each}" for each in _ARITHMETIC), *_USES, "lt", "le", "gt", "ge"):
    setattr(Lost, f"__{_name}__", Lost._refuse)
