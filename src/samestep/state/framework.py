"""Which objects and attributes are a framework's. It restores those, so the walk leaves them."""

import dis
import functools
import inspect
from itertools import pairwise
from types import FunctionType
from typing import NamedTuple

from torch import nn

from samestep.state import frames
from samestep.state.frames import package_of


class Framework(NamedTuple):
    """The default is for a script that has its own loop."""

    # Objects of these packages' classes are the framework's, unless they are part of a model.
    packages: frozenset[str] = frozenset()
    # So are objects of these classes, also those of a subclass that the script has written.
    closed: tuple[type, ...] = ()
    # In a subclass of these, the attributes that it adds are the script's. `added` names those that
    # the front's own subclass puts into the `__dict__`.
    shared: tuple[type, ...] = ()
    added: frozenset[str] = frozenset()
    # For messages: what has `track` and `ignore`, where to call them, and how to keep batches.
    owner: str = "run"
    loop: str = "the loop"
    above: str = "above the loop"
    for_an_iterator: str = (
        "Take the batches from run.loader, as in `batches = run.loader(...).forever()`."
    )

    def owns(self, kind: type, holder: type) -> bool:
        """For an object with attributes, which lies in one of the class `holder`."""
        is_in_a_model = issubclass(kind, nn.Module) or issubclass(holder, nn.Module)
        return package_of(kind.__module__) in self.packages and not is_in_a_model

    def attributes_of(self, kind: type) -> frozenset[str]:
        """Those that the script's subclass has from the framework's classes, or the front's."""
        ours = [each for each in kind.__mro__ if package_of(each.__module__) == "samestep"]
        theirs = [each for each in kind.__mro__ if package_of(each.__module__) in self.packages]
        return (self.added if ours else frozenset()).union(*map(_assigned_by, ours + theirs))


@functools.cache
def _assigned_by(kind: type) -> frozenset[str]:
    """The attributes that its methods set on `self`. An object doesn't know who has set one."""
    members = (each.fset if isinstance(each, property) else each for each in vars(kind).values())
    methods = (inspect.unwrap(each) for each in members if isinstance(each, FunctionType))
    found = set()
    for code in (code for each in methods for code in frames.codes_in(each.__code__)):
        steps = (each for each in dis.get_instructions(code) if each.opname != "EXTENDED_ARG")
        for load, store in pairwise(steps):
            loaded = load.argval if isinstance(load.argval, tuple) else (load.argval,)
            if store.opname == "STORE_ATTR" and loaded[-1:] == ("self",):
                found.add(store.argval)
    return frozenset(found)


NO_FRAMEWORK = Framework()
